"""The back end in force, the kernel registry, its caches and autotuning."""

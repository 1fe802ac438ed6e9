"""One file an op: its plan, its registration with PyTorch and the self-check of its kernels."""

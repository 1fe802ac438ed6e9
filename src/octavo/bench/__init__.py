"""The benchmarks and checks behind `octavo bench`, `octavo doctor` and `make gpu-check`."""

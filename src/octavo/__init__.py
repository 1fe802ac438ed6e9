"""Train PyTorch models in 8, 6 and 4 bits."""

__version__ = "0.1.0"

"""Layers that train in low precision."""

from octavo.nn.linear import Linear

__all__ = ["Linear"]

"""Pickles name `Quantized` under this module."""

from octavo.kernels.common.operands import Quantized

__all__ = ["Quantized"]

"""Turning an existing model into a low-precision one, and back."""

from octavo.conversion.convert import convert, revert
from octavo.conversion.summary import summary

__all__ = ["convert", "revert", "summary"]

"""Converts an existing model to low precision, and back."""

from octavo.conversion.convert import convert, revert
from octavo.conversion.summary import summary

__all__ = ["convert", "revert", "summary"]

"""Formats, casts and recipes: plain data that every other part reads."""

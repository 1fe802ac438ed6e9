"""Layers whose weights are held only as codes and scales, and the decoding step that reads them."""

"""Packs a model's weights for inference, and writes and reads standard checkpoints of them."""

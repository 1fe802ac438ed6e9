"""The ops on plain tensors, with one implementation for each back end."""

"""Finds an architecture from a checkpoint's tensors: their shapes, their order and their names."""

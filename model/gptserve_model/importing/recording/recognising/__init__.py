"""Finds norms, rotations, activations, heads and experts in a raw graph, by evaluating it."""

"""Weights in the formats that the kernels read."""

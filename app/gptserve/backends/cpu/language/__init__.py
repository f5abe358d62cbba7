"""What the kernels add to Numba's language, and the processor that they are compiled for."""

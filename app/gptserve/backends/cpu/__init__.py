"""The CPU backend: a lowered program is written as a table, and Numba kernels replay it each step.

Every output element is summed in one fixed order, whatever the batch, chunking or thread count.
Strides and offsets in the kernels count 32-bit words: a float32, or a pair of bfloat16.
"""

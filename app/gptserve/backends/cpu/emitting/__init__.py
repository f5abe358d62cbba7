"""From a lowered program to the table that the kernels replay."""

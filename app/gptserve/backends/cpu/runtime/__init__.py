"""What calls the kernels: compilation, memory, threads and the recorded forward pass."""

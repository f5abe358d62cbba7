"""What calls the kernels: compilation, memory and threads."""

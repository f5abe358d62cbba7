"""From requests to tokens, by continuous batching. The engine holds no tensors: a backend's runner does."""

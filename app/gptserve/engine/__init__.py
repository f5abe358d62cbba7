"""From requests to tokens: admission, scheduling, and text output. It holds no tensors."""

"""The last resort: runs the author's own module, for a model that no graph stands for."""

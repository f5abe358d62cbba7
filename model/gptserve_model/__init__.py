"""The transformer, its checkpoints and its training. Nothing here knows of serving."""

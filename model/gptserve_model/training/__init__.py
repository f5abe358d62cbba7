"""From text files to a checkpoint."""

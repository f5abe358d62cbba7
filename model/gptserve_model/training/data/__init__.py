"""From text files to token ids."""

"""Models saved by other software, read into our config and tensor names."""

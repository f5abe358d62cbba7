"""Training, side by side with its peers."""

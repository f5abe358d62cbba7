"""The forward and backward passes of training, from a batch to its loss."""

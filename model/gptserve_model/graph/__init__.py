"""A model as a checked graph of operations on tokens, and the torch interpreter that defines its meaning."""

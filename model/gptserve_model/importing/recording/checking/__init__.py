"""Compares a graph with the module that it was recorded from."""

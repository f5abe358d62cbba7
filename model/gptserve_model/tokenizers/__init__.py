"""Tokenizers, and the files in which people keep them."""

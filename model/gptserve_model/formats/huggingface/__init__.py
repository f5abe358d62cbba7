"""Hugging Face folders and hub names, in and out."""

"""Hugging Face folders, hub names and GGUF files: read by transformers, recorded once, and cached."""

"""Our tokenizer from the objects that a training script has at hand."""

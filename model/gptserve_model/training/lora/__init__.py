"""LoRA: a frozen base model, and a low-rank change to each matrix of its layers."""

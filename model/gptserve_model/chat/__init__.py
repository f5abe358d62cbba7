"""From a conversation to a prompt's tokens, by the model's own chat template."""

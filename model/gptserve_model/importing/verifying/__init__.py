"""Settles and checks what tensors cannot show, against the author's logits and by loss."""

"""Gets logits from the author's own class, in a process of its own.

Only imports, definitions and constants are run, because many such files start training when they
are imported. That guards against accidents, not against hostile code: it is the user's own file.
"""

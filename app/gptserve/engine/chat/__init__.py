"""Chat, for every route and for Python: a conversation goes in, and reasoning, text and calls come out."""

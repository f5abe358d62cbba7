"""How an answer's next token is sampled, and how its tokens become text."""

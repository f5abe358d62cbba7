"""Speculation: a step is given guesses at the next tokens, and keeps those that it would have picked.

A draw is a pure function of the logits and the token's index, so guesses change only the speed.
"""

"""Ways to get several tokens of one answer out of one step. `kinds` lists them.

A sampled token is a pure function of the logits, the seed and the token's index, so looking ahead changes
the speed and never the answer.
"""

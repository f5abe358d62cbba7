"""Sampling noise as a pure function, so that a token does not depend on what else is sampled.

A token's hash h gives the uniform u = (h + 0.5) / 2**32 and the exponential E = -log(1 - u).
The token with the greatest probability / E is an exact sample: this is the Gumbel-max trick.
"""

from typing import Any

_DOUBLE_WORD = 2**64 - 1


def noise_key(seed: int, index: int, choice: int = 0) -> int:
    """63 bits for the `index`th new token of one of a request's answers."""
    return noise_keys(seed, range(index, index + 1), choice)[0]


def noise_keys(seed: int, indices: range, choice: int) -> list[int]:
    first = _splitmix(seed & _DOUBLE_WORD) + (choice << 32)
    return [_splitmix(first + index) >> 1 for index in indices]


def _splitmix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _DOUBLE_WORD
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _DOUBLE_WORD
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _DOUBLE_WORD
    return x ^ (x >> 31)


def token_hash(key: Any, token: Any) -> Any:
    """32 bits for an int64 token id, or for many. Numba and Triton compile this very function."""
    x = token
    for shift in range(0, 64, 32):
        x = (x ^ (key >> shift)) & 0xFFFFFFFF
        x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
        x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
        x = x ^ (x >> 15)
    return x

"""Reasoning as an opaque string, which a client sends back without showing it.

Both APIs encrypt such strings to keep a model's reasoning from its user. Here that is no secret, so this only
encodes it, and any replica can read it.
"""

from base64 import b64decode, b64encode

PREFIX = "gptserve:"


def pack(reasoning: str) -> str:
    return PREFIX + b64encode(reasoning.encode()).decode()


def unpack(packed: object) -> str | None:
    """The reasoning, or None if this is not a string that `pack` made."""
    if not isinstance(packed, str) or not packed.startswith(PREFIX):
        return None
    try:
        return b64decode(packed.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        return None

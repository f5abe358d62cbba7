"""A model's output must not be able to drive the terminal."""

import re

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    return CONTROL_CHARACTERS.sub("\ufffd", text)

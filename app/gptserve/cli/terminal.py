"""Writes text that came from a model or a file, which must not be able to drive the terminal."""

import re
import sys

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_control_characters(text: str) -> str:
    return CONTROL_CHARACTERS.sub("\ufffd", text)


def write_output(text: str) -> None:
    """At once, and in UTF-8 whatever the locale."""
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()

"""Returns freed memory to the system, which glibc would otherwise keep for good."""

import ctypes
from contextlib import suppress


def trim_heap() -> None:
    with suppress(AttributeError, OSError, TypeError):  # Other C libraries have no such function.
        ctypes.CDLL(None).malloc_trim(0)

"""A limit on the depth of JSON data, so that code which walks it cannot run out of stack."""

from typing import Any

MAX_DEPTH = 100  # It was set by hand, far above ordinary use.
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        parts = (one.values() if isinstance(one, dict) else one for one in level)
        level = [part for many in parts for part in many if isinstance(part, (dict, list))]
        if not level:
            return False
    return True

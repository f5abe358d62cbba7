"""Follows a `$ref` within one JSON Schema."""

from typing import Any
from urllib.parse import unquote


def referred_to(root: dict[str, Any], reference: object) -> Any:
    """The part of the schema that a JSON pointer such as `#/$defs/Cat` names, or None if it names none."""
    start, *steps = unquote(str(reference)).split("/")
    found: Any = root if start == "#" else None
    for step in steps:
        if isinstance(found, list):
            found = {str(index): part for index, part in enumerate(found)}
        if not isinstance(found, dict):
            return None
        found = found.get(step.replace("~1", "/").replace("~0", "~"))
    return found

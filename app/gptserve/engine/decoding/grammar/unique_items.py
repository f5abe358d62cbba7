"""`uniqueItems` in a tool's schema. No grammar can forbid a repeat, so repeats are dropped from the call."""

import json
from collections.abc import Hashable
from typing import Any

from gptserve.engine.decoding.grammar.references import referred_to
from gptserve.engine.errors import InvalidRequestError

# It was set by hand, to bound the time of the check. A schema with no unions needs well under one.
VISITS_PER_CHARACTER = 10

Schema = dict[str, Any]
Place = list[Schema]  # These are all the subschemas that may apply to one part of the arguments.
Step = str | int | None  # This is a key, an index, or None for any key that no subschema names.


def is_set(schema: Schema) -> bool:
    return schema.get("uniqueItems") is True


def has_sets(schema: Schema) -> bool:
    """Whether any array in it may have to be unique."""
    return '"uniqueItems": true' in json.dumps(schema)


def check_sets(root: Schema) -> None:
    """Refuse a schema under which dropping a repeat could make a call invalid, or change what it means."""
    visits_left = VISITS_PER_CHARACTER * len(json.dumps(root))
    seen: set[frozenset[int]] = set()
    places = [_place([root], root)]
    while places:
        place = places.pop()
        if (identity := frozenset(map(id, place))) in seen:
            continue
        seen.add(identity)
        _check_place(place)
        for step in _steps_from(place):
            places.append(_below(place, step, root))
            visits_left -= len(place) + len(places[-1])
            if visits_left < 0:
                raise _refusal("in a schema with so many overlapping options")


def without_repeats(root: Schema, arguments: str) -> str:
    """The JSON text with only the first of any equal items in a set. With no repeats, it is unchanged."""
    try:
        given = json.loads(arguments)
        kept = _without_repeats(given, _place([root], root), root)
        return arguments if kept == given else json.dumps(kept, ensure_ascii=False)
    except (ValueError, RecursionError):  # Python reads no more than 4,300 digits, or about 1,000 levels.
        return arguments


def _without_repeats(value: Any, place: Place, root: Schema) -> Any:
    if place and isinstance(value, dict):
        return {key: _without_repeats(part, _below(place, key, root), root) for key, part in value.items()}
    if not (place and isinstance(value, list)):
        return value
    items = [_without_repeats(part, _below(place, index, root), root) for index, part in enumerate(value)]
    if not any(map(is_set, place)):
        return items
    firsts: dict[Hashable, Any] = {}
    for item in items:
        firsts.setdefault(_identity(item), item)
    return list(firsts.values())


def _identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0 are, and 1 and true are not."""
    if isinstance(value, dict):
        return frozenset((key, _identity(part)) for key, part in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return isinstance(value, bool), value


def _check_place(place: Place) -> None:
    has_set = any(map(is_set, place))
    for schema in place:
        if any(isinstance(value, dict | list) for value in [schema.get("const"), *_list(schema, "enum")]):
            raise _refusal("in a schema whose const or enum has an array or an object")
        if not has_set:
            continue
        if schema.get("minItems") not in (None, 0, 1) or _prefix(schema):
            raise _refusal("together with prefixItems, or with minItems above 1")
        if "array" in (schema.get("type"), *_list(schema, "type")) and not is_set(schema):
            raise _refusal("where another option allows repeats in the same array")


def _place(schemas: list[Any], root: Schema) -> Place:
    """These schemas, and all that they refer to or have as options."""
    found: dict[int, Schema] = {}
    while schemas:
        schema = schemas.pop()
        if not isinstance(schema, dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        schemas += _list(schema, "allOf") + _list(schema, "anyOf") + _list(schema, "oneOf")
        if "$ref" in schema:
            schemas.append(referred_to(root, schema["$ref"]))
            if schemas[-1] is None:
                raise _refusal("beside a $ref that is not a JSON pointer to a part of the schema")
    return list(found.values())


def _steps_from(place: Place) -> list[Step]:
    """Between them, these lead to every different place below this one."""
    keys = dict.fromkeys(key for schema in place for key in _dict(schema, "properties"))
    longest_prefix = max((len(_prefix(schema)) for schema in place), default=0)
    return [*keys, None, *range(longest_prefix + 1)]


def _below(place: Place, step: Step, root: Schema) -> Place:
    """A pattern is taken to match any key, since a client's regex could take any time to run."""
    parts = []
    for schema in place:
        if not isinstance(step, int):
            parts.append(_dict(schema, "properties").get(step, schema.get("additionalProperties")))
            parts += _dict(schema, "patternProperties").values()
        elif step < len(_prefix(schema)):
            parts.append(_prefix(schema)[step])
        else:
            parts += [schema.get("items"), schema.get("additionalItems")]
    return _place(parts, root)


def _prefix(schema: Schema) -> list[Any]:
    return _list(schema, "prefixItems") or _list(schema, "items")


def _list(schema: Schema, keyword: str) -> list[Any]:
    """A value of the wrong type is left for llguidance to refuse."""
    value = schema.get(keyword)
    return value if isinstance(value, list) else []


def _dict(schema: Schema, keyword: str) -> dict[Any, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _refusal(where: str) -> InvalidRequestError:
    return InvalidRequestError("json_schema", f"uniqueItems cannot be enforced {where}")

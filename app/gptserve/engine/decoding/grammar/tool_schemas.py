"""The schema that a tool's arguments are held to.

It allows nothing that the tool's own does not, apart from the repeats that `unique_items` drops afterwards.
"""

from typing import Any

from gptserve.engine.decoding.grammar.respelling import respelled
from gptserve.engine.decoding.grammar.schemas import APPLICATORS, BY_NAME, VALUES
from gptserve.engine.decoding.grammar.unique_items import check_sets, has_sets, is_set
from gptserve.engine.errors import InvalidRequestError

# Other formats, such as pydantic's path and password, only describe a string, and llguidance refuses them.
CHECKED_FORMATS = (
    "date",
    "time",
    "date-time",
    "duration",
    "hostname",
    "email",
    "uri",
    "ipv4",
    "ipv6",
    "uuid",
)
UUID_VERSIONS = ("uuid1", "uuid3", "uuid4", "uuid5", "uuid6", "uuid7", "uuid8")


def arguments_schema(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """An object, with no keys but those that the tool names: a small model would invent others for ever."""
    root = parameters or {}
    schema = respelled(root, root)
    kind = schema.get("type", "object")
    if kind != "object" and not (isinstance(kind, list) and "object" in kind):
        raise InvalidRequestError("json_schema", "the type of its parameters must be object")
    schema = schema | {"type": "object"}
    if not schema.keys() & APPLICATORS:
        schema = {"properties": {}} | schema
    if has_sets(root):
        check_sets(root)
    # Where a value must fit several schemas, or exactly one, closing one of them changes what the rest mean.
    rewritten: dict[str, Any] = _rewritten(schema, schema, close=not _combines(schema))
    return rewritten


def _rewritten(schema: Any, root: dict[str, Any], close: bool) -> Any:
    if isinstance(schema, list):
        return [_rewritten(part, root, close) for part in schema]
    if not isinstance(schema, dict):
        return schema
    is_root, schema = schema is root, respelled(schema, root)
    if is_set(schema):
        del schema["uniqueItems"]
    result: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in BY_NAME and isinstance(value, dict):
            result[keyword] = {name: _rewritten(part, root, close) for name, part in value.items()}
        elif keyword != "format" or value in CHECKED_FORMATS:
            result[keyword] = value if keyword in VALUES else _rewritten(value, root, close)
    if (version := schema.get("format")) in UUID_VERSIONS:
        result = {"pattern": f"^[0-9a-f-]{{14}}{version[-1]}[0-9a-f-]{{4}}[89ab]", "format": "uuid"} | result
    if (close or is_root) and _names_its_keys(schema, is_root):
        result.setdefault("additionalProperties", False)
    return result


def _names_its_keys(schema: dict[str, Any], is_root: bool) -> bool:
    """A nested object with no properties is a dict, whose keys are the model's to choose."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list) or not (properties or is_root):
        return False
    if schema.keys() & {*APPLICATORS, "patternProperties", "minProperties", "const", "enum"}:
        return False
    return all(isinstance(name, str) and name in properties for name in required)


def _combines(schema: Any) -> bool:
    if isinstance(schema, list):
        return any(map(_combines, schema))
    if not isinstance(schema, dict):
        return False
    applicators, parts = schema.keys() & APPLICATORS, schema.get("allOf")
    if "oneOf" in schema or len(applicators) > 1 or (isinstance(parts, list) and len(parts) > 1):
        return True
    if applicators and schema.keys() & {"properties", "required", "items", "const", "enum"}:
        return True
    return any(map(_combines, schema.values()))

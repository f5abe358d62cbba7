"""Says in keywords that llguidance enforces what pydantic, zod and MCP servers say in others."""

import re
from typing import Any

from gptserve.engine.decoding.grammar.references import referred_to

KNOWN_DRAFT = re.compile(r"json-schema\.org/(?:draft-0[3467]|draft/2019-09|draft/2020-12)/schema")
ANNOTATIONS = ("title", "description", "default", "examples")
# This matches a look-ahead that has no group inside it, and that is not repeated.
LOOKAHEAD = re.compile(r"\(\?([=!])((?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*)\)(?![?*+{])")
# A pattern has no way to say "not", so each negative look-ahead needs its opposite to be written by hand.
# The first two are in zod's email address, and the last is in pydantic's Decimal.
OPPOSITES = {
    r"\.": r"^(?:[^.][\s\S]*)?$",
    r".*\.\.": r"^\.?(?:[^.]+\.)*[^.]*$",
    r"^[-+.]*$": r"[^-+.\n]",
}
# The format `email` already keeps to these, and with them too an address of limited length is too complex.
NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"


def respelled(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """One subschema of `root`, which allows nothing more than it did. Its own subschemas are unchanged."""
    # Servers that are written in Go give null for an empty `required` or `properties`.
    result = {name: value for name, value in schema.items() if value is not None or name == "const"}
    result.pop("contentSchema", None)  # It only describes what a string holds.
    if not KNOWN_DRAFT.search(str(result.get("$schema"))):
        result.pop("$schema", None)
    if result.get("not") in ({}, True):  # zod writes this for a value that is left out.
        del result["not"]
        result["enum"] = []
    _respell_property_names(result, root)
    _respell_lookaheads(result)
    _respell_discriminated_union(result, root)
    return result


def _respell_discriminated_union(schema: dict[str, Any], root: dict[str, Any]) -> None:
    match schema:
        case {"oneOf": list(options), "discriminator": {"propertyName": str(name)}} if "anyOf" not in schema:
            tags = {_required_tag(option, name, root) for option in options}
            if None not in tags and len(tags) == len(options):
                # llguidance takes options that are recursive only in an anyOf with no keyword beside it.
                schema["anyOf"] = schema.pop("oneOf")
                del schema["discriminator"]
            else:  # Only the tag tells them apart, but pydantic does not require one that has a default.
                schema.setdefault("required", [name])


def _required_tag(option: Any, name: str, root: dict[str, Any]) -> str | None:
    """The one value that an object must have under this name to fit the option."""
    match _followed(option, root):
        case {"type": "object", "required": list(required), "properties": dict(properties)} if (
            name in required
        ):
            match properties.get(name):
                case {"const": str(tag)}:
                    return tag
    return None


def _followed(schema: Any, root: dict[str, Any]) -> Any:
    is_reference = isinstance(schema, dict) and schema.keys() == {"$ref"}
    return referred_to(root, schema["$ref"]) if is_reference else schema


def _respell_property_names(schema: dict[str, Any], root: dict[str, Any]) -> None:
    names = _followed(schema.get("propertyNames"), root)
    if not isinstance(names, dict) or schema.get("properties") or schema.get("patternProperties"):
        return
    if pattern := _as_pattern(names):
        del schema["propertyNames"]
        schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
        schema["additionalProperties"] = False


def _as_pattern(schema: dict[str, Any]) -> str | None:
    """A pattern for the strings that this schema allows, if it is of a kind that one pattern can say."""
    rules = {name: value for name, value in schema.items() if name not in ANNOTATIONS}
    if rules.pop("type", "string") != "string":
        return None
    match list(rules.items()):
        case [("pattern", str(pattern))]:
            return pattern
        case [("const", str(word))]:
            return f"^{re.escape(word)}$"
        case [("enum", list(words))] if words and all(isinstance(word, str) for word in words):
            return f"^(?:{'|'.join(map(re.escape, words))})$"
    if rules and rules.keys() <= {"minLength", "maxLength"} and set(map(type, rules.values())) == {int}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _respell_lookaheads(schema: dict[str, Any]) -> None:
    """A look-ahead at the start of a string is one more pattern that the string must match."""
    pattern, others = schema.get("pattern"), schema.get("allOf", [])
    if not (isinstance(pattern, str) and pattern.startswith("^(?") and isinstance(others, list)):
        return
    if schema.get("format") == "email" and pattern.startswith(NO_STRAY_DOTS):
        pattern = schema["pattern"] = "^" + pattern.removeprefix(NO_STRAY_DOTS)
    further, end = [], 1
    while found := LOOKAHEAD.match(pattern, end):
        sign, body = found.groups()
        if sign == "!" and body not in OPPOSITES:
            return
        further.append({"pattern": f"^(?:{body})" if sign == "=" else OPPOSITES[body]})
        end = found.end()
    if further:
        schema.update(pattern="^" + pattern[end:], allOf=others + further)

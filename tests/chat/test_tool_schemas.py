"""Tools' schemas work as libraries write them, and allow only what those libraries then accept."""

import json
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from pydantic import UUID4, Field, create_model

from gptserve.engine.decoding.grammar.tool_schemas import arguments_schema
from gptserve.engine.decoding.grammar.unique_items import without_repeats
from gptserve.engine.errors import InvalidRequestError
from tests.support.masks import accepts, compiled, walks


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Hen(pydantic.BaseModel):
    kind: Literal["hen"] = "hen"


class Fox(pydantic.BaseModel):
    kind: Literal["fox"] = "fox"


class Not(pydantic.BaseModel):
    kind: Literal["not"]
    inner: "Not | Dog" = Field(discriminator="kind")


class Tree(pydantic.BaseModel):
    left: "Tree | None" = None


FIELDS = {
    "optional": (Cat | None, None),
    "enum": (Enum("Unit", {"c": "c", "f": "f"}), Field("c", title="Unit", description="Which.")),
    "union": (Annotated[Cat | Dog, Field(discriminator="kind")], ...),
    "union with default tags": (Annotated[Hen | Fox, Field(discriminator="kind")], ...),
    "recursive union": (Not, ...),
    "recursive": (Tree, ...),
    "dict": (dict[str, bool], ...),
    "dict by enum": (dict[Enum("Side", {"a": "a.", "b": "b"}, type=str), bool], ...),
    "set": (set[bool], ...),
    "tuple": (tuple[date, bool], ...),
    "path": (Path, ...),
    "uuid": (UUID4, ...),
    "decimal": (Decimal, ...),
}


@pytest.mark.parametrize("field", FIELDS.values(), ids=FIELDS)
def test_pydantic_reads_whatever_its_schema_allows(field):
    model = create_model("Arguments", format=field)  # A field may have the name of a keyword.
    for text in walks(arguments_schema(model.model_json_schema()), 12):
        model.model_validate_json(text, strict=False)
        assert json.loads(text).keys() <= {"format"}


def test_a_strict_schema_of_the_openai_package_works():
    model = create_model("Arguments", pet=(Cat | None, None), tree=(Tree, ...))
    for text in walks(arguments_schema(openai.pydantic_function_tool(model)["function"]["parameters"]), 12):
        assert model.model_validate_json(text).model_fields_set == {"pet", "tree"}


A = {"properties": {"a": {"type": "null"}}}


@pytest.mark.parametrize(
    ("parameters", "allowed", "forbidden"),
    [
        (None, "{}", '{"a": 1}'),
        ({"type": "object"}, "{}", '{"a": 1}'),
        (A, '{"a": null}', '{"a": null, "b": 1}'),
        (A, '{"a": null}', '{"a":  null}'),
        (A | {"additionalProperties": True}, '{"b": 1}', "{\n}"),
        (A | {"required": ["b"]}, '{"b": 1}', "{}"),
        ({"properties": {"b": {"type": "object"}}}, '{"b": {"c": 1}}', '{"b": 1}'),
        ({"properties": {"b": A}}, '{"b": {"a": null}}', '{"b": {"c": 1}}'),
        ({"allOf": [A, {"properties": {"b": {}}, "required": ["b"]}]}, '{"a": null, "b": 1}', '{"a": null}'),
        ({"anyOf": [A, {"type": "null"}]}, '{"a": null}', "null"),
    ],
)
def test_arguments_have_only_the_keys_that_a_tool_asks_for(parameters, allowed, forbidden):
    start = compiled(arguments_schema(parameters))
    assert (accepts(start, allowed), accepts(start, forbidden)) == (True, False)


def of(schema, **more):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]} | more


def text(pattern, **more):
    return {"type": "string", "pattern": pattern} | more


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "null"}}


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
RESPELLED = {
    "zod's email": (
        text(EMAIL, format="email", maxLength=100),
        "a.b@c.de",
        ["a..b@c.de", ".a@c.de", "a=b@c.de"],
    ),
    "its pattern alone": (text(EMAIL), "a.b@c.de", ["a..b@c.de", ".a@c.de"]),
    "pydantic's Decimal": (text(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-.5", ["", "-.", "a"]),
    "a password": (text(r"^(?=.*[A-Z])(?=.*\d).{3,5}$"), "a1B", ["a1b", "aBc", "1B"]),
    "zod's optional": ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, True, [None]),
    "zod's never": ({"type": "object", "properties": {"b": {"not": {}}}}, {}, [{"b": 1}]),
    "keys by enum": (record({"enum": ["b.", "c"]}), {"c": None, "b.": None}, [{"bb": None}, {"c": 1}]),
    "keys by pattern": (record(text("^b")), {"bc": None}, [{"cb": None}]),
    "keys by length": (record({"type": "string", "minLength": 1}), {"b": None}, [{"": None}]),
    "JSON in a string": ({"type": "string", "contentSchema": {"type": "integer"}}, "1", [1]),
}


@pytest.mark.parametrize(("schema", "right", "wrong"), RESPELLED.values(), ids=RESPELLED)
def test_what_libraries_say_in_other_keywords_is_enforced(schema, right, wrong):
    start, validator = compiled(arguments_schema(of(schema))), jsonschema.Draft202012Validator(of(schema))
    for value in (right, *wrong):
        assert (
            accepts(start, json.dumps({"a": value})) == validator.is_valid({"a": value}) == (value == right)
        )


def test_nulls_and_an_unknown_draft_say_nothing():
    parameters = {"$schema": "http://json-schema.org/schema#", "properties": None, "required": None}
    start = compiled(arguments_schema(parameters))
    assert (accepts(start, "{}"), accepts(start, '{"a": 1}')) == (True, False)


SET = {"type": "array", "uniqueItems": True}


class Branch(pydantic.BaseModel):
    tags: set[bool] | None
    votes: list[bool]
    by_name: dict[str, frozenset[frozenset[bool]]] = {}
    below: "tuple[Branch, set[bool]] | None" = None


def test_a_call_is_valid_once_its_sets_have_no_repeats():
    schema = Branch.model_json_schema()
    written = walks(arguments_schema(schema), 30, liked=",,[[tt")
    finished = [without_repeats(schema, one) for one in written]
    assert finished != written
    for before, after in zip(written, finished, strict=True):
        jsonschema.validate(json.loads(after), schema)
        assert Branch.model_validate_json(after) == Branch.model_validate_json(before)


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ("[1, 1.0, true, 0, false]", "[1, true, 0, false]"),
        ('[{"b": 1, "c": [2, 2]}, {"c": [2, 2], "b": 1}]', '[{"b": 1, "c": [2, 2]}]'),
        ("[1e2, 0.10]", "[1e2, 0.10]"),
    ],
)
def test_items_are_equal_as_json_schema_has_it(written, kept):
    assert without_repeats(of(SET), f'{{"a": {written}}}') == f'{{"a": {kept}}}'


@pytest.mark.parametrize(
    "schema",
    [
        SET | {"prefixItems": [{}, {}]},
        {"allOf": [SET, {"minItems": 2}]},
        {"anyOf": [of(SET), of({"type": "array"})]},
        {"anyOf": [of(SET), {"const": {"a": [1, 1]}}]},
        {"$ref": "#tags"},
    ],
)
def test_a_set_is_refused_where_dropping_a_repeat_could_do_harm(schema):
    with pytest.raises(InvalidRequestError, match="uniqueItems cannot be enforced"):
        arguments_schema(of(schema, definitions={"tags": SET | {"$anchor": "tags"}}))

"""Tools' schemas work as libraries write them, and allow only what those libraries then accept."""

import json
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import openai
import pydantic
import pytest
from pydantic import UUID4, Field, create_model

from gptserve.engine.decoding.grammar.tool_schemas import arguments_schema
from tests.support.masks import accepts, compiled, walks


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Tree(pydantic.BaseModel):
    left: "Tree | None" = None


FIELDS = {
    "optional": (Cat | None, None),
    "enum": (Enum("Unit", {"c": "c", "f": "f"}), Field("c", title="Unit", description="Which.")),
    "union": (Annotated[Cat | Dog, Field(discriminator="kind")], ...),
    "recursive": (Tree, ...),
    "dict": (dict[str, bool], ...),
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

"""An answer that ends is valid against its schema, or the schema is refused by name."""

import datetime
import ipaddress
import json
import math
import uuid
from fractions import Fraction
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from gptserve.engine.errors import InvalidRequestError
from tests.support.masks import accepts, compiled, walks

NULL = {"type": "null"}


def text(**keywords):
    return {"type": "string", **keywords}


def number(**keywords):
    return {"type": "number", **keywords}


def test_dates_are_exactly_those_of_the_calendar():
    start = compiled(text(format="date"))
    days = [(year, 2, 29) for year in (*range(0, 10_000, 100), *range(1, 30), *range(1985, 2030))]
    days += [
        (year, month, day) for year in (0, 2023) for month in range(14) for day in (0, 1, 28, 30, 31, 32)
    ]
    for day in days:
        try:
            real = bool(datetime.date(*day))
        except ValueError:
            real = False
        assert accepts(start, '"{:04}-{:02}-{:02}"'.format(*day)) == real, day


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("time", datetime.time),
        ("date-time", datetime.datetime),
        ("duration", datetime.timedelta),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", uuid.UUID),
        ("uri", pydantic.AnyUrl),
    ],
)
def test_pydantic_and_python_read_every_value_of_a_format(name, kind):
    adapter = pydantic.TypeAdapter(kind)
    for answer in walks(text(format=name), 40) + walks(text(format=name, pattern="6", maxLength=36), 10):
        adapter.validate_json(answer)
        if hasattr(kind, "fromisoformat"):
            kind.fromisoformat(json.loads(answer))


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("time", ["23:59:59.123456-08:00", "00:00:00Z"], ["12:00:60Z", "12:00:00+24:00", "12:00:00"]),
        ("date-time", ["2000-02-29T01:02:03+05:30"], ["1900-02-29T01:02:03Z", "0000-01-01T00:00:00Z"]),
        ("duration", ["P1Y2M3DT4H5M6S", "PT86400S", "P2W"], ["P9999999999D", "P", "P1DT"]),
        (
            "hostname",
            ["a", "ab", "a-b.example.com", "abc--d.io", "a--b.io", "a" * 63],
            ["a" * 64, ".".join(["a" * 60] * 5), "xn--a.com", "a-.com"],
        ),
        (
            "email",
            ["a.b+c@mail.example.co.uk", "a" * 64 + "@b.tech", "a@b.tests"],
            ["a" * 65 + "@b.org", "a@" + "b" * 64 + ".org", "a@" + "b." * 130 + "org", "a@b", "a@b.test"],
        ),
        (
            "uri",
            ["https://u:p@a.example:8080/b/?c=%20#d", "mailto:a@b.org", "file:///a", "s3://[1::2]/a", "ht:a"],
            ["http:", "http://", "https:%20", "http://a:65536", "http://1.2.3.256", "file://a:1/"],
        ),
    ],
)
def test_a_format_keeps_its_usual_values_and_loses_the_impossible(name, right, wrong):
    start = compiled(text(format=name))
    assert [value for value in right + wrong if accepts(start, json.dumps(value))] == right


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (number(exclusiveMinimum=0, maximum=0.5), ["0.5", "0.0001"], ["0", "0.0", "0." + "0" * 400 + "1"]),
        (number(minimum=-0.5, exclusiveMaximum=0), ["-0.5", "-0.1"], ["-0", "0"]),
        (number(exclusiveMinimum=-1, exclusiveMaximum=1), ["0.9", "-0.99", "0"], ["0." + "9" * 17, "-1"]),
        (number(exclusiveMinimum=2.5), ["2.51", "3"], ["2.5", "2.5" + "0" * 17 + "1"]),
        (number(minimum=0, allOf=[{}], exclusiveMinimum=True), ["1"], ["0"]),
        (number(maximum=0.9999999999999999), ["0.5"], ["1"]),
        (number(minimum=-1.7e308, maximum=1.7e308), ["-12.5"], []),
        (number(), ["6.02e23", "1.7e308", "1e-999", "0e999"], ["1e999", "-1.8E+308"]),
        ({}, ['"1e999"', '["\\" 1e999", 1e99]'], ['["\\\\", 1e999]']),
        ({"properties": {"a": NULL}}, ['{"a": null, "b": 1}'], ['{"a": null, "\\u0061": 1}']),
        ({"const": "\x1b"}, ['"\\u001b"'], []),
        (text(minLength=2, maxLength=2), ['"😀é"', '"\\n\\\\"'], ['"😀"', '"\\ud800a"']),
        ({"prefixItems": [NULL], "additionalItems": False}, ["[null]"], ["[1]"]),
        ({"items": [NULL], "allOf": [{}], "additionalItems": False}, ["[null]"], ["[null, 1]"]),
        ({"patternProperties": {r"^\w+$": NULL}}, ['{"é": null, "-": 1}'], ['{"é": 1}', '{"a\\n": 1}']),
        ({"enum": ["2002-02-29", "2004-02-29"], "format": "date"}, ['"2004-02-29"'], ['"2002-02-29"']),
        (
            text(pattern=r"^[^\d\s]\W.$"),
            ['"é-é"'],
            ['"٣-a"', '"\\u001c-a"', '"aéa"', '"a-\\r"', '"a-\u2028"'],
        ),
        (text(pattern=r"^[\w\W]b"), ['"ébc"'], ['"aab"']),
        ({"propertyNames": text(), "uniqueItems": False}, ['{"a": [1, 1]}'], []),
    ],
    ids=range(19),
)
def test_a_keyword_holds_at_its_edges(schema, right, wrong):
    start = compiled(schema)
    assert [answer for answer in right + wrong if accepts(start, answer)] == right


@pytest.mark.parametrize("step", ["0.07", "0.01", "0.14", "1.1", "0.003", "7"])
def test_multiples_are_exact_in_decimals(step):
    schema = number(multipleOf=json.loads(step))
    for answer in walks(schema, 20):
        assert Fraction(repr(json.loads(answer))) % Fraction(step) == 0
    start, places = compiled(schema), len(step.partition(".")[2])
    assert all(accepts(start, f"{n * float(step):.{places}f}") for n in range(-3, 30))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    walk: datetime.timedelta | None


class Owner(pydantic.BaseModel, extra="forbid"):
    format: Annotated[str, pydantic.Field(pattern=r"^\w\W?\S+$", max_length=5)]
    share: Annotated[float, pydantic.Field(gt=0, lt=1)]
    place: tuple[float, pydantic.NegativeInt]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_a_pydantic_model_reads_every_answer():
    schema = Owner.model_json_schema()
    for answer in walks(schema, 40):
        jsonschema.validate(json.loads(answer), schema)
        assert math.isfinite(Owner.model_validate_json(answer).place[0])


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (number(multipleOf=0.53), "multipleOf 0.53 cannot be enforced, because llguidance rounds"),
        (number(multipleOf=2**31), "multipleOf 2147483648 needs more than the 32 bits"),
        (number(multipleOf=0), "multipleOf must be a number above zero"),
        (number(multipleOf=0.25, minimum=1e15), "multipleOf 0.25 cannot be enforced beyond"),
        (number(allOf=[{"multipleOf": 100_003}, {"multipleOf": 100_019}]), "too many digits to be combined"),
        (number(minimum=10**400), "minimum must be within"),
        ({"const": 8011174267154663.0}, "const has 8011174267154663.0, which would be rounded"),
        ({"const": 1e30}, "const has an integer past"),
        ({"enum": [0.9999999999999999]}, "enum has 0.9999999999999999, which would be rounded"),
        ({"properties": {"a": {"const": "\0"}}}, "control character in const or enum"),
        ({"required": ["a", "a"], "minProperties": 3}, "minProperties cannot be enforced"),
        ({"oneOf": [{"type": "integer"}, number()]}, "oneOf cannot be enforced"),
        ({"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 3}, "divisibleBy"),
        ({"uniqueItems": True}, "uniqueItems"),
        (text(format="color"), "format: color"),
        (text(format="date", maxLength=9), "no string meets its pattern, format"),
        (text(pattern="a" * 400 + "(?=b)"), "a pattern is not valid, or not supported: look-around"),
        (text(pattern="[[:alpha:]]"), "pattern .* engines disagree"),
        ({"$ref": "#"}, "no text matches it"),
    ],
    ids=range(19),
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, words):
    with pytest.raises(InvalidRequestError, match=words):
        compiled(schema)

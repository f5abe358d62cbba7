"""A regex means what it means to Python."""

import itertools
import re

import pytest

from gptserve.engine.errors import InvalidRequestError
from tests.support.masks import accepts, compiled, walks

# Python and Rust disagree on a combining accent, a fraction, a control, and the Turkish dotted I.
CHARACTERS = "aK_7é\u0301½٣‿ \x1c\x85\n\rİſß[<"  # noqa: RUF001


@pytest.mark.parametrize(
    "regex",
    [r"\w", r"\W", r"\S", r"[^\W\d]", r"(?a)\W", r"(?a)(?u:\w)", r"(?i)[^a-z]", r"(?ai)[j-t]", ".", r"\<"],
)
def test_a_class_has_the_characters_that_it_has_in_python(regex):
    start = compiled(regex)
    assert [c for c in CHARACTERS if accepts(start, c)] == [c for c in CHARACTERS if re.fullmatch(regex, c)]


@pytest.mark.parametrize(
    "regex", [r"\w\W\S{3}", r"a{,2}b{1, 2}", r"(?x) a [ ] b # c", r"^[]a]+?/$|^b\Z", r"(?P<stop>a)b", ""]
)
def test_every_answer_matches_in_python(regex):
    assert all(re.fullmatch(regex, answer) for answer in walks(regex, 20))


@pytest.mark.parametrize(
    "regex",
    [
        "(a{1,3} ?){1,2}",
        "(a{2,3} *){2,3}",
        "( ?a{3,4}){0,2}",
        "(a{3} ?)+",
        "( ?(a+)(a |)){3,}",
        "(.{0,2}a? ?){1,2}",
        "((a{1,2}){1,2} ?){2}",
    ],
)
def test_nested_repeats_keep_their_meaning(regex):
    start = compiled(regex)
    for size in range(9):
        for text in map("".join, itertools.product("a ", repeat=size)):
            assert accepts(start, text) == bool(re.fullmatch(regex, text)), text


def test_what_only_rust_can_read_still_works():
    assert accepts(compiled(r"(\p{Greek}{1,3} ?){2}[^\pL]"), "λξ π1")
    assert not accepts(compiled(r"(\p{Greek}{1,3} ?){2}[^\pL]"), "λξ πa")
    assert accepts(compiled(r"(?<name>\x{41})"), "A")


@pytest.mark.parametrize(
    ("regex", "words"),
    [
        ("[a-z&&[^b]]", "engines disagree on &&"),
        ("a*+a", "possessive"),
        (r"a\b", r"it has \\b"),
        (r"[^\s\S]", "no text matches it"),
        ("\ud800", "surrogate"),
        (r"\w" * 5000, "too large"),
    ],
    ids=range(6),
)
def test_a_refusal_gives_the_cause(regex, words):
    with pytest.raises(InvalidRequestError, match=words):
        compiled(regex)

"""Structured output."""

import json
import math
import random
import re
import string
import threading
from contextlib import closing

import jsonschema
import pytest
import tokenizers

from gptserve.backends.interface import SampledToken
from gptserve.engine.decoding import output_processor
from gptserve.engine.decoding.grammar import constraint
from gptserve.engine.errors import InvalidRequestError
from gptserve.engine.lookahead import guess_chain
from gptserve.engine.options import GenerationOptions
from gptserve.engine.scheduling.slow_grammars import SlowGrammars
from gptserve_model.importing.vocabularies import from_tokens
from gptserve_model.loading import load_model
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from tests.engine.decoding.test_text import byte_level, sentencepiece_style
from tests.support.guessing import always_guess
from tests.support.masks import TOKEN_OF, compiled
from tests.support.models import random_model
from tests.support.running import answer, answers, open_engine

TOKENIZER = Tokenizer.from_characters(string.printable)
MODEL = random_model(TOKENIZER, eos_ids=(TOKENIZER.id_of(END_OF_TEXT),), vocab_size=384)
SHORT = {"type": "string", "maxLength": 6}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    record(name=SHORT, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(inner=record(flag={"type": "boolean"}, nothing={"type": "null"})),
    {"type": "array", "items": {"enum": ["red", "grün", "雪"]}, "minItems": 1, "maxItems": 4},
    {"anyOf": [{"const": 1}, SHORT, record(a={"type": "number"})]},
    {"type": "string", "pattern": "^[a-f]{3}-[0-9]{2}$"},
    {"type": "string", "format": "date"},
    {"type": "number", "minimum": -2.5, "maximum": 7},
    {"type": "array", "prefixItems": [{"type": "boolean"}, SHORT], "items": False, "minItems": 2},
    {
        "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}},
        "$ref": "#/$defs/tree",
    },
    {"type": "object"},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
]


@pytest.fixture(scope="module")
def engine():
    with open_engine(MODEL) as engine:
        yield engine


@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_twenty_seeds_all_validate_or_run_out(engine, schema):
    results = answers(
        engine, [("a", {"json_schema": schema, "seed": n, "max_new_tokens": 90}) for n in range(20)]
    )
    finished = [result for result in results if result.finish_reason == "stop"]
    for result in finished:
        jsonschema.validate(json.loads(result.text), schema)
    assert len({result.text for result in finished}) > 1


def test_a_regex_on_every_backend_beside_a_free_request(backend):
    free = ("a", {"seed": 1, "max_new_tokens": 4})
    bound = ("a", {"regex": r"[é-ë]\d{2}", "seed": 1, "top_k": 5, "logit_bias": {0: 100}, "logprobs": 0})
    with open_engine(MODEL, backend) as engine:
        constrained, beside = answers(engine, [bound, free])
        assert beside.token_ids == answers(engine, [free])[0].token_ids
    assert re.fullmatch(bound[1]["regex"], constrained.text)
    assert constrained.finish_reason == "stop"


@pytest.mark.parametrize("make", [byte_level, sentencepiece_style])
def test_tokens_of_several_characters_and_no_eos(make):
    pattern = "the (quick|lazy) (fox|dog)"
    with open_engine(random_model(Tokenizer(make().to_str()))) as engine:
        results = answers(engine, [("the", {"regex": pattern, "seed": seed}) for seed in range(10)])
    assert all(re.fullmatch(pattern, result.text) and result.finish_reason == "stop" for result in results)


def test_masks_from_several_threads_give_the_same_answers(engine, monkeypatch):
    jobs = [("a", {"json_schema": schema, "seed": 1, "max_new_tokens": 40}) for schema in SCHEMAS]
    alone = [answer(engine, prompt, **options) for prompt, options in jobs]
    monkeypatch.setattr(output_processor, "MASK_SECONDS_PER_THREAD", 1e-12)
    assert answers(engine, jobs) == alone


def test_slow_masks_are_computed_at_the_same_time(engine):
    requests, meeting = engine.prepare_choices("a", GenerationOptions(regex="a+"), 2), threading.Barrier(2)
    for request in requests:
        request.answer.sampler.constraint.seconds = 1
        request.answer.sampler.constraint.advance = lambda _: meeting.wait(30)
    jobs = [(request.answer, [], [SampledToken(TOKENIZER.id_of("a"))]) for request in requests]
    with closing(output_processor.OutputProcessor(2)) as processor:
        assert [delta.text for delta in processor.process(jobs)] == ["a", "a"]


@pytest.mark.parametrize("low", [2**53 + 1, 2**62 + 1, -(2**62) - 9001])
def test_large_bounds_are_not_rounded_outward(engine, low):
    schema = record(const={"type": "integer", "minimum": low, "maximum": low + 9000})
    for sign in (1, -1):  # the greatest digits that are allowed, and the least
        bias = {TOKENIZER.id_of(str(digit)): sign * 10 * digit for digit in range(10)}
        result = answer(engine, "a", json_schema=schema, logit_bias=bias, temperature=0)
        jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"const": 2**60 + 1}, "const has an integer past"),
        (record(id={"enum": [1, [-(2**60)]]}), "enum has an integer past"),
        ({"type": "object", "minProperties": 2}, "minProperties cannot be enforced"),
    ],
)
def test_what_would_be_enforced_only_roughly_is_refused(engine, schema, words):
    with pytest.raises(InvalidRequestError, match=words):
        answer(engine, "a", json_schema=schema)


def test_a_model_that_loves_white_space_still_finishes(engine):
    bias = {TOKENIZER.id_of(space): 100 for space in " \n\t"}
    schema = SCHEMAS[1] | {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": "[ \n]*"}}
    assert answer(engine, "a", json_schema=schema, logit_bias=bias).finish_reason == "stop"


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": {"type": "no such type"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": {"$ref": "other.json"}},
        {"json_schema": {"enum": ["x" * 100_000]}},
        {"json_schema": {"const": "\ud800"}},
        {"regex": "(unclosed"},
        {"regex": r"(a)\1"},
        {"json_schema": {}, "regex": "a"},
    ],
    ids=range(8),
)
def test_an_invalid_or_unsupported_grammar_is_refused(engine, options):
    with pytest.raises(InvalidRequestError) as refusal:
        answer(engine, "a", **options)
    assert refusal.value.param == list(options)[-1]


def test_a_vocabulary_that_cannot_spell_the_output():
    with open_engine(random_model(from_tokens(dict(enumerate("abc\n"))), vocab_size=4)) as engine:
        with pytest.raises(InvalidRequestError, match=r"cannot spell the output: it has no token for '\{'"):
            engine.prepare("a", GenerationOptions(json_schema=SCHEMAS[0]))
        with pytest.raises(InvalidRequestError, match="cannot spell"):
            engine.prepare("a", GenerationOptions(regex=r"\d+"))

        alone = answer(engine, "a", seed=1)
        requests = [
            engine.prepare("a", GenerationOptions(**o)) for o in ({"regex": r"[ab]{5}\d"}, {"seed": 1})
        ]
        for request in requests:
            engine.submit(request)
        with pytest.raises(InvalidRequestError, match="cannot go on"):
            engine.wait_for(requests[0])
        assert engine.wait_for(requests[1]) == alone


def wordy_model():
    """Its tokens are long, like a real vocabulary's, so that a mask looks many letters ahead."""
    chance = random.Random(0)
    words = {"".join(chance.choices("abcdeé字", k=chance.randint(2, 14))) for _ in range(600)}
    tokens = [*"abcdeé字 .\n", *sorted(words), *(" " + word for word in sorted(words)[::9])]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    return random_model(Tokenizer(inner.to_str()), vocab_size=len(tokens), context=300)


@pytest.mark.parametrize(
    ("regex", "longest_word", "most_words"),
    [(r"(\w{1,20}\s?){1,30}", 20, 30), (r"(\s?(\w|-){1,40}){1,60}", 40, 60)],
)
def test_nested_repeats_run_to_their_end(monkeypatch, regex, longest_word, most_words):
    monkeypatch.setattr(constraint, "MASK_FUEL", 100_000)
    with open_engine(wordy_model()) as engine:
        result = answer(engine, "a", regex=regex, seed=1, max_new_tokens=900)
    assert result.finish_reason == "stop"
    # Python's own matcher may backtrack for ever on these.
    assert sum(math.ceil(len(run) / longest_word) for run in result.text.split()) == most_words


def outcome(engine, options, choices):
    """The first answer's text and its reason for ending, or its error."""
    requests = engine.prepare_choices("a", GenerationOptions(**options), choices)
    engine.submit(*reversed(requests))
    try:
        result = engine.wait_for(requests[0])
        return result.text, result.finish_reason
    except InvalidRequestError as error:
        return str(error)
    finally:
        for request in requests:
            engine.cancel(request)


@pytest.mark.parametrize("fuel", [100_000, 150_000])
def test_a_grammar_that_is_too_complex_says_so_whatever_else_runs(monkeypatch, fuel):
    monkeypatch.setattr(constraint, "MASK_FUEL", fuel)
    monkeypatch.setattr(guess_chain, "MAX_MASK_SECONDS", math.inf)
    options = {"regex": r"([^ ]{1,20}| ){1,100}", "seed": 1, "max_new_tokens": 60}
    model = wordy_model()
    with (
        open_engine(model, speculation=False) as plain,
        open_engine(model, lookaheads=always_guess) as guessing,
    ):
        alone = outcome(plain, options, 1)
        assert re.match(r"regex: it is too complex to follow past token [1-9]", alone)
        assert [outcome(plain, options, 4), outcome(guessing, options, 1)] == [alone, alone]
        assert outcome(guessing, options, 4) == alone
        assert guessing.snapshot().tokens_guessed > 0


def test_a_long_answer_outlives_a_full_lexer(monkeypatch):
    monkeypatch.setattr(constraint, "MAX_LEXER_STATES", 1000)
    place = compiled("[aé字😀]{0,500}")
    for _ in range(500):
        assert not (place.stuck or place.complete)
        place.advance(TOKEN_OF[ord("a")])
    assert place.complete


def test_slow_grammars_take_turns_and_leave_half_of_the_time_to_others(engine):
    slow = engine.prepare_choices("a", GenerationOptions(regex="a+"), 3)
    free = engine.prepare("a", GenerationOptions())
    for request in slow:
        request.answer.sampler.constraint.seconds = 0.5
    slow_grammars = SlowGrammars(threads=1)

    def step(requests, now):
        sitting_out = slow_grammars.sitting_out(requests, now)
        stepped = [request for request in requests if request not in sitting_out]
        for request in stepped:
            request.last_output_time = now
        return stepped

    assert step([*slow, free], 1.0) == [slow[0], free]
    assert step([*slow, free], 1.9) == [free]
    assert step([*slow, free], 2.0) == [slow[1], free]
    assert step(slow, 2.1) == [slow[2]]


@pytest.mark.network
def test_nested_repeats_on_a_real_vocabulary():
    with open_engine(load_model("HuggingFaceTB/SmolLM2-135M-Instruct")) as engine:
        options = {"regex": r"(\w{1,20}\s?){1,30}", "temperature": 0, "max_new_tokens": 100}
        result = answer(engine, "Once upon a time there was a ", **options)
    assert (len(result.text.split()), result.finish_reason) == (30, "stop")

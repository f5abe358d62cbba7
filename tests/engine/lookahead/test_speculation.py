"""Guesses never change an answer, and are made only while they pay. See also test_determinism.py."""

import math
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest

from gptserve.backends.interface import SampledToken
from gptserve.engine.lookahead.speculation import Speculation
from gptserve_model.loading import load_model
from tests.support.guessing import always_guess
from tests.support.models import random_model, reciting_model
from tests.support.running import answer, answers, open_engine

SCHEMA = {"type": "object", "properties": {"speaker": {"enum": ["king", "queen"]}, "n": {"type": "boolean"}}}
SCHEMA |= {"required": ["speaker", "n"], "additionalProperties": False}
PROMPT = "ROMEO:\nWhat say you?\n\nJULIET:\nWhat say you?\n\n"


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 5, "repetition_penalty": 1.5, "frequency_penalty": 1, "logit_bias": {40: 3}},
        {"stop": ["the", " and"], "max_new_tokens": 200},
        {"json_schema": SCHEMA},
        {"regex": r"(ROMEO|KING): [a-z ]{5,30}\.", "presence_penalty": 1},
        {"max_new_tokens": 3},
        {"max_new_tokens": 300},  # to the window's edge, and past it
        {"max_new_tokens": 300, "on_context_full": "stop"},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_trained_model_answers_the_same(options):
    model = load_model()
    jobs = [(PROMPT, {"seed": seed, "logprobs": 2, "max_new_tokens": 60} | options) for seed in range(3)]
    with (
        open_engine(model, speculation=False) as plain,
        open_engine(model, lookaheads=always_guess) as guessing,
    ):
        assert answers(guessing, jobs) == answers(plain, jobs)
        assert guessing.snapshot().guesses_accepted > 0
        assert plain.snapshot().tokens_guessed == 0


def test_an_answer_ends_at_its_eos_even_among_right_guesses():
    with open_engine(
        reciting_model([1, 2, 3, 1, 2, 3, 1, 9, 1, 2, 3], eos_ids=(9,)), lookaheads=always_guess
    ) as engine:
        result = answer(engine, [3])
        assert (result.token_ids, result.finish_reason) == ([1, 2, 3, 1, 2, 3, 1, 9], "stop")
        assert engine.snapshot().guesses_accepted > 0


def test_a_guess_that_overflows_does_not_fail_the_request():
    model = random_model(final_norm=False)
    model.weights["embedding.weight"][5] = 3e38
    options = {"seed": 1, "logit_bias": {5: -100}, "max_new_tokens": 9}
    fives = partial(
        always_guess, draft=lambda chunks: [SampledToken(5) for chunk in chunks for _ in chunk.specs]
    )
    with open_engine(model, speculation=False) as plain, open_engine(model, lookaheads=fives) as guessing:
        assert answer(guessing, [1], **options) == answer(plain, [1], **options)
        assert guessing.snapshot().tokens_guessed > 0


@pytest.fixture
def on_a_fake_clock():
    """An engine whose steps take the time that the test says, with a count of each kind."""
    clock = SimpleNamespace(now=0.0, steps=0, drafts=0, draft_floor=0.3, wrong=False, paging=0.0)

    def timed_speculation(runner):
        exact, draft = runner.step, runner.make_draft()

        def timed_step(chunks):
            clock.now += math.hypot(1, 0.1 * sum(len(chunk.tokens) for chunk in chunks)) / 100
            clock.steps += 1
            clock.outputs.append(clock.now)
            return exact(chunks)

        def timed_draft(chunks):
            clock.now += math.hypot(clock.draft_floor, 0.06 * sum(len(c.tokens) for c in chunks)) / 100
            clock.now, clock.paging = clock.now + clock.paging, 0.0
            clock.drafts += 1
            return [SampledToken(one.token // (1 + clock.wrong)) for one in draft(chunks)]

        runner.step = timed_step
        return [Speculation(runner.capacity, timed_draft, clock=lambda: clock.now)]

    model = random_model(context=600, vocab_size=5000)
    with open_engine(model, lookaheads=timed_speculation, clock=lambda: clock.now) as engine:

        def run(clients, tokens=500):
            clock.steps, clock.drafts, clock.outputs = 0, 0, []
            answers(engine, [([seed], {"seed": seed, "max_new_tokens": tokens}) for seed in range(clients)])

        yield clock, run


def test_one_client_is_drafted_for_and_a_full_batch_is_not(on_a_fake_clock):
    clock, run = on_a_fake_clock
    run(1)
    assert clock.steps < 125
    run(24, tokens=200)
    assert clock.drafts < 30


@pytest.mark.parametrize("clients", [1, 3])
def test_drafting_and_checking_together_keep_streams_flowing(on_a_fake_clock, clients):
    clock, run = on_a_fake_clock
    run(clients)  # learns what steps cost
    run(clients)
    assert clock.drafts > clock.steps
    assert max(b - a for a, b in pairwise(clock.outputs)) < 0.075


@pytest.mark.parametrize("trouble", [{"wrong": True}, {"draft_floor": 1.2}], ids=["wrong", "slow"])
def test_it_backs_off_from_a_bad_draft_and_returns_to_a_good_one(on_a_fake_clock, trouble):
    clock, run = on_a_fake_clock
    vars(clock).update(trouble)
    run(1)
    assert clock.drafts < 60
    vars(clock).update(wrong=False, draft_floor=0.3)
    for _ in range(4):
        run(1)
    assert clock.steps < 150


def test_a_draft_is_not_given_up_because_its_first_step_pages_it_in(on_a_fake_clock):
    clock, run = on_a_fake_clock
    clock.paging = 0.1
    run(1)
    assert clock.steps < 125

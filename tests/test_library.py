"""`gptserve.load`, on the bundled model."""

import threading

import pytest

import gptserve
from gptserve.engine.errors import InvalidRequestError
from gptserve_model.errors import GptserveError
from tests.running import wait_until


@pytest.fixture(scope="module")
def model():
    with gptserve.load(max_batch=4) as model:
        yield model


def test_the_bundled_model_has_learned_its_plays(model):
    assert model.generate("JULIET:\nO Romeo, Rom", temperature=0, max_new_tokens=2).text == "eo"


def test_many_prompts_give_what_each_gives_alone(model):
    prompts = [f"{name}:" for name in ("ROMEO", "JULIET", "KING", "雪")] * 100
    together = model.generate(prompts, seed=3, max_new_tokens=8)
    assert together == [model.generate(prompt, seed=3, max_new_tokens=8) for prompt in prompts[:4]] * 100


def test_a_stream_joins_to_the_answer(model):
    deltas = list(model.stream([5, 6], seed=3))
    assert "".join(delta.text for delta in deltas) == model.generate([5, 6], seed=3).text
    assert deltas[-1].finish_reason == "length"


def test_leaving_a_stream_stops_its_work(model):
    for _ in model.stream("A", max_new_tokens=100_000, ignore_eos=True):
        break
    wait_until(lambda: not model._engine.scheduler.running, seconds=10)


def test_mistakes_are_named_at_the_call(model):
    with pytest.raises(InvalidRequestError, match="top_q: unknown field"):
        model.stream("A", top_q=1)
    with pytest.raises(GptserveError, match="max_batch"):
        gptserve.load(max_batch=0)


def test_a_forgotten_model_ends_its_threads():
    before = set(threading.enumerate())
    assert gptserve.load(threads=3).generate("A", max_new_tokens=2).usage.completion_tokens == 2
    wait_until(lambda: set(threading.enumerate()) <= before)

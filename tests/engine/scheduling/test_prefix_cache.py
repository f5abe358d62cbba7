"""Prompts that begin alike share work, and nothing else about their answers changes."""

import random

import pytest

from gptserve.engine.decoding.answer import Prompt
from gptserve.engine.options import GenerationOptions
from tests.support.models import LLAMA, random_model
from tests.support.running import answer, open_engine, serving

MODEL = random_model(**LLAMA, context=200)
TEXT = random.Random(0).choices(range(300), k=200)
OPTIONS = {"seed": 3, "logprobs": 2, "max_new_tokens": 5}


@pytest.fixture
def cold():
    with open_engine(MODEL, prefix_cache=False) as engine:
        yield engine


@pytest.fixture
def warm():
    with open_engine(MODEL) as engine:
        yield engine


@pytest.mark.parametrize(
    ("blocks", "extra", "hits"), [(1, -1, 0), (1, 0, 0), (1, 1, 1), (3, 0, 2), (3, 5, 3)]
)
def test_a_prompt_that_comes_twice(cold, warm, blocks, extra, hits):
    size = warm.runner.capacity.block_size
    prompt = TEXT[: blocks * size + extra]
    results = [answer(engine, prompt, **OPTIONS) for engine in (warm, warm, cold, cold)]
    assert results == [results[0]] * 4
    assert [result.usage.cached_tokens for result in results] == [0, hits * size, 0, 0]


def test_a_second_turn_reuses_the_first_answer(cold, warm):
    first = answer(warm, TEXT[:10], seed=1, max_new_tokens=90)
    prompt = TEXT[:10] + first.token_ids + [1, 2, 3]
    second = answer(warm, prompt, **OPTIONS)
    assert second == answer(cold, prompt, **OPTIONS)
    assert second.usage.cached_tokens == 96


def test_the_same_block_after_another_beginning_is_not_a_hit(warm):
    answer(warm, TEXT[:100], **OPTIONS)
    assert answer(warm, [TEXT[0] + 1, *TEXT[1:100]], **OPTIONS).usage.cached_tokens == 0


def test_a_sliding_window_does_not_write_over_what_it_shared(cold, warm):
    answer(warm, TEXT[:190], max_new_tokens=30)
    again = answer(warm, TEXT[:150], **OPTIONS)
    assert again.usage.cached_tokens >= 128
    assert again == answer(cold, TEXT[:150], **OPTIONS)


@pytest.mark.parametrize("lengths", [(70, 100), (100, 70)])
def test_overlapping_prompts_score_the_same_in_either_order(cold, warm, lengths):
    def score(engine, length):
        request = engine.prepare(Prompt(TEXT[:length], scored=True), GenerationOptions(**OPTIONS))
        engine.submit(request)
        assert engine.wait_for(request).usage.cached_tokens == 0
        return request.answer.prompt_logprobs

    assert [score(warm, length) for length in lengths] == [score(cold, length) for length in lengths]


def test_choices_compute_their_prompt_once_and_openai_usage_reports_hits():
    with serving(MODEL, speculation=False) as client:
        rows, step = [], client.engine.runner.step
        client.engine.runner.step = lambda chunks: rows.extend(len(c.tokens) for c in chunks) or step(chunks)
        body = {"prompt": TEXT[:129], "n": 8, "max_tokens": 1, "seed": 0}
        first, second = (client.post("/v1/completions", json=body).json() for _ in range(2))
    assert sum(rows) == 128 + 2 * 8
    assert first["choices"] == second["choices"]
    assert [one["usage"]["prompt_tokens_details"]["cached_tokens"] for one in (first, second)] == [0, 128]

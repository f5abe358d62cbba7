"""`gptserve bench` reports what it ran. No figure is checked against a speed."""

import json

import pytest

from gptserve.backends.interface import Ceilings
from gptserve.bench import Bench
from tests.support.models import random_model
from tests.support.running import open_engine


def test_the_shares_follow_from_the_models_size_and_no_prompt_is_a_cache_hit():
    with open_engine(random_model(context=300)) as engine:
        bench, requests, submit = Bench(engine, Ceilings(1e9, 1e9)), [], engine.submit
        engine.submit = lambda request: requests.append(request) or submit(request)
        row = bench.measure(clients=4, seconds=0)
    assert [(one.answer.prompt_tokens, one.answer.length, one.answer.cached_tokens) for one in requests] == [
        (60, 128, 0)
    ] * 4
    layers, head, kv = 2 * (4 * 64 * 64 + 2 * 64 * 96), 300 * 64, 2 * 2 * 64 * (60 + 64)
    assert row.memory_share == pytest.approx(row.tokens_per_second * 4 * ((layers + head) / 4 + kv) / 1e9)
    assert row.arithmetic_share == pytest.approx(
        row.tokens_per_second * 2 * (layers * 188 / 128 + head + kv) / 1e9
    )


def test_the_command(call):
    options = ["--seconds", 0, "--clients", 1, "--clients", 3, "--dtype", "int8", "--device", "cpu"]
    result = call("bench", "--json", *options)
    assert result.returncode == 0
    report = json.loads(result.stdout)
    assert [row["clients"] for row in report["rows"]] == [1, 3]
    assert min(report["bytes_per_second"], report["operations_per_second"], *report["rows"][0].values()) > 0

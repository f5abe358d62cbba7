"""`--dtype int8`. The conformance and determinism suites cover it too."""

import inspect
import math
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

from gptserve.backends.reference.attention_maps import attention_maps
from gptserve.backends.selection import create_runner
from gptserve.backends.settings import RunnerSettings
from gptserve.engine.errors import UnavailableError
from gptserve_model.errors import GptserveError
from gptserve_model.loading import load_model
from gptserve_model.weights import read
from tests.support.models import BIASES, LLAMA, random_model
from tests.support.running import all_logits, answer, open_engine, open_runner

TOKENS = list(range(40))


def perplexity(model, dtype, text):
    ids, size, losses = model.tokenizer.encode(text), min(model.graph.context, 512), []
    with open_runner(model, dtype=dtype) as runner:
        for start in range(0, min(len(ids) - size, 4096), size):
            logits = torch.from_numpy(all_logits(runner, ids[start : start + size], chunk=64))
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[start + 1 :][:size])))
    return math.exp(sum(losses) / len(losses))


@pytest.mark.parametrize(
    "name",
    [
        "shakespeare",
        pytest.param("openai-community/gpt2", marks=pytest.mark.network),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.network),
    ],
)
def test_perplexity_rises_by_under_one_percent(name):
    model = load_model(name)
    if name == "shakespeare":  # it knows no other kind of text than its own
        with open_engine(model) as engine:
            text = answer(engine, "KING:", seed=0, max_new_tokens=2100).text
    else:
        text = inspect.getsource(textwrap)[:8000] + Path(inspect.getfile(inspect)).read_text()[:12000]
    assert perplexity(model, "int8", text) < 1.01 * perplexity(model, "float32", text)


def test_an_input_with_a_large_constant_part_keeps_its_precision():
    model = random_model(**BIASES)
    model.weights["final_norm.bias"][:3] = 500
    with open_runner(model) as exact, open_runner(model, dtype="int8") as small:
        assert np.abs(all_logits(small, TOKENS) - all_logits(exact, TOKENS)).mean() < 0.03


def test_the_weights_of_the_input_that_varies_most_are_exact():
    model = random_model(**BIASES | {"tied": False})
    model.weights["final_norm.weight"][5] = 10
    head = model.weights["head.weight"]
    head[:, 5] = 0.1 * head.abs().amax(1)  # These are neither the largest of their group nor next to zero.
    with open_runner(model, dtype="int8") as small:
        name = small.graph.nodes[small.graph.logits].matrix.name
        errors = (read(small.read_back, name) - head).abs().amax(0)
    assert errors[5] < 1e-3 * errors.median()


def test_the_copy_depends_on_no_other_setting():
    results, model = [], random_model(**LLAMA, width=200)
    for settings in ({"threads": 1}, {"threads": 3, "max_batch": 1, "kv_memory": "100KB"}):
        with open_runner(model, dtype="int8", **settings) as runner:
            results.append(all_logits(runner, TOKENS, chunk=8))
    assert np.array_equal(*results)


@pytest.mark.parametrize("shape", [BIASES | {"width": 70}, LLAMA | {"mlp_width": 41}])
def test_attention_maps_come_from_the_rounded_weights(shape):
    model = random_model(**shape)
    with open_runner(model) as exact, open_runner(model, dtype="int8") as small:
        first, second = (attention_maps(r.graph, r.read_back, TOKENS, [1], [0, 3]) for r in (exact, small))
    assert 0 < np.abs(first - second).max() < 0.03


def test_overflow_is_an_error_and_not_a_wrong_token():
    model = random_model(final_norm=False)
    model.weights["embedding.weight"][5] = 3e38
    with open_engine(model, dtype="int8") as engine, pytest.raises(UnavailableError, match="not finite"):
        answer(engine, [5])


def test_the_reference_backend_refuses_it():
    with pytest.raises(GptserveError, match="int8 is not available"):
        create_runner(random_model(), RunnerSettings(dtype="int8", backend="reference"))

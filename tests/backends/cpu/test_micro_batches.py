"""A tiny model's threads each take some of a step's chunks, and the results are those of one thread."""

import numpy as np
import pytest

from gptserve.backends.cpu.runtime.micro_batches import MicroBatches
from gptserve.backends.interface import Chunk, SampleSpec
from tests.support.models import BIASES, LLAMA, random_model
from tests.support.running import open_runner


@pytest.fixture
def splits(monkeypatch):
    """The number of chunks in each micro-batch, for every step that has any."""
    seen, step = [], MicroBatches.step
    monkeypatch.setattr(
        MicroBatches, "step", lambda self, batches: seen.append([*map(len, batches)]) or step(self, batches)
    )
    return seen


def two_steps(runner, lengths, run):
    """Prefill each prompt, and then decode from it."""
    size = runner.capacity.blocks_for(100)
    blocks = [range(size * index, size * (index + 1)) for index in range(len(lengths))]
    specs = [[SampleSpec(1.0, 20, noise_counter=1000 * index, logprobs=2)] for index in range(len(lengths))]
    prompts = [[(7 * index + at) % 300 for at in range(length)] for index, length in enumerate(lengths)]
    first = runner.step(list(map(Chunk, prompts, [0] * len(lengths), blocks, specs)))
    logits = runner.logits()
    second = runner.step(list(map(Chunk, [[one.token] for one in first], lengths, blocks, specs, [run] * 99)))
    return first + second, logits


@pytest.mark.parametrize(("shape", "dtype"), [(LLAMA, "float32"), (BIASES, "bfloat16"), (LLAMA, "int8")])
@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([9, 8], [[1, 1], [1, 1]]),
        ([20, 5, 6, 7], [[1, 3], [2, 2]]),
        ([3] * 32, [[8] * 4, [8] * 4]),
        ([80, 2], [[1, 1]]),  # One thread would have nearly all of the prefill.
        ([90] * 6, [[3, 3]]),  # The prefill has too many rows.
    ],
)
def test_tokens_and_logits_are_those_of_one_thread(splits, shape, dtype, lengths, expected):
    model = random_model(**shape)
    with open_runner(model, dtype=dtype, threads=1) as one, open_runner(model, dtype=dtype, threads=2) as two:
        tokens, logits = two_steps(one, lengths, run=3)
        shared_tokens, shared_logits = two_steps(two, lengths, run=3)
    assert shared_tokens == tokens and np.array_equal(shared_logits, logits)
    assert splits == expected

"""`gptserve.load`, on the bundled model."""

import os
import pickle
import subprocess
import sys
import threading
from itertools import islice

import pytest

import gptserve
from gptserve.engine.errors import InvalidRequestError
from gptserve_model.errors import GptserveError
from tests.support.running import wait_until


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
    wait_until(lambda: not model._engine.snapshot().running, seconds=10)


@pytest.mark.parametrize("wrap", [lambda stream: stream, enumerate])
def test_leaving_a_stream_that_a_variable_holds_stops_its_work_too(model, wrap):
    engine, stream = model._engine, model.stream("A", max_new_tokens=100_000, ignore_eos=True)
    for _ in wrap(stream):
        break
    wait_until(
        lambda: (
            not (engine.snapshot().running or engine.snapshot().waiting or engine.snapshot().kv_blocks_used)
        ),
        10,
    )
    del stream
    wait_until(lambda: not engine._unfinished)


def test_a_stream_that_was_left_can_be_read_on(model):
    options = {"seed": 3, "max_new_tokens": 200, "ignore_eos": True}
    stream = model.stream("A", **options)
    deltas = [next(stream)]
    while piece := list(islice(stream, 1)):
        deltas += piece
    assert [id_ for delta in deltas for id_ in delta.token_ids] == model.generate("A", **options).token_ids


FORKS = """
import multiprocessing, os, sys, torch, gptserve
from gptserve_model.errors import GptserveError

def own_model(settings):
    with gptserve.load(**settings) as own:
        return own.generate("A", seed=1, max_new_tokens=9).token_ids

def parents_model(use):
    try:
        list(stream) if use == "stream" else model.generate("A")
    except GptserveError as error:
        return str(error)

def only_torch(size):
    return torch.ones(size, size).exp().log().sum().item()

model = gptserve.load(device="cpu")
stream = model.stream("A", max_new_tokens=100_000, ignore_eos=True)
next(stream)
expected = model.generate("A", seed=1, max_new_tokens=9).token_ids
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(only_torch, [1000]).get(100) == [10**6]
    assert all("spawn" in words for words in pool.map_async(parents_model, ["stream", "generate"]).get(100))
    settings = [{"device": "cpu"}, {"device": "cpu", "threads": 2}]
    assert pool.map_async(own_model, settings).get(100) == [expected] * 2
if not os.fork():
    sys.exit()  # with the exit handlers, which multiprocessing skips
assert os.wait()[1] == 0
assert next(stream).token_ids
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_loads_its_own_model_and_is_refused_its_parents():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    result = subprocess.run([sys.executable, "-c", FORKS], env=environment, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode()


def test_a_mistake_can_be_sent_back_from_a_worker_process(model):
    with pytest.raises(InvalidRequestError) as mistake:
        model.generate("A", top_q=1)
    copy = pickle.loads(pickle.dumps(mistake.value))
    assert (type(copy), str(copy), copy.param) == (InvalidRequestError, "top_q: unknown field", "top_q")


def test_sending_a_model_to_another_process_says_what_to_do(model):
    with pytest.raises(TypeError, match=r"call gptserve\.load\(\) there"):
        pickle.dumps(model)


def test_mistakes_are_named_at_the_call(model):
    with pytest.raises(InvalidRequestError, match="top_q: unknown field"):
        model.stream("A", top_q=1)
    with pytest.raises(GptserveError, match="max_batch"):
        gptserve.load(max_batch=0)


def test_a_forgotten_model_ends_its_threads():
    before = set(threading.enumerate())
    assert gptserve.load(threads=3).generate("A", max_new_tokens=2).usage.completion_tokens == 2
    wait_until(lambda: set(threading.enumerate()) <= before)

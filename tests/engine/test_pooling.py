"""Embeddings are the graph's final hidden state, on every backend and whatever else the engine does."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from gptserve.backends.interface import Chunk
from gptserve.backends.lowering.hidden_states import without_head
from gptserve.backends.lowering.lower import lower
from gptserve.engine.embedding import EmbeddingOptions
from gptserve.engine.errors import QueueFullError, UnavailableError
from gptserve.engine.options import GenerationOptions
from gptserve.engine.request import Request
from gptserve_model.errors import GptserveError
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.weights import Converted
from tests.support import graphs
from tests.support.models import BIASES, LLAMA, random_model
from tests.support.running import all_logits, answer, open_engine, open_runner, run_together
from tests.support.tangles import tangled_model

TOKENS = np.random.default_rng(0).integers(0, 61, 150).tolist()
MIXED = {"window", "lag", "experts", "gqa", "rotary", "final_lag", "tied_head"}


def hidden_states(model, tokens):
    graph = model.graph
    interpreter = Interpreter(graph, Converted(model.tensors(), torch.float64), torch.tensor(tokens))
    return interpreter.run([graph.hidden])[0].numpy()


def prepare(engine, inputs, **options):
    return engine.prepare_embeddings(inputs, EmbeddingOptions(**{"normalize": False} | options))


def embed(engine, inputs, **options):
    requests = prepare(engine, inputs, **options)
    run_together(engine, requests)
    return vectors(requests)


def vectors(requests):
    return np.stack([request.embedding.vector for request in requests])


@pytest.mark.parametrize("options", [LLAMA, BIASES | {"final_norm": False}], ids=["llama", "no final norm"])
def test_the_last_state_and_the_mean(backend, options):
    model, inputs = random_model(**options, layers=1), [TOKENS[:21], TOKENS[30:31]]
    exact = [hidden_states(model, tokens) for tokens in inputs]
    with open_engine(model, backend, max_batch=4) as engine:
        requests = prepare(engine, inputs) + prepare(engine, inputs, pooling="mean")
        run_together(engine, requests)
        assert engine.snapshot().statistics.batch_size.total == 4  # The mean needs no rows of logits.
    expected = [states[-1] for states in exact] + [states.mean(0) for states in exact]
    np.testing.assert_allclose(vectors(requests), expected, atol=3e-5)


def assert_runner_gives_hidden_states(model, backend="cpu", dtype="float32", tolerance=2e-3):
    tokens = graphs.random_tokens(model, min(30, model.graph.context)).tolist()
    with open_runner(model, backend, dtype, max_batch=2) as runner:
        blocks = list(range(runner.capacity.blocks_for(len(tokens))))
        chunk = Chunk(tokens, 0, blocks, [], 0, blocks if runner.capacity.sliding else ())
        states = runner.hidden_states([chunk], range(len(tokens)))
    exact = hidden_states(model, tokens)
    assert states.dtype == np.float32 and states.shape == exact.shape
    assert np.linalg.norm(states - exact) <= tolerance * np.linalg.norm(exact)


def test_any_graph_has_its_hidden_state():
    """In a tangle, it may be any node: a constant, a query, or one that the logits do not read."""
    for model in [*map(graphs.random_model, range(8)), *map(tangled_model, range(30))]:
        assert_runner_gives_hidden_states(model)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.02)])
def test_windows_lags_and_experts_on_the_gpu(dtype, tolerance):
    assert_runner_gives_hidden_states(graphs.random_model(3, MIXED, layers=1), "cuda", dtype, tolerance)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "int4"])
def test_rounded_weights_give_the_state_that_their_head_reads(dtype):
    model = random_model(**LLAMA | {"tied": False})
    with open_runner(model, dtype=dtype) as runner:
        logits = all_logits(runner, TOKENS[:16])
        states = runner.hidden_states([Chunk(TOKENS[:16], 0, [0], [])], range(16))
        graph, weights = runner.graph, Converted(runner.read_back, torch.float32)
        interpreter = Interpreter(graph, weights, torch.tensor(TOKENS[:16]))
        (from_states,) = interpreter.run([graph.logits], {graph.hidden: torch.from_numpy(states)})
    assert np.linalg.norm(from_states.numpy() - logits) < 0.02 * np.linalg.norm(logits)


def test_the_head_is_not_computed():
    program = lower(random_model(**LLAMA), interleaved=False).program
    *body, head = (matmul.matrices for matmul in program.matmuls)
    assert program.graph.tensors[head[0]].shape[0] == program.graph.vocab_size
    assert [matmul.matrices for matmul in without_head(program).matmuls] == body


@pytest.mark.parametrize("backend", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("features", [MIXED, {"rotary"}], ids=["mixed", "plain"])
def test_the_same_bits_chunked_cached_and_beside_answers(backend, features):
    model = graphs.random_model(3, features, layers=2, context=160, vocab_size=61)
    inputs = [TOKENS[:length] for length in (140, 1, 70, 129, 33)]
    options = GenerationOptions(max_new_tokens=80, seed=0, logprobs=0)
    with open_engine(model, backend, max_batch=1, prefix_cache=False) as engine:
        alone = np.concatenate([embed(engine, inputs, pooling=pooling) for pooling in ("last", "mean")])
        said, blocks = answer(engine, TOKENS[:63], **dict(options)), engine.runner.capacity.blocks

    limits = {"blocks": blocks + 2, "step_tokens": 11}
    with open_engine(model, backend, max_batch=6, limits=limits) as engine:
        for _ in range(2):
            requests = prepare(engine, inputs) + prepare(engine, inputs, pooling="mean")
            first, last = (engine.prepare(TOKENS[:63], options) for _ in range(2))
            ends = run_together(engine, [first, *requests, last])
            assert vectors(requests).tobytes() == alone.tobytes()
            assert ends[0] == ends[-1] == said
        assert any(end.usage.cached_tokens for end in ends[1:6])
        assert not any(end.usage.cached_tokens for end in ends[6:11])
        assert engine.snapshot().kv_blocks_used == 0


def test_a_mean_that_is_set_back_counts_no_token_twice():
    model = random_model(**LLAMA)
    with open_engine(model, limits={"step_tokens": 20}, start=False) as engine:
        (request,) = prepare(engine, TOKENS[:90], pooling="mean")
        engine.submit(request)
        for _ in range(2):
            assert engine.step() and engine.step()
            engine.suspend(request)
            engine.resume(request)
        while engine.step():
            pass
        assert request.setbacks > 2
    np.testing.assert_allclose(request.embedding.vector, hidden_states(model, TOKENS[:90]).mean(0), atol=2e-5)


def test_a_long_list_takes_one_batch_of_places_and_leaves_the_queue_to_others():
    with open_engine(random_model(), max_batch=2, max_queue=1, start=False) as engine:
        requests, other = prepare(engine, [[token] for token in range(40)]), prepare(engine, [[1], [2]])
        engine.submit(*requests)
        engine.submit(other[0])
        with pytest.raises(QueueFullError):
            engine.submit(other[1])
        for _ in range(3):
            engine.step()
        assert other[0].outbox.take() and not requests[-1].outbox.take()
        for request in requests:
            engine.cancel(request)
        assert not engine.step() and engine.snapshot().waiting == 0


def test_letting_go_of_a_request_does_not_search_the_rest_of_its_list(monkeypatch):
    with open_engine(random_model(), max_batch=2, start=False) as engine:
        requests, compared = prepare(engine, [[1]] * 40), []
        engine.submit(*requests)
        assert engine.step() and requests[0].outbox.take()
        monkeypatch.setattr(Request, "__eq__", lambda one, other: compared.append(other) or one is other)
        engine.cancel(requests[0])
        assert not compared


def test_an_array_is_refused_by_name():
    with (
        open_engine(random_model(), start=False) as engine,
        pytest.raises(GptserveError, match="input: must"),
    ):
        prepare(engine, np.array([1, 2]))


def test_a_pass_that_fails_ends_only_its_embeddings(monkeypatch):
    def out_of_memory(*_):
        raise GptserveError("too little memory")

    with open_engine(random_model()) as engine:
        with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="too little memory"):
            patch.setattr(engine.runner, "hidden_states", out_of_memory)
            embed(engine, TOKENS[:70])
        np.testing.assert_allclose(
            embed(engine, TOKENS[:70])[0], hidden_states(random_model(), TOKENS[:70])[-1], atol=3e-5
        )


def test_states_that_overflow_are_an_error():
    model = random_model(final_norm=False)
    huge = {
        name: torch.full_like(model.weights[name], 3e38) for name in ("embedding.weight", "positions.weight")
    }
    with (
        open_engine(replace(model, weights=model.weights | huge)) as engine,
        pytest.raises(UnavailableError, match="not finite"),
    ):
        embed(engine, [1, 2])

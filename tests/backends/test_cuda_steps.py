"""How a step reaches the GPU: its launches, copies and waits, and tokens that are fed back on the device."""

import gc
import threading
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gptserve.backends.interface import ADJUSTMENT, Chunk, SampleSpec, fed_back
from gptserve.backends.lowering.lower import lower
from gptserve.backends.noise import COUNTERS
from gptserve.backends.settings import RunnerSettings
from gptserve.engine.engine import Engine
from gptserve.engine.lookahead.kinds import lookaheads_for
from gptserve.engine.options import GenerationOptions
from tests.support.models import LLAMA, random_model
from tests.support.running import GPU, GREEDY, open_runner

pytestmark = pytest.mark.gpu
emitter = pytest.importorskip("gptserve.backends.cuda.emitter", reason="Triton exists only on Linux")
from gptserve.backends.cuda import feedback  # noqa: E402
from gptserve.backends.cuda.runner import CudaRunner  # noqa: E402
from gptserve.backends.cuda.sizing import plan_capacity  # noqa: E402
from gptserve.backends.cuda.stream import CudaStream, Stream  # noqa: E402

MODEL = random_model(**LLAMA, kv_heads=2, layers=1)
GIB = 1 << 30


def draw(counter):
    return SampleSpec(0.2, noise_counter=counter, logprobs=1)


def assert_same(sampled, expected):
    assert [one.token for one in sampled] == [one.token for one in expected]
    assert [one.logprob for one in sampled] == pytest.approx([one.logprob for one in expected], abs=1e-4)


def test_uneven_runs_go_on_in_a_smaller_bucket_and_the_next_step_takes_their_tokens(
    monkeypatch,
):
    monkeypatch.setattr(feedback, "LANES", type(feedback.LANES)(2))  # The tables then take several turns.
    first = [
        Chunk([5], 0, [0], [draw(COUNTERS - 2)], run=3),  # The counter carries, and wraps around.
        Chunk(list(range(7)), 0, [1], []),
        Chunk([1, 2, 3], 0, [2], [draw(1), draw(2)], run=1),
        Chunk([9], 0, [3], [draw(3)]),
        Chunk(list(range(63)), 0, [5, 4], [draw(4)], run=2),  # It crosses into another block.
    ]
    second = [Chunk([fed_back(10)], 65, [5, 4], [draw(5)], run=1), Chunk([fed_back(3)], 4, [0], [draw(6)])]
    with open_runner(MODEL, "cuda") as runner, open_runner(MODEL, "stand-in") as plain:
        waits = [one.launch(chunks) for one in (runner, plain) for chunks in (first, second)]
        ours, ours_next, expected, expected_next = (wait() for wait in waits)
    assert (len(ours), len(ours_next)) == (11, 3)
    assert_same(ours + ours_next, expected + expected_next)


def test_a_token_is_fed_back_across_a_pass_for_embeddings():
    first, second = Chunk([1, 2], 0, [0], [draw(1)]), Chunk([fed_back(0)], 2, [0], [draw(2)])
    with open_runner(MODEL, "cuda") as runner, open_runner(MODEL, "stand-in") as plain:
        wait = runner.launch([first])
        runner.hidden_states([Chunk([7, 8, 9], 0, [1], [])], [2])
        wait_next = runner.launch([second])
        assert_same(wait() + wait_next(), plain.step([first]) + plain.step([second]))


def test_a_run_counts_its_own_tokens_for_the_penalties():
    biases = np.array([(7, 1, 30, 0), (8, 3, 29, 2), (9, 1, 25, 0)], ADJUSTMENT)
    spec = SampleSpec(adjustments=biases, repetition_penalty=3, presence_penalty=8, frequency_penalty=9)
    chunks = [Chunk([1], 0, [0], [spec], run=7), Chunk([1], 0, [1], [SampleSpec(presence_penalty=99)], run=4)]
    with open_runner(MODEL, "cuda") as runner, open_runner(MODEL, "stand-in") as plain:
        tokens = [one.token for one in runner.step(chunks)]
        assert tokens == [one.token for one in plain.step(chunks)]
    assert tokens[:3] == [7, 9, 7] and len(set(tokens[8:])) == 5


def test_runs_move_whole_cropped_windows():
    model = random_model(layers=1, context=9)
    chunks = [Chunk(list(range(at, at + 9)), 0, [at], [draw(at)], run=2) for at in (0, 1)]
    with open_runner(model, "cuda") as runner, open_runner(model, "stand-in") as plain:
        assert_same(runner.step(chunks), plain.step(chunks))


def test_penalties_on_a_whole_vocabulary_need_no_pinned_room():
    model = random_model(layers=1, vocab_size=9000)
    adjustments = np.array([(token, 1, 90 * (token == 8765), 0) for token in range(9000)], ADJUSTMENT)
    stream = Counting()
    CudaRunner(model, RunnerSettings(max_batch=16), "cpu", "float32", stream=stream)
    assert stream.pinned_bytes < 16 * adjustments.nbytes
    with open_runner(model, "cuda", max_batch=16) as runner:
        sampled = runner.step([Chunk([1] * 6, 0, [0], [SampleSpec(adjustments=adjustments)] * 6)])
    assert [one.token for one in sampled] == [8765] * 6


class Counting(Stream):
    """It keeps a log of what a GPU would be asked to do, and computes nothing."""

    def __init__(self):
        self.log, self.copied_bytes, self.pinned_bytes = [], 0, 0

    def host_words(self, count):
        self.pinned_bytes += 4 * count
        return super().host_words(count)

    def copy(self, target, source):
        self.log.append("copy")
        self.copied_bytes += source.nbytes

    def capture(self, launch_all):
        return lambda: self.log.append("graph")

    def mark(self):
        return lambda: self.log.append("wait")


def test_decoding_256_requests_takes_a_graph_for_each_token_and_one_wait_for_a_whole_run():
    model, stream = random_model(layers=1, context=200), Counting()
    runner = CudaRunner(model, RunnerSettings(max_batch=256), "cpu", "float32", stream=stream)
    engine, passes = Engine(model.info, runner, lookaheads_for(runner, True)), 1 + runner.capacity.longest_run
    engine.submit(*(engine.prepare([1], GenerationOptions(max_new_tokens=190)) for _ in range(256)))
    engine.step()
    for _ in range(5):
        stream.log.clear()
        stream.copied_bytes = 0
        engine.step()
        # The wait is for the step before, so the device has these graphs to run while the host commits.
        assert stream.log == ["copy", *["graph"] * passes, "copy", "wait"]
        assert stream.copied_bytes < 300 * 256 * passes


def test_a_layer_takes_five_launches():
    counts = []
    for layers in (1, 3):
        with open_runner(random_model(**LLAMA, qk_norm=True, layers=layers), "cuda") as runner:
            counts.append(Counter(launch.kernel.fn.__name__ for launch in runner.buckets[0].launches))
    assert counts[1] - counts[0] == {"project_qkv": 2, "attend": 2, "linear": 6}
    assert counts[0].total() == 10


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.seen.append((str(operation), *args[2:]))
        return operation(*args, **kwargs or {})


def test_torch_sees_two_copies_in_a_step_with_no_sync_and_no_allocation(monkeypatch):
    """Reading a value, and making a tensor, both go through torch's dispatcher. A driver sees syncs too."""
    with open_runner(MODEL, "cuda") as runner:
        monkeypatch.setattr(emitter.Launch, "enqueue", lambda _: None)  # The interpreter copies tensors.
        with Watcher() as watcher, syncs_forbidden():
            wait = runner.launch([Chunk([1], 0, [0], [draw(0)], run=3), Chunk([1, 2], 0, [1], [GREEDY])])
        assert len(wait()) == 5
    assert watcher.seen == [("aten.copy_.default", True)] * 2


@contextmanager
def syncs_forbidden():
    set_mode = torch.cuda.set_sync_debug_mode if GPU else lambda _: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@pytest.mark.parametrize(
    ("free", "total", "asked", "expected"),
    [(77, 81, None, 27), (24, 81, None, 12), (3, 4, None, 2), (2, 4, None, 1.5), (77, 81, GIB, 1)],
)
def test_the_kv_cache_follows_the_size_of_the_gpu(free, total, asked, expected):
    program = lower(random_model(context=1 << 20, positions="none"), interleaved=True).program
    settings = RunnerSettings(kv_memory=asked)
    capacity = plan_capacity(program, settings, torch.float32, (free * GIB, total * GIB))
    assert capacity.tokens * 1024 == expected * GIB  # Two layers keep 64 keys and 64 values of four bytes.


def test_two_loads_capture_one_at_a_time_each_on_its_own_gpu(monkeypatch):
    inside, seen, other_is_ready = [], [], threading.Barrier(2)

    @contextmanager
    def capture(_, stream, capture_error_mode):
        inside.append(stream)
        threading.Event().wait(0.05)  # The other thread would get in now, if it could.
        seen.append((inside.copy(), gc.isenabled()))
        yield
        inside.pop()

    def load():
        stream = CudaStream()
        other_is_ready.wait()
        stream.capture(lambda: None)

    monkeypatch.setattr(torch.cuda, "current_device", lambda: int(threading.current_thread().name))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=None))
    monkeypatch.setattr(torch.cuda, "Stream", str)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    threads = [threading.Thread(target=load, name=name) for name in "01"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == [(["cuda:0"], False), (["cuda:1"], False)] and gc.isenabled()

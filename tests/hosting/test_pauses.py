"""A process that is paused has not hung, and one that has hung is still found out."""

import os
import signal
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from gptserve.api.intake import body as intake
from gptserve.engine.engine import Engine
from gptserve.engine.errors import UnavailableError
from gptserve.engine.options import GenerationOptions
from gptserve.engine.time_slicer import TimeSlicer
from tests.support.clients import MODEL, connect, post_raw
from tests.support.running import open_runner, server_process, serving, wait_until

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends signals")


@pytest.fixture
def stuck():
    """An engine in the middle of a step, which lasts until `release` is set, and a clock to move."""
    stuck, stepping = SimpleNamespace(now=0.0, release=threading.Event()), threading.Event()
    stuck.time_slicer = TimeSlicer(clock=lambda: stuck.now)
    with (
        open_runner(MODEL) as runner,
        closing(Engine(MODEL.info, runner, time_slicer=stuck.time_slicer).start()) as stuck.engine,
    ):
        runner.step = lambda chunks, step=runner.step: (
            (stepping.set() or stuck.release.wait(30)) and step(chunks)
        )
        stuck.request = stuck.engine.prepare("a", GenerationOptions(max_new_tokens=5))
        stuck.engine.submit(stuck.request)
        assert stepping.wait(30)
        yield stuck
        stuck.release.set()


def check_after(stuck, gaps, engine=None):
    for gap in gaps:
        stuck.now += gap
        (engine or stuck.engine).fail_if_stalled()


@pytest.mark.parametrize("gaps", [[0.1, 65, 0.1], [10, 8 * 3600, 10, 600]], ids=["server", "Ray"])
def test_a_step_that_spans_a_pause_is_finished(stuck, gaps):
    check_after(stuck, gaps)
    stuck.release.set()
    assert len(stuck.engine.wait_for(stuck.request).token_ids) == 5


@pytest.mark.parametrize("period", [0.125, 10], ids=["server", "Ray"])
def test_a_step_that_is_watched_for_a_minute_has_hung(stuck, period):
    check_after(stuck, [0] + [period] * int(60 / period))
    assert stuck.engine.status == "ok"
    check_after(stuck, [period])
    with pytest.raises(UnavailableError, match="failed"):
        stuck.engine.wait_for(stuck.request)


def test_a_hang_in_a_model_that_is_warming_up_shows_in_those_that_it_holds_up(stuck):
    with (
        open_runner(MODEL) as runner,
        closing(Engine(MODEL.info, runner, time_slicer=stuck.time_slicer).start()) as served,
    ):
        check_after(stuck, [10] * 8, served)
        assert served.status == "failed"


def test_an_engine_is_not_made_to_sit_out_a_pause_that_fell_in_its_step():
    clock = SimpleNamespace(now=0.0)
    time_slicer = TimeSlicer(clock=lambda: clock.now)

    def step(engine, seconds):
        with time_slicer.turn(engine):
            clock.now += seconds

    for engine, seconds in [("other", 0.0), ("paused", 3600.0), *[("other", 0.05)] * 20]:
        step(engine, seconds)
    waiter = threading.Thread(target=step, args=["paused", 0.0], daemon=True)
    waiter.start()
    waiter.join(30)
    assert not waiter.is_alive()


def test_a_body_that_comes_during_a_pause_is_not_late(monkeypatch):
    monkeypatch.setattr(intake, "BODY_TIMEOUT_SECONDS", 2.0)
    with serving(MODEL) as client, post_raw(client, {"prompt": "a", "max_tokens": 1}, cut=1) as slow:
        tasks = client.server.server_state.tasks
        wait_until(lambda: tasks)
        (task,) = tasks
        task.get_loop().call_soon_threadsafe(lambda: (slow.sendall(b"}"), time.sleep(2.5)))
        assert b" 200 " in slow.recv(100)


def patched_server(code):
    prelude = "import time, gptserve.cli; from gptserve.engine import engine, time_slicer; "
    prelude += "engine.STALL_SECONDS, time_slicer.MAX_CHECK_GAP_SECONDS = 2, 0.2; "
    return server_process(command=[sys.executable, "-c", f"{prelude}\n{code}\ngptserve.cli.main()"])


STOP_IN_A_STEP = """
import os, signal
from gptserve.api.server import connection, process as server
from gptserve.engine.decoding.sampler import Sampler
connection.IDLE_SECONDS = server.IDLE_SECONDS = 2
server.MAX_TICK_GAP_SECONDS, spec, signals = 0.2, Sampler.spec, [signal.SIGSTOP]

def stop_once(self):
    if self.seed == 13 and signals:
        time.sleep(0.3)  # The watchdog sees this step before the pause,
        os.kill(os.getpid(), signals.pop())
        time.sleep(0.3)  # and again after it.
    return spec(self)

Sampler.spec = stop_once
"""


@posix_only
def test_sigstop_costs_neither_a_stream_nor_a_request_that_comes_meanwhile():
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with patched_server(STOP_IN_A_STEP) as (process, client), connect(client) as kept_alive:
        kept_alive.sendall(health)
        while not kept_alive.recv(1000).endswith(b"}"):
            pass
        with client.stream("GET", "/generate", params={"prompt": "a", "seed": 13}) as stream:
            os.waitpid(process.pid, os.WUNTRACED)
            time.sleep(2.5)
            kept_alive.sendall(health)
            process.send_signal(signal.SIGCONT)
            assert b" 200 " in kept_alive.recv(1000)
            assert "[DONE]" in stream.read().decode()


HANG_IN_A_POOL = """
from concurrent.futures import ThreadPoolExecutor
from gptserve.engine.decoding.sampler import Sampler
spec, pool = Sampler.spec, ThreadPoolExecutor()
Sampler.spec = lambda self: pool.submit(time.sleep, 600).result() if self.seed == 13 else spec(self)
"""


def test_a_hang_on_a_thread_that_python_would_wait_for_still_ends_the_process():
    with patched_server(HANG_IN_A_POOL) as (process, client):
        assert client.post("/generate", json={"prompt": "a", "seed": 13}).status_code == 503
        log = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "one step has taken over" in log

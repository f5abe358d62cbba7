"""Several models in one server, kept current."""

import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx_sse
import pytest

from gptserve.backends.settings import RunnerSettings
from gptserve.engine import watching
from gptserve.engine.startup import open_catalog
from gptserve.engine.turns import Turns
from gptserve_model.checkpoint import save_checkpoint
from gptserve_model.importing.settings import ImportSettings
from tests.models import reciting_model
from tests.running import serving_catalog, wait_until

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def save(folder, name, letter, context=64):
    save_checkpoint(reciting_model(letter * context, context=context), folder / f"{name}.safetensors")


def said(client, **options):
    return client.post("/generate", json={"prompt": "a", "max_tokens": 3} | options).json().get("text")


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.01)
    save(tmp_path, "first", "a")
    save(tmp_path, "second", "b")
    with (
        open_catalog(str(tmp_path), ImportSettings(), RunnerSettings(device="cpu"), 64) as catalog,
        serving_catalog(catalog) as client,
    ):
        yield client


def test_each_is_served_by_name_as_files_come_and_go(client, tmp_path):
    assert (said(client), said(client, model="second")) == ("aaa", "bbb")
    assert client.post("/v1/completions", json={"prompt": "a", "model": "third"}).status_code == 404
    save(tmp_path, "third", "c")
    (tmp_path / "first.safetensors").unlink()
    wait_until(
        lambda: [model["id"] for model in client.get("/v1/models").json()["data"]] == ["second", "third"]
    )
    assert said(client, model="third") == "ccc"


def test_a_broken_file_is_logged_and_the_old_model_stays(client, tmp_path, caplog):
    path = tmp_path / "first.safetensors"
    path.write_bytes(path.read_bytes()[:20_000])
    wait_until(lambda: "first.safetensors is cut short" in caplog.text)
    assert said(client) == "aaa"
    save(tmp_path, "first", "z")
    wait_until(lambda: said(client) == "zzz")


def test_a_running_request_finishes_on_the_old_weights(client, tmp_path):
    body, runner = {"prompt": "a", "max_tokens": 100_000}, client.catalog.current()[0].runner
    runner.step = lambda chunks, step=runner.step: time.sleep(0.005) or step(chunks)  # to outlast the reload
    with httpx_sse.connect_sse(client, "POST", "/generate", json=body) as source:
        events = source.iter_sse()
        text = next(events).json()["text"]
        save(tmp_path, "first", "z")
        wait_until(lambda: said(client) == "zzz")
        old = [engine for engine in client.catalog.running() if engine not in client.catalog.current()]
        assert 'gptserve_requests_running{model="first"} 1.0' in client.get("/metrics").text
        wanted = old[0].scheduler.running[0].generated + 50
        while len(text) < wanted:
            text += next(events).json()["text"]
    assert set(text) == {"a"}
    wait_until(lambda: old[0].status == "stopped")


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_twenty_replacements_under_load_fail_nothing_and_leak_nothing(client, tmp_path):
    done, memory, served = threading.Event(), [], weakref.WeakSet()

    def ask_until_done():
        texts = []
        while not done.is_set() and len(texts) < 20_000:
            texts.append(said(client, max_tokens=20))
        return texts

    with ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(ask_until_done) for _ in range(3)]
        try:
            for letter in LETTERS[1:21]:
                save(tmp_path, "first", letter, context=1500)  # 11 MB, held twice
                wait_until(lambda letter=letter: said(client) == letter * 3)
                served.add(client.catalog.current()[0])
                memory.append(resident_megabytes())
        finally:
            done.set()
    assert all(text and text == text[0] * 20 for asker in askers for text in asker.result())
    wait_until(lambda: len(served) == 1)
    assert min(memory[-5:]) - min(memory[2:7]) < 60


def test_engines_get_equal_time_whatever_their_steps_cost():
    turns, spent, ready = Turns(), {0.001: 0.0, 0.05: 0.0}, threading.Barrier(2)

    def work(cost):
        turns.take(cost)
        turns.give_back(cost, 0.0)
        ready.wait()
        while sum(spent.values()) < 2:
            turns.take(cost)
            time.sleep(0)  # let the other ask
            spent[cost] += cost
            turns.give_back(cost, cost)
        turns.leave(cost)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, spent))
    assert abs(spent[0.001] - spent[0.05]) < 0.15


def test_a_reloaded_model_does_not_use_the_old_ones_prefixes(client, tmp_path):
    def cached():
        answer = client.post("/generate", json={"prompt": "a" * 40, "max_tokens": 1}).json()
        return answer["text"], answer["usage"]["cached_tokens"]

    assert [cached(), cached()] == [("a", 0), ("a", 32)]
    save(tmp_path, "first", "z")
    wait_until(lambda: said(client) == "zzz")
    assert cached() == ("z", 0)

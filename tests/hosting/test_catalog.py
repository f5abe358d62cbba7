"""Several models in one server, kept current."""

import errno
import os
import shutil
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx_sse
import pytest

from gptserve.backends.settings import RunnerSettings
from gptserve.engine.time_slicer import TimeSlicer
from gptserve.hosting import startup
from gptserve.hosting import watcher as watching
from gptserve.hosting.lineup import open_catalog
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import save_checkpoint
from gptserve_model.formats.huggingface.exporting import export_folder
from gptserve_model.importing.settings import ImportSettings
from tests.support.models import LLAMA, random_model, reciting_model
from tests.support.running import serving_catalog, wait_until

LETTERS = "abcdefghijklmnopqrstuvwxyz"


def save(folder, name, letter, context=64):
    save_checkpoint(reciting_model(letter * context, context=context), folder / f"{name}.safetensors")


def said(client, **options):
    return client.post("/generate", json={"prompt": "a", "max_tokens": 3} | options).json().get("text")


def served(client):
    return [model["id"] for model in client.get("/v1/models").json()["data"]]


def completion(client, model):
    return client.post("/v1/completions", json={"prompt": "a", "max_tokens": 3, "model": model})


@contextmanager
def serving_folder(folder):
    with (
        open_catalog(str(folder), ImportSettings(), RunnerSettings(device="cpu"), 64) as catalog,
        serving_catalog(catalog) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(watching, "FIRST_RETRY_SECONDS", 0.01)


@pytest.fixture
def client(tmp_path):
    save(tmp_path, "first", "a")
    save(tmp_path, "second", "b")
    with serving_folder(tmp_path) as client:
        yield client


def test_each_is_served_by_name_as_files_come_and_go(client, tmp_path):
    assert (said(client), said(client, model="second")) == ("aaa", "bbb")
    assert client.post("/v1/completions", json={"prompt": "a", "model": "third"}).status_code == 404
    save(tmp_path, "third", "c")
    (tmp_path / "first.safetensors").unlink()
    wait_until(lambda: served(client) == ["second", "third"])
    assert said(client, model="third") == "ccc"


def test_the_last_model_does_not_answer_for_one_that_is_deleted_or_broken(client, tmp_path):
    (tmp_path / "second.safetensors").unlink()
    (tmp_path / "third.safetensors").write_bytes(b"not a model")
    wait_until(lambda: served(client) == ["first"] and "could not be" in completion(client, "third").text)
    for name in ("second", "third"):
        responses = [
            completion(client, name),
            client.post("/tokenize", json={"prompt": "a", "model": name}),
            client.get(f"/v1/models/{name}"),
        ]
        assert [response.status_code for response in responses] == [404] * 3
        assert str(tmp_path) not in responses[0].text
    assert completion(client, "gpt-4o").json()["choices"][0]["text"] == "aaa"
    save(tmp_path, "second", "z")
    wait_until(lambda: said(client, model="second") == "zzz")


def test_no_model_answers_for_one_that_is_still_loading(tmp_path, monkeypatch):
    save(tmp_path, "first", "a")
    loading, release, load = threading.Event(), threading.Event(), startup.open_runner
    with serving_folder(tmp_path) as client:
        monkeypatch.setattr(
            startup, "open_runner", lambda *a, **k: loading.set() or (release.wait(30) and load(*a, **k))
        )
        save(tmp_path, "second", "b")
        assert loading.wait(30)
        response = completion(client, "second")
        release.set()
    assert response.status_code == 404
    assert "not loaded yet" in response.text


@pytest.mark.parametrize(
    ("file", "reason"), [("notes.txt", "has no .safetensors"), ("mine.safetensors", "could not be loaded")]
)
def test_a_folder_is_healthy_only_while_it_has_a_usable_model(tmp_path, caplog, file, reason):
    caplog.set_level("INFO", "gptserve")
    (tmp_path / file).write_text("not a model")
    with serving_folder(tmp_path) as client:
        health = client.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "no_model")
        assert reason in health.json()["reason"]
        assert reason in caplog.text and "Ready" not in caplog.text
        save(tmp_path, "mine", "a")
        wait_until(lambda: client.get("/health").status_code == 200 and "Ready at" in caplog.text)
        assert said(client) == "aaa"
        (tmp_path / "mine.safetensors").unlink()
        wait_until(lambda: client.get("/health").status_code == 503)


def test_hugging_face_folders_are_served_under_their_own_names_and_kept_current(tmp_path):
    folder = tmp_path / "models"
    (folder / "logs").mkdir(parents=True)
    for path, layers in ((folder / "tiny-0.5B", 1), (tmp_path / "run-1", 2), (tmp_path / "run-2", 3)):
        export_folder(random_model(**LLAMA, layers=layers), path)
    (folder / "latest").symlink_to(tmp_path / "run-1")

    def layers():
        return {model["id"]: model["layers"] for model in client.get("/v1/models").json()["data"]}

    with serving_folder(folder) as client:
        assert layers() == {"latest": 2, "tiny-0.5B": 1}
        untouched = client.catalog.current()[1]
        (folder / "tiny-0.5B" / "train.log").write_text("step 1")
        (folder / "latest").unlink()
        (folder / "latest").symlink_to(tmp_path / "run-2")
        wait_until(lambda: layers().get("latest") == 3)
        assert client.catalog.current()[1] is untouched
        shutil.rmtree(folder / "tiny-0.5B")
        wait_until(lambda: layers() == {"latest": 3})
        assert completion(client, "tiny-0.5B").status_code == 404


@pytest.mark.parametrize(
    ("call", "name", "code"),
    [("iterdir", "", errno.EMFILE), ("iterdir", "", errno.EACCES), ("stat", "first.safetensors", errno.EIO)],
)
def test_models_stay_while_their_folder_cannot_be_read(client, tmp_path, monkeypatch, call, name, code):
    real, failures, engines = getattr(Path, call), [], client.catalog.current()

    def failing(path, **options):
        if path == tmp_path / name:
            failures.append(path)
            raise OSError(code, os.strerror(code))
        return real(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, call, failing)
        wait_until(lambda: len(failures) > 5)
        assert client.catalog.current() == engines
    save(tmp_path, "first", "z")
    wait_until(lambda: said(client) == "zzz")


class Panic(BaseException):
    """As libraries that are written in Rust raise."""


@pytest.mark.parametrize("error", [ModelError("too many open files"), MemoryError(), Panic()])
def test_a_load_that_fails_for_a_while_is_tried_again_and_logged_once(
    client, tmp_path, monkeypatch, caplog, error
):
    errors, load = [error] * 3, startup.open_runner

    def flaky(*arguments, **options):
        if errors:
            raise errors.pop()
        return load(*arguments, **options)

    monkeypatch.setattr(startup, "open_runner", flaky)
    save(tmp_path, "first", "z")
    wait_until(lambda: said(client) == "zzz")
    assert caplog.text.count("it still is") == 1


def test_a_watcher_that_dies_takes_the_server_with_it(client, monkeypatch, caplog):
    monkeypatch.setattr(watching.Watcher, "poll", lambda _: 1 / 0)
    wait_until(lambda: client.server.should_exit)
    assert client.catalog.failed
    assert "ZeroDivisionError" in caplog.text


def test_a_broken_file_is_logged_and_the_old_model_stays(client, tmp_path, caplog):
    path = tmp_path / "first.safetensors"
    path.write_bytes(path.read_bytes()[:20_000])
    wait_until(lambda: "first.safetensors is cut short" in caplog.text)
    assert said(client) == "aaa"
    save(tmp_path, "first", "z")
    wait_until(lambda: said(client) == "zzz")


def test_a_running_request_finishes_on_the_old_weights(client, tmp_path):
    body, runner = {"prompt": "a", "max_tokens": 100_000}, client.catalog.current()[0].runner
    # Slow steps make the request outlast the reload.
    runner.step = lambda chunks, step=runner.step: time.sleep(0.005) or step(chunks)
    with httpx_sse.connect_sse(client, "POST", "/generate", json=body) as source:
        events = source.iter_sse()
        text = next(events).json()["text"]
        save(tmp_path, "first", "z")
        wait_until(lambda: said(client) == "zzz")
        old = [engine for engine in client.catalog.running() if engine not in client.catalog.current()]
        assert 'gptserve_requests_running{model="first"} 1.0' in client.get("/metrics").text
        wanted = old[0].snapshot().statistics.generated_tokens + 50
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
                save(tmp_path, "first", letter, context=1500)  # This is 11 MB, which is held twice.
                wait_until(lambda letter=letter: said(client) == letter * 3)
                served.add(client.catalog.current()[0])
                memory.append(resident_megabytes())
        finally:
            done.set()
    assert all(text and text == text[0] * 20 for asker in askers for text in asker.result())
    wait_until(lambda: len(served) == 1)
    assert min(memory[-5:]) - min(memory[2:7]) < 60


def test_engines_get_equal_time_whatever_their_steps_cost():
    spent, ready = {0.001: 0.0, 0.05: 0.0}, threading.Barrier(2)
    time_slicer = TimeSlicer(clock=lambda: sum(spent.values()))

    def work(cost):
        with time_slicer.turn(cost):
            pass
        ready.wait()
        while sum(spent.values()) < 2:
            with time_slicer.turn(cost):
                time.sleep(0)  # This lets the other ask.
                spent[cost] += cost
        time_slicer.leave(cost)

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

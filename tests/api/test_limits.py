"""Each limit lets its last value through and names itself at the next. No client crowds out the rest."""

import json
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from gptserve.api.backoff import Backoff
from gptserve.api.intake import executors
from gptserve.engine import admission
from tests.support.clients import ENDLESS, MODEL, SEEDED, Clock, connect, is_idle, post_raw, undisturbed
from tests.support.running import serving, wait_until

ONE = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def client():
    with serving(MODEL, max_queue=256) as client:
        yield client


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def schema_of(characters):
    return {"type": "null", "title": "x" * (characters - len('{"type": "null", "title": ""}'))}


LIMITS = {  # Each has a route, a limit, and a function that makes a body of a given size.
    "depth": ("/v1/completions", 100, lambda n: {"metadata": nested(n - 1)}),
    "fields": ("/v1/completions", 200, lambda n: dict.fromkeys(map(str, range(n - 2)))),
    "n": ("/v1/completions", 128, lambda n: {"n": n}),
    "prompts": ("/v1/completions", 128, lambda n: {"prompt": ["a"] * n}),
    "new tokens": ("/generate", 131_072, lambda n: {"max_tokens": n, "on_context_full": "stop"}),
    "stop strings": ("/generate", 256, lambda n: {"stop": ["x"] * n}),
    "stop length": ("/generate", 1024, lambda n: {"stop": "x" * n}),
    "schema": ("/generate", 100_000, lambda n: {"json_schema": schema_of(n)}),
    "logprobs": ("/generate", 20, lambda n: {"logprobs": n}),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_at_its_edge(client, name):
    path, limit, make = LIMITS[name]
    with undisturbed(client):
        last, over = (client.post(path, json=ONE | make(size)) for size in (limit, limit + 1))
    assert (last.status_code, over.status_code) == (200, 400)
    assert str(limit) in over.json()["error"]["message"]


def test_a_schema_in_a_query_has_the_same_depth_limit(client):
    response = client.get("/generate", params=ONE | {"json_schema": json.dumps({"const": nested(100)})})
    assert "100 levels" in response.json()["error"]["message"]


def test_the_body_limit_holds_with_or_without_a_length_and_before_it_is_sent(client):
    body = json.dumps(ONE).encode().ljust(4 << 20)
    contents = (body, body + b" ", iter([body, b" "]))
    assert [client.post("/generate", content=content).status_code for content in contents] == [200, 413, 413]
    with connect(client) as raw:
        raw.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n")
        assert b" 413 " in raw.recv(100)


@pytest.mark.parametrize("before", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"])
def test_headers_that_never_end_are_cut_off(client, before):
    with connect(client) as raw, pytest.raises(ConnectionError):
        raw.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\n" + before + b"Cookie: ")
        for _ in range(1000):
            raw.sendall(b"x" * 65_536)
    assert client.get("/health", headers={"Cookie": "x" * 100_000}).status_code == 200


def test_a_connection_that_does_nothing_is_closed_and_a_slow_answer_is_not():
    clock = Clock()
    with (
        serving(MODEL, server={"clock": clock}, start=False) as client,
        post_raw(client, ENDLESS | {"n": 8}, path=b"/v1/completions"),
        connect(client) as silent,
        connect(client) as half,
    ):
        half.sendall(b"GET /health HT")
        wait_until(lambda: client.engine.snapshot().waiting == 8)
        clock.advance(75)
        assert select.select([silent, half], [], [], 0.05)[0] == []
        clock.now += 1
        for raw in (silent, half):
            with suppress(ConnectionResetError):
                assert raw.recv(100) == b""
        client.engine.step()
        assert client.engine.snapshot().running == 8


def test_attention_maps_are_bounded_in_tokens_and_values(client, monkeypatch):
    assert "at most 100" in client.post("/attention", json={"prompt": "a" * 101}).text
    monkeypatch.setattr("gptserve.api.routes.attention.MAX_VALUES", 8 * 30 * 30)
    assert [client.post("/attention", json={"prompt": "a" * n}).status_code for n in (30, 31)] == [200, 400]


def test_ten_times_too_many_are_refused_before_any_work_and_the_admitted_are_untouched(monkeypatch):
    with serving(MODEL, max_batch=2, max_queue=2) as client, ThreadPoolExecutor(4) as pool:
        alone, release, step = (
            client.post("/generate", json=SEEDED).json(),
            threading.Event(),
            client.engine.runner.step,
        )
        client.engine.runner.step = lambda chunks: release.wait(30) and step(chunks)
        admitted = [pool.submit(client.post, "/generate", json=SEEDED) for _ in range(4)]
        wait_until(lambda: client.engine.snapshot().waiting + client.engine.snapshot().running == 4)
        monkeypatch.setattr(admission, "prompt_ids", None)
        refused = [client.post("/generate", json=SEEDED) for _ in range(40)]
        release.set()
        assert {(one.status_code, "retry-after" in one.headers) for one in refused} == {(429, True)}
        assert [one.result().json() for one in admitted] == [alone] * 4


def test_the_more_are_refused_the_later_they_are_told_to_return():
    clock = Clock()
    backoff = Backoff(clock)
    waits = [backoff.seconds() for _ in range(1000)]
    assert [waits[n] for n in (0, 10, 30, 110, 999)] == [1, 1, 2, 6, 10]
    clock.now += 10
    assert backoff.seconds() == 1


def test_more_answers_than_could_ever_fit_is_no_429():
    with serving(MODEL, max_batch=2, max_queue=2) as client:
        assert [client.post("/v1/completions", json=ONE | {"n": n}).status_code for n in (4, 5)] == [200, 400]


def test_a_request_for_many_endless_answers_does_not_starve_another(client):
    alone = client.post("/generate", json=SEEDED | {"max_new_tokens": 20}).json()
    with post_raw(client, ENDLESS | {"n": 128}, path=b"/v1/completions"):
        wait_until(lambda: client.engine.snapshot().running == 64)
        assert client.post("/generate", json=SEEDED | {"max_new_tokens": 20}).json() == alone
        assert client.engine.snapshot().waiting >= 64
    wait_until(lambda: is_idle(client))


@pytest.mark.parametrize(("method", "place"), [("POST", "json"), ("GET", "params")])
def test_a_long_prompt_is_tokenized_off_the_event_loop(client, monkeypatch, method, place):
    threads, prompt_ids = [], admission.prompt_ids

    def noting_the_thread(*arguments):
        threads.append(threading.current_thread().name)
        return prompt_ids(*arguments)

    monkeypatch.setattr(admission, "prompt_ids", noting_the_thread)
    for length in (5, 5000):
        client.request(method, "/generate", **{place: ONE | {"prompt": "a" * length}}).raise_for_status()
    assert [name.startswith("gptserve-work") for name in threads] == [False, True]


def test_huge_prompts_wait_their_turn_off_the_event_loop(monkeypatch):
    busy, release, prompt_ids = [], threading.Event(), admission.prompt_ids

    def slowly(model, prompt):
        if len(prompt) > 100_000:
            busy.append(True)
            release.wait(30)
        return prompt_ids(model, prompt[:9])

    monkeypatch.setattr(admission, "prompt_ids", slowly)
    monkeypatch.setattr(executors, "MAX_PENDING_BYTES", 1 << 20)
    huge = ONE | {"prompt": "a" * ((4 << 20) - 100)}
    with serving(MODEL) as client, ExitStack() as stack:
        stack.callback(release.set)
        first = stack.enter_context(post_raw(client, huge))
        wait_until(lambda: busy)
        assert client.get("/health").status_code == 200
        assert client.post("/generate", json=ONE | {"prompt": "a" * 5000, "regex": "ab"}).status_code == 200
        others = [stack.enter_context(post_raw(client, ONE | {"prompt": "a" * 100_001})) for _ in range(15)]
        bulk = client.server.config.app.shared.executors.bulk
        wait_until(lambda: bulk.load == 1 << 20)
        assert client.post("/generate", json=huge).status_code == 429
        assert len(busy) == 1
        for other in others:
            other.close()
        client.get("/health")  # By this time the hang-ups have been seen.
        release.set()
        assert b" 200 " in first.recv(100)
        wait_until(lambda: bulk.load == 0)
        assert len(busy) == 1

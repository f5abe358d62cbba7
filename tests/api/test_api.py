"""The HTTP routes, over real sockets."""

import itertools
import json
import socket
import threading

import httpx_sse
import pytest
from pydantic import ValidationError

from gptserve.api.intake import body as intake
from gptserve.api.routes import generate
from gptserve.api.streaming import event_stream
from gptserve.engine import engine as engine_module
from tests.support.clients import ENDLESS, MODEL, SEEDED, is_idle, post_raw, read_events, undisturbed
from tests.support.models import reciting_model
from tests.support.running import serving, wait_until


@pytest.fixture(scope="module")
def client():
    with serving(MODEL) as client:
        yield client


def test_a_plain_answer(client):
    form = {"content-type": "application/x-www-form-urlencoded"}  # This is what `curl -d` sends.
    answer = client.post(
        "/generate", content='{"prompt": "hi", "max_tokens": 5, "top_k": null}', headers=form
    ).json()
    assert answer.keys() == {"model", "text", "token_ids", "finish_reason", "seed", "logprobs", "usage"}
    assert (answer["model"], answer["finish_reason"], len(answer["token_ids"])) == ("random", "length", 5)
    assert answer["usage"] == {
        "prompt_tokens": 2,
        "completion_tokens": 5,
        "cached_tokens": 0,
        "cropped_tokens": 0,
    }


@pytest.mark.parametrize("method", ["POST", "GET"])
def test_a_stream_joins_to_the_plain_answer(client, method):
    whole = client.post("/generate", json=SEEDED).json()
    *events, done = read_events(
        client, method, "/generate", **{"json" if method == "POST" else "params": SEEDED}
    )
    parts = [event.json() for event in events]
    assert done.data == "[DONE]"
    assert "".join(part["text"] for part in parts) == whole["text"]
    for field in ("token_ids", "logprobs"):
        assert [item for part in parts for item in part[field]] == whole[field]
    for field in ("finish_reason", "seed", "usage"):
        assert [part[field] for part in parts if field in part] == [whole[field]] == [parts[-1][field]]
    assert [bool(event.id) for event in events] == [False] * (len(events) - 1) + [method == "GET"]


def test_a_token_is_sent_before_the_next_exists():
    with serving(MODEL, speculation=False, limits={"run_rows": 0}) as client:
        seen, step = [], client.engine.runner.step
        steps = iter(range(3))

        def step_once_the_last_token_was_seen(chunks):
            number = next(steps)
            wait_until(lambda: len(seen) == number)
            return step(chunks)

        client.engine.runner.step = step_once_the_last_token_was_seen
        with httpx_sse.connect_sse(
            client, "POST", "/generate", json={"prompt": "a", "max_tokens": 3}
        ) as source:
            for event in source.iter_sse():
                seen.append(event.data)
    assert [len(json.loads(data)["token_ids"]) for data in seen[:-1]] == [1, 1, 1]


def test_an_event_source_is_told_not_to_reconnect(client):
    assert client.get("/generate?prompt=a", headers={"Last-Event-ID": "end"}).status_code == 204


def test_unusual_line_breaks_stay_inside_one_event():
    script = "a\u2028b\x85c\rd雪🦊"
    with serving(reciting_model(script)) as client:
        body = {"prompt": "a", "stream": True, "max_tokens": len(script.encode())}
        with client.stream("POST", "/generate", json=body) as response:
            lines = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    assert all(line.isascii() for line in lines)
    assert "".join(json.loads(line)["text"] for line in lines[:-1]) == script


def test_stop_strings_by_body_and_by_query():
    with serving(reciting_model("one two three")) as client:
        answer = client.post("/generate", json={"prompt": "a", "stop": "o th"}).json()
        assert (answer["text"], answer["finish_reason"]) == ("one tw", "stop")
        events = read_events(client, "GET", "/generate?prompt=a&stop=two&stop=zzz")
        assert "".join(event.json()["text"] for event in events[:-1]) == "one "


def test_an_empty_prompt_starts_from_a_newline(client):
    empty, newline = (client.post("/generate", json=SEEDED | {"prompt": text}).json() for text in ("", "\n"))
    assert empty == newline


BAD_FIELDS = [
    ("prompt", "5"),
    ("prompt", "[]"),
    ("prompt", "[[]]"),
    ("prompt", "[-1]"),
    ("prompt", f"[{MODEL.info.vocab_size}]"),
    ("prompt", "[true]"),
    ("prompt", "[1.5]"),
    ("prompt", '"\\ud800"'),
    ("temperature", "NaN"),
    ("temperature", "1e999"),
    ("temperature", "-1"),
    ("top_k", "0.5"),
    ("top_p", "-0.1"),
    ("min_p", "2"),
    ("seed", str(10**30)),
    ("max_tokens", "-2"),
    ("max_new_tokens", str(10**9)),
    ("logprobs", "21"),
    ("repetition_penalty", "0"),
    ("logit_bias", '{"-1": 1}'),
    ("logit_bias", f'{{"{MODEL.info.vocab_size}": 1}}'),
    ("logit_bias", '{"x": 1}'),
    ("logit_bias", '{"1": NaN}'),
    ("stop", "5"),
    ("stop", '["\\udc00"]'),
    ("on_context_full", '"wrap"'),
]


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_bad_requests_name_their_field_and_disturb_no_other(client, path):
    with undisturbed(client):
        for field, value in BAD_FIELDS:
            response = client.post(path, content=f'{{"prompt": "a", "stream": true, "{field}": {value}}}')
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (400, field), value
            assert field in error["message"]


@pytest.mark.parametrize(
    ("request_line", "body", "status", "words"),
    [
        ("POST /generate", '{"prompt": "a", "temprature": 1}', 400, "temprature: unknown field"),
        ("POST /generate", '{"prompt": "a", "\\ud800": 1}', 400, ""),
        ("POST /generate", '{"prompt": "a", "model": "other"}', 404, "only 'random'"),
        ("POST /generate", "", 400, "not valid JSON"),
        ("POST /generate", b"\xff\xfe\xfd", 400, "not valid JSON"),
        ("POST /generate", '{"prompt": null}', 400, "prompt: "),
        ("POST /generate", "[1]", 400, "JSON object"),
        pytest.param("POST /generate", "[" * 100_000, 400, "100 levels", id="deep"),
        pytest.param("POST /generate", " " * 5_000_000, 413, "limit", id="large"),
        ("POST /v1/completions", '{"prompt": "a", "n": 0}', 400, "n: "),
        ("POST /v1/completions", '{"prompt": "a", "suffix": "b"}', 400, "suffix: "),
        ("POST /v1/chat/completions", '{"messages": []}', 400, "messages: "),
        ("GET /generate?prompt=a&top_k=x", "", 400, "top_k"),
        ("GET /nowhere", "", 404, "no route GET '/nowhere'"),
        ("PUT /generate", "", 405, "Not Allowed"),
    ],
)
def test_every_error_has_the_same_shape(client, request_line, body, status, words):
    with undisturbed(client):
        response = client.request(*request_line.split(), content=body)
    error = response.json()["error"]
    assert (response.status_code, error.keys()) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


def test_a_long_prompt_is_cropped_and_counted(client):
    answer = client.post("/generate", json={"prompt": "ab" * 50_000, "max_tokens": 1}).json()
    assert answer["usage"]["cropped_tokens"] == 100_000 - MODEL.info.context


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_running_and_queued_work(stream):
    with serving(MODEL, max_batch=1, max_queue=1) as client:
        connections = [post_raw(client, ENDLESS | {"stream": stream}) for _ in range(2)]
        wait_until(lambda: client.get("/health").json()["waiting"] == 1 and client.engine.snapshot().running)
        refused = client.post("/generate", json=ENDLESS | {"stream": stream})
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        for connection in connections:
            connection.close()
        wait_until(lambda: is_idle(client))
        assert client.engine.snapshot().statistics.generated_tokens < ENDLESS["max_new_tokens"]


def test_a_client_that_stops_reading_holds_no_one_up(client):
    with post_raw(client, {"prompt": "a", "stream": True, "logprobs": 20, "max_tokens": 9000}):
        assert len(client.post("/generate", json=SEEDED).json()["token_ids"]) == 150
    wait_until(lambda: is_idle(client))


def test_slow_clients_time_out(monkeypatch):
    monkeypatch.setattr(intake, "BODY_TIMEOUT_SECONDS", 0.2)
    minutes = itertools.count(step=61)
    with serving(MODEL, server={"clock": lambda: next(minutes)}, start=False) as client:
        engine = client.engine
        # Otherwise the system's buffers might take the whole answer.
        client.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
        with post_raw(client, ENDLESS, cut=5) as half_a_body:
            assert b" 400 " in half_a_body.recv(100)
        with post_raw(client, {"prompt": "a", "stream": True, "logprobs": 20, "max_tokens": 9000}):
            wait_until(lambda: engine.snapshot().waiting)
            while engine.snapshot().statistics.generated_tokens < 1000 and engine.step():  # It is a megabyte.
                pass
            wait_until(lambda: not client.server.server_state.tasks)
            engine.step()
            assert is_idle(client)
    assert engine.snapshot().statistics.generated_tokens < 9000


def test_a_hung_engine_fails_its_requests_and_ends_the_server(monkeypatch):
    monkeypatch.setattr(engine_module, "STALL_SECONDS", 0.05)
    with serving(MODEL) as client:
        release = threading.Event()
        client.engine.runner.step = lambda _: release.wait(30) and []
        response = client.post("/generate", json=ENDLESS)
        release.set()
        assert (response.status_code, client.engine.status) == (503, "failed")


def test_logprobs_may_be_a_switch_and_are_bounded(client):
    off, on = (client.post("/generate", json=SEEDED | {"logprobs": value}).json() for value in (False, True))
    assert (off["logprobs"], on["logprobs"][0]["top"]) == (None, [])
    assert client.post("/generate", json=ENDLESS | {"logprobs": 20}).json()["error"]["param"] == "logprobs"


def test_only_the_first_of_many_bad_entries_is_examined():
    with pytest.raises(ValidationError) as refusal:
        generate.PromptBody(prompt="a", logit_bias=dict.fromkeys(range(99), "x"), stop=[1] * 99)
    assert refusal.value.error_count() == 2


def test_a_queued_stream_is_kept_alive_by_comments(monkeypatch):
    monkeypatch.setattr(event_stream, "BRIEF_SECONDS", 0.01)
    monkeypatch.setattr(event_stream, "PING_SECONDS", 0.01)
    with serving(MODEL, max_batch=1) as client, post_raw(client, ENDLESS):
        wait_until(lambda: client.engine.snapshot().running)
        with client.stream("POST", "/generate", json={"prompt": "a", "stream": True}) as response:
            assert next(response.iter_lines()) == ": ping"


def test_a_failure_after_the_headers_is_an_error_event():
    with serving(MODEL) as client:
        client.engine.on_failure = lambda: None  # This keeps the server up, to show its health.
        client.engine.runner.step = lambda _: 1 / 0
        (event,) = read_events(client, "POST", "/generate", json=ENDLESS)
        assert event.json()["error"]["type"] == "server_error"
        assert client.get("/health").status_code == client.post("/generate", json=ENDLESS).status_code == 503


def test_health_and_docs(client):
    health = client.get("/health").json()
    assert (health["status"], health["device"], health["backend"]) == ("ok", "cpu", "cpu")
    assert "swagger" in client.get("/docs").text
    body = client.get("/openapi.json").json()["paths"]["/generate"]["post"]["requestBody"]
    assert {"prompt", "top_p", "stop"} <= body["content"]["application/json"]["schema"]["properties"].keys()

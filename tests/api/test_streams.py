"""A stream's bytes and headers, and the defaults of sse-starlette that would harm it."""

import asyncio
import json
import logging
import re
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from sse_starlette.sse import AppStatus

from gptserve.api.app import create_app
from gptserve.api.server.process import Server
from gptserve.api.settings import ServerSettings
from gptserve.api.streaming import event_stream
from gptserve.hosting.catalog import Catalog
from tests.support.clients import ENDLESS, MODEL, connect, is_idle, read_events
from tests.support.models import reciting_model
from tests.support.running import open_engine, serving, wait_until

ROOT = Path(__file__).parents[2]
STREAM = {"prompt": "a", "stream": True, "max_tokens": 6}


@pytest.fixture(scope="module")
def client():
    with serving(reciting_model("secret")) as client:
        yield client


@pytest.fixture(params=["brief", "lasting"])
def any_length(request, monkeypatch):
    """A stream that lasts is handed to the library."""
    monkeypatch.setattr(event_stream, "BRIEF_SECONDS", 60 if request.param == "brief" else 0)


def test_the_headers_and_line_ends_of_a_stream(client, any_length):
    response = client.post("/generate", json=STREAM)
    assert {name: value for name, value in response.headers.items() if name != "x-request-id"} == {
        "date": response.headers["date"],
        "server": "uvicorn",
        "content-type": "text/event-stream; charset=utf-8",
        "cache-control": "no-store",
        "x-accel-buffering": "no",
        "transfer-encoding": "chunked",
    }
    assert re.fullmatch(rb"(data: \{[ -~]+\}\n\n)+data: \[DONE\]\n\n", response.content)


def test_a_ping_has_the_same_line_ends(monkeypatch):
    monkeypatch.setattr(event_stream, "BRIEF_SECONDS", 0.01)
    monkeypatch.setattr(event_stream, "PING_SECONDS", 0.01)
    with serving(MODEL, start=False) as client, client.stream("POST", "/generate", json=STREAM) as response:
        assert re.fullmatch(rb"(: ping\n\n)+", next(response.iter_bytes()))


def test_a_stream_does_not_promise_to_keep_a_connection_that_will_close(client):
    with connect(client) as raw:
        raw.sendall(b"GET /generate?prompt=a HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        whole = b"".join(iter(lambda: raw.recv(1 << 16), b""))
    assert re.findall(rb"connection: (.*)\r", whole.lower()) == [b"close"]


def test_nothing_is_lost_or_repeated_when_a_stream_is_handed_over(client, monkeypatch):
    body = STREAM | {"max_tokens": 300, "seed": 1}
    whole = client.post("/generate", json=body | {"stream": False}).json()["token_ids"]
    for seconds in (0, 0.002, 0.01):
        monkeypatch.setattr(event_stream, "BRIEF_SECONDS", seconds)
        *events, done = read_events(client, "POST", "/generate", json=body)
        assert [token for event in events for token in event.json()["token_ids"]] == whole
        assert done.data == "[DONE]"


def test_a_signal_does_not_end_a_stream_cleanly(client, monkeypatch):
    monkeypatch.setattr(event_stream, "BRIEF_SECONDS", 0)
    monkeypatch.setattr(AppStatus, "should_exit", True)  # The library sets this on SIGTERM.
    assert client.post("/generate", json=STREAM | {"max_tokens": 2000}).text.endswith("data: [DONE]\n\n")


def test_the_drain_ends_before_uvicorn_gives_up_and_that_before_compose_does():
    settings = ServerSettings()
    uvicorn_seconds = Server(Catalog(), settings).config.timeout_graceful_shutdown
    (compose_seconds,) = re.findall(r"stop_grace_period: (\d+)s", (ROOT / "docker-compose.yml").read_text())
    assert settings.drain_seconds < uvicorn_seconds < int(compose_seconds)


def test_answers_stay_out_of_a_debug_log(client, caplog, monkeypatch):
    monkeypatch.setattr(event_stream, "BRIEF_SECONDS", 0)
    caplog.set_level(logging.DEBUG)
    assert "token_ids" in client.post("/generate", json=STREAM | {"max_tokens": 500}).text
    assert "token_ids" not in caplog.text


def test_a_hang_up_before_the_first_event_is_logged_as_cancelled(caplog, any_length):
    caplog.set_level(logging.INFO, "gptserve")

    def logged():  # The line of an earlier test's request may come late.
        lines = [record.fields for record in caplog.records if hasattr(record, "fields")]
        return [fields for fields in lines if fields["id"] == request_id]

    with serving(MODEL, start=False) as client:
        with client.stream("POST", "/generate", json=STREAM) as response:
            request_id = response.headers["x-request-id"]
        wait_until(logged)
        client.engine.step()
        assert is_idle(client)
    (fields,) = logged()
    assert (fields["status"], fields["outcome"]) == (200, "cancelled")


@asynccontextmanager
async def started_app(engine):
    catalog = Catalog()
    catalog.put(MODEL.name, engine)
    app = create_app(catalog, ServerSettings())
    async with app.router.lifespan_context(app):
        yield app


def test_a_client_that_leaves_while_the_headers_go_out_leaves_no_request_behind():
    async def leave_early(engine):
        messages, sending = asyncio.Queue(), []
        messages.put_nowait({"type": "http.request", "body": json.dumps(ENDLESS | {"stream": True}).encode()})

        async def send(message):
            sending.append((message["type"], engine.snapshot().waiting))
            messages.put_nowait({"type": "http.disconnect"})
            await asyncio.Event().wait()

        scope = {"type": "http", "method": "POST", "path": "/generate", "query_string": b"", "headers": []}
        async with started_app(engine) as app, asyncio.timeout(30):
            await app(scope, messages.get, send)
        return sending

    with open_engine(MODEL, start=False) as engine:
        assert asyncio.run(leave_early(engine)) == [("http.response.start", 1)]
        engine.step()
        snapshot = engine.snapshot()
    assert (snapshot.running, snapshot.waiting, snapshot.kv_blocks_used) == (0, 0, 0)

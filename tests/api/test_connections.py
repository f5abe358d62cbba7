"""The port, and the number of connections."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from gptserve.api.server import process as server
from gptserve.api.server.listener import bind, listen
from gptserve_model.errors import GptserveError
from tests.hosting.test_catalog import said, save
from tests.support.clients import ENDLESS, MODEL, connect, post_raw
from tests.support.running import GPTSERVE, server_process, serving, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's limits and sockets")
DOING_NOTHING = [
    b"",
    b"GET /hea",
    b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
    b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n",
]


def with_descriptors(soft, hard, command):
    return ["sh", "-c", f'ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$@"', "sh", *command]


def on_a_new_connection(client, path, **query):
    return httpx.get(f"{client.base_url}{path}", params=query, trust_env=False, timeout=30)


@linux_only
def test_more_idle_connections_than_descriptors_stop_no_stream_probe_or_reload(tmp_path):
    save(tmp_path, "mine", "a")
    with (
        server_process(tmp_path, command=with_descriptors(200, 200, GPTSERVE)) as (_, client),
        client.stream(
            "POST", "/generate", json={"prompt": "a", "max_tokens": 30_000, "stream": True}
        ) as stream,
        ExitStack() as idle,
    ):
        lines = stream.iter_lines()
        next(lines)
        for count in range(400):
            idle.enter_context(connect(client)).sendall(DOING_NOTHING[count % len(DOING_NOTHING)])
        assert on_a_new_connection(client, "/health").status_code == 200
        save(tmp_path, "mine", "z")
        wait_until(lambda: said(client) == "zzz")
        assert [line for line in lines if line][-1] == "data: [DONE]"


def test_when_connections_are_all_busy_requests_get_a_429_and_health_its_answer(monkeypatch):
    monkeypatch.setattr(server, "allowed_connections", lambda: 20)
    with serving(MODEL, max_batch=1) as client:
        with ExitStack() as busy:
            for _ in range(18):
                busy.enter_context(post_raw(client, ENDLESS))
            wait_until(lambda: client.engine.snapshot().waiting == 17)
            for _ in range(5):
                refused = on_a_new_connection(client, "/v1/models")
                assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
            assert on_a_new_connection(client, "/health").json()["waiting"] == 17
        wait_until(lambda: on_a_new_connection(client, "/v1/models").status_code == 200)


@linux_only
def test_a_low_soft_limit_is_raised_to_the_hard_one():
    code = "from gptserve.api.server.connection import allowed_connections as allowed; import os; "
    code += "print(len([os.dup(0) for _ in range(allowed())]))"
    command = with_descriptors(256, 1000, [sys.executable, "-c", code])
    assert 800 < int(subprocess.check_output(command, stdin=subprocess.DEVNULL)) < 1000


@pytest.mark.parametrize("just_used", [False, True])
def test_of_two_servers_that_are_still_loading_the_second_is_refused_the_port(just_used):
    with bind("127.0.0.1", 0) as earlier:
        address = earlier.getsockname()
        if just_used:  # The side that closes first leaves its port in TIME_WAIT.
            listen(earlier)
            with socket.create_connection(address):
                earlier.accept()[0].close()
    with bind(*address) as first:
        with pytest.raises(GptserveError, match="change --host or --port"):
            bind(*address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        listen(first)
        socket.create_connection(address).close()

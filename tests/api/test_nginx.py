"""The nginx configuration in the docs, in front of two servers."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import httpx_sse
import pytest

from tests.api.test_cache_scope import bearer, shared
from tests.support.clients import ENDLESS, MODEL, SEEDED, is_idle
from tests.support.running import serving, wait_until

pytestmark = pytest.mark.slow
PAGE = Path(__file__).parents[2] / "docs" / "scaling.md"


def configuration(folder, ports):
    site = re.search(r"```nginx\n(.*?)```", PAGE.read_text(), re.DOTALL)[1].replace(
        "/var/log/nginx", str(folder)
    )
    site = re.sub(r":(80\d\d);", lambda found: f":{ports[found[1]]};", site)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    spare = "".join(f"{kind}_temp_path {folder / kind};" for kind in kinds)
    return f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ {spare} {site} }}"


def is_up(client):
    with suppress(httpx.ConnectError):
        return client.get("/health").status_code == 200


def test_streams_hang_ups_large_bodies_and_a_stopped_server(tmp_path):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "this test needs nginx"
    with ExitStack() as stack:
        settings = {"api_key": "key", "trusted_proxy": "127.0.0.1"}
        servers = [stack.enter_context(serving(MODEL, server=settings)) for _ in range(2)]
        with socket.create_server(("127.0.0.1", 0)) as free:
            ports = {
                "8080": free.getsockname()[1],
                "8001": servers[0].base_url.port,
                "8002": servers[1].base_url.port,
            }
        (tmp_path / "nginx.conf").write_text(configuration(tmp_path, ports))
        nginx = stack.enter_context(
            subprocess.Popen([program, "-e", "stderr", "-c", tmp_path / "nginx.conf"])
        )
        stack.callback(nginx.terminate)
        headers = {"Authorization": "Bearer key", "Host": "llm.example"}
        client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{ports['8080']}", headers=headers, trust_env=False)
        )
        wait_until(lambda: is_up(client))

        answers = [client.post("/generate", json=SEEDED).json() for _ in range(4)]
        assert answers == [answers[0]] * 4
        assert all(server.engine.snapshot().statistics.generated_tokens for server in servers)
        assert client.post("/generate", content=b'{"prompt": "a"}'.ljust(4 << 20)).status_code == 200

        seen, steps = [], [server.engine.runner.step for server in servers]
        # The second step waits for the client, so a first token that nginx buffered would never come.
        for server, step in zip(servers, steps, strict=True):
            server.engine.runner.step = lambda chunks, step=step: (
                (chunks[0].position and wait_until(lambda: seen)) or step(chunks)
            )
        with httpx_sse.connect_sse(
            client, "GET", "/generate", params=ENDLESS | {"prompt": "secret"}
        ) as source:
            seen.append(next(source.iter_sse()).json())
        wait_until(lambda: all(map(is_idle, servers)))
        assert (
            sum(server.engine.snapshot().statistics.generated_tokens for server in servers)
            < ENDLESS["max_new_tokens"]
        )

        servers[0].server.should_exit = True
        wait_until(lambda: servers[0].engine.status == "stopped")
        assert [client.post("/generate", json=SEEDED).json() for _ in range(4)] == answers

        # One server is left, so a second client would find the first one's prompt there.
        posing = {"headers": headers | {"X-Forwarded-For": "127.0.0.2"}, "address": "127.0.0.3"}
        for other in (bearer("key", address="127.0.0.3"), posing):
            assert not shared(client, bearer("key", address="127.0.0.2"), other)
    assert "secret" not in (tmp_path / "gptserve.log").read_text()

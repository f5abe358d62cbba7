"""Two replicas on a Ray of their own. test_ray.py runs this where there is no network but loopback."""

import fcntl
import os
import signal
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import httpx_sse
import pytest
import ray
from ray import serve

import gptserve
from gptserve.ray_serve import build
from tests.api.test_cache_scope import bearer, shared
from tests.support.running import wait_until

SEEDED = {"prompt": "ROMEO:", "seed": 7, "max_new_tokens": 200, "logprobs": 1}
ENDLESS = {"prompt": "a", "max_new_tokens": 100_000, "ignore_eos": True}


def bring_loopback_up():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def replicas():
    details = serve.context._get_global_client().get_serve_details()
    known = details["applications"]["default"]["deployments"]["gptserve"]["replicas"]
    return [replica for replica in known if replica["state"] == "RUNNING"]


def replica_processes():
    return {replica["pid"] for replica in replicas()}


def readings(read):
    """`read` of each replica's engine, sorted. They are asked directly, since the proxy avoids a busy one."""

    def ask(_):
        return read(*serve.get_replica_context().servable_object._catalog.current())

    actors = [ray.get_actor(replica["actor_name"], namespace="serve") for replica in replicas()]
    return sorted(ray.get([actor.__ray_call__.remote(ask) for actor in actors]))


def running():
    return readings(lambda engine: engine.snapshot().running)


def check_two_replicas(client):
    with gptserve.load(threads=1) as model:
        expected = model.generate(**SEEDED)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: client.post("/generate", json=SEEDED).json(), range(40)))
    assert answers == [answers[0]] * 40
    assert answers[0]["token_ids"] == expected.token_ids
    generated = readings(lambda engine: engine.snapshot().statistics.generated_tokens)
    assert len(generated) == 2 and min(generated) > 0 and sum(generated) == 40 * 200
    assert "gptserve_generated_tokens_total" in client.get("/metrics").text
    assert client.post("/generate", json=SEEDED, headers={"Authorization": ""}).status_code == 401

    with httpx_sse.connect_sse(client, "POST", "/generate", json=ENDLESS) as source:
        events = source.iter_sse()
        assert all(next(events).json()["token_ids"] for _ in range(5))
        assert running() == [0, 1]
    wait_until(lambda: running() == [0, 0])
    with pytest.raises(httpx.ReadTimeout):
        client.post("/generate", json=ENDLESS, timeout=0.5)
    wait_until(lambda: running() == [0, 0])

    victim = min(replica_processes())
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{victim}"))  # noqa: PTH110
    assert [client.post("/generate", json=SEEDED).json() for _ in range(20)] == answers[:20]
    wait_until(lambda: len(replica_processes() - {victim}) == 2, seconds=120)


def check_clients_are_apart(client):
    """With one replica, so that a second client would find the first one's prompt there."""
    assert len(replica_processes()) == 1
    key = os.environ["GPTSERVE_API_KEY"]
    posing = bearer(key)
    posing["headers"]["X-Forwarded-For"] = "127.0.0.2"
    for other in (bearer(key, address="127.0.0.3"), posing):
        assert not shared(client, bearer(key, address="127.0.0.2"), other)


def check_autoscaling(client):
    assert len(replica_processes()) == 1
    with httpx_sse.connect_sse(client, "POST", "/generate", json=ENDLESS) as source:
        for _ in source.iter_sse():
            if len(replica_processes()) == 2:
                return
    raise AssertionError("no replica was added")


def main(folder):
    bring_loopback_up()
    ray.init(
        address="local", num_cpus=3, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=folder
    )
    headers = {"Authorization": f"Bearer {os.environ['GPTSERVE_API_KEY']}"}
    with httpx.Client(
        base_url="http://127.0.0.1:8000", headers=headers, timeout=60, trust_env=False
    ) as client:
        serve.run(build({"min_replicas": "2", "max_replicas": "2"}))
        check_two_replicas(client)
        serve.delete("default")
        serve.run(build({"max_replicas": 1}))
        check_clients_are_apart(client)
        serve.delete("default")
        serve.run(build({"max_replicas": 2, "target_ongoing_requests": 0.3, "upscale_delay_s": 0}))
        check_autoscaling(client)
    ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])

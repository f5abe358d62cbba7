"""A model to serve in tests, and ways to call it that an HTTP library does not offer."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx_sse

from gptserve_model.tokenizers.tokenizer import Tokenizer
from tests.support.models import random_model
from tests.support.running import wait_until

TOKENIZER = Tokenizer.from_characters("abcdefghijklmnopqrstuvwxyz \n")
MODEL = random_model(TOKENIZER, vocab_size=len(TOKENIZER.ids))
SEEDED = {"prompt": "hello", "seed": 7, "max_new_tokens": 150, "logprobs": 2}
ENDLESS = {"prompt": "a", "max_new_tokens": 100_000}


class Clock:
    """A clock that stands still until a test moves it."""

    def __init__(self):
        self.now = 0.0
        self._readings = 0

    def __call__(self):
        self._readings += 1
        return self.now

    def advance(self, seconds):
        """Move on once a server has read the present time, and wait until it has read the new one."""
        self._wait_for_reading()
        self.now += seconds
        self._wait_for_reading()

    def _wait_for_reading(self):
        before = self._readings
        wait_until(lambda: self._readings > before)


def read_events(client, method, path, **request):
    with httpx_sse.connect_sse(client, method, path, **request) as source:
        return list(source.iter_sse())


def is_idle(client):
    health = client.get("/health").json()
    return health["running"] == health["waiting"] == health["kv_blocks_used"] == 0


def connect(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=30)


def post_raw(client, body, cut=0, path=b"/generate"):
    connection, data = connect(client), json.dumps(body).encode()
    head = b"POST %b HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % (path, len(data))
    connection.sendall(head + data[: len(data) - cut])
    return connection


@contextmanager
def undisturbed(client):
    """Seeded streams run beside the block. Their output must not change, and nothing may be left behind."""
    alone, running = client.post("/generate", json=SEEDED).json(), [True]

    def stream_again_and_again():
        while running:
            parts = [event.json() for event in read_events(client, "POST", "/generate", json=SEEDED)[:-1]]
            assert [entry for part in parts for entry in part["logprobs"]] == alone["logprobs"]

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(stream_again_and_again)
        try:
            yield
        finally:
            running.clear()
        beside.result()
    wait_until(lambda: is_idle(client))

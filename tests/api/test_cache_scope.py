"""One client cannot learn another's prompt from the prefix cache."""

import itertools

import httpx
import pytest

from gptserve.api.variables import read_variables
from tests.support.clients import MODEL
from tests.support.running import serving

PROMPTS = ([first] * 70 for first in itertools.count())


def hits(url, prompt, address="127.0.0.1", headers=None, path="/generate", **fields):
    """Cached tokens for a client on a connection of its own, from one of the loopback addresses."""
    transport = httpx.HTTPTransport(local_address=address)
    with httpx.Client(base_url=url, transport=transport, headers=headers, trust_env=False) as client:
        usage = client.post(path, json={"prompt": prompt, "max_tokens": 1} | fields).json()["usage"]
    return usage.get("prompt_tokens_details", usage)["cached_tokens"]


def shared(server, first, second):
    """Whether the second client hits what the first left. The first must hit it in any case."""
    prompt = next(PROMPTS)
    cold, guess, again = (hits(server.base_url, prompt, **one) for one in (first, second, first))
    assert (cold, again) == (0, 64)
    return guess > 0


def bearer(key, **more):
    return {"headers": {"Authorization": f"Bearer {key}"}, **more}


def forwarded(chain, address="127.0.0.1"):
    return {"headers": {"X-Forwarded-For": chain}, "address": address}


@pytest.fixture(scope="module")
def server():
    with serving(MODEL) as client:
        yield client


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"address": "127.0.0.2"}),
        ({"user": "a"}, {"user": "a", "address": "127.0.0.2"}),
        *(({name: "a"}, {name: "b"}) for name in ("cache_salt", "prompt_cache_key", "user")),
        ({"cache_salt": "a"}, {}),
        ({"cache_salt": "a"}, {"user": "a"}),
        ({"cache_salt": "a", "user": "b"}, {"cache_salt": "a", "user": "c"}),
        ({"address": "127.0.0.2"}, forwarded("127.0.0.2")),
        (forwarded("192.0.2.1"), forwarded("192.0.2.2")),
    ],
)
def test_clients_are_apart_by_default(server, path, first, second):
    assert not shared(server, first | {"path": path}, second | {"path": path})


@pytest.mark.parametrize(
    ("scope", "expected"), [("client", [False, False]), ("key", [True, False]), ("server", [True, True])]
)
def test_each_key_has_its_own_and_sharing_more_widely_is_an_option(scope, expected):
    with serving(MODEL, server={"api_key": ["one", "two"], "cache_scope": scope}) as server:
        others = (bearer("one", address="127.0.0.2"), bearer("two"))
        assert [shared(server, bearer("one"), other) for other in others] == expected
        assert not shared(server, bearer("one"), bearer("one", cache_salt="mine"))


def test_only_a_trusted_proxy_names_the_client():
    with serving(MODEL, server={"trusted_proxy": "127.0.0.4/31"}) as server:
        client = forwarded("192.0.2.1", "127.0.0.4")
        assert shared(server, client, forwarded("192.0.2.1:4711, 127.0.0.4", "127.0.0.5"))
        assert not shared(server, client, forwarded("192.0.2.2", "127.0.0.4"))
        assert not shared(server, client, forwarded("192.0.2.1", "127.0.0.6"))
        assert not shared(server, client, forwarded("192.0.2.1, 192.0.2.2", "127.0.0.4"))


def test_the_variable_has_a_key_on_each_line(monkeypatch):
    monkeypatch.setenv("GPTSERVE_API_KEY", "open sesame,please\r\nsecond\n")
    with serving(MODEL, server={"api_key": read_variables()["api_key"]}) as client:
        keys = ("open sesame,please", "second", "open", "please")
        statuses = [client.get("/v1/models", **bearer(key)).status_code for key in keys]
    assert statuses == [200, 200, 401, 401]

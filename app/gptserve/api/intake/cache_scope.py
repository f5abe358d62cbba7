"""Whose prompts a request may share the prefix cache with. A hit confirms a guess at a prompt."""

from ipaddress import ip_address

from fastapi import Request

from gptserve.api.intake.keys import given_keys
from gptserve.api.settings import ServerSettings


def cache_scope(http: Request, settings: ServerSettings) -> list[str]:
    """What two requests must have in common, besides the fields that they chose themselves."""
    if settings.cache_scope == "server":
        return []
    key = "\n".join(sorted(given_keys(http.headers, any_scheme=True)))
    return [key] if settings.cache_scope == "key" else [key, *_client_addresses(http, settings)]


def _client_addresses(http: Request, settings: ServerSettings) -> list[str]:
    """The addresses that a request came through, without the trusted proxies at our end.

    The last one is known to be true. Those before it are only claimed, so they can set a client apart from
    others at that address, but cannot let it pose as one elsewhere.
    """
    forwarded = ",".join(http.headers.getlist("x-forwarded-for"))
    chain = [_without_port(part.strip()) for part in forwarded.split(",") if part.strip()]
    chain.append(http.client.host if http.client else "")
    while len(chain) > 1 and _is_trusted(chain[-1], settings):
        chain.pop()
    return chain


def _without_port(address: str) -> str:
    """Some proxies add the client's port, which changes with each connection."""
    if address.startswith("["):
        return address[1:].partition("]")[0]
    return address.partition(":")[0] if address.count(":") == 1 else address


def _is_trusted(address: str, settings: ServerSettings) -> bool:
    try:
        parsed = ip_address(address.removeprefix("::ffff:"))
    except ValueError:
        return False
    return any(parsed in network for network in settings.trusted_proxy)

"""Who may use the server: whoever has a key; or if there is none, anyone but another site's page."""

import hashlib
import hmac
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from gptserve.api.errors import error_response
from gptserve.api.intake.keys import given_keys
from gptserve.api.settings import ServerSettings


class Guard:
    """Answers 401 or 403 to a request that may not use the server. Anyone may ask for `public_paths`."""

    def __init__(self, app: ASGIApp, settings: ServerSettings, public_paths: frozenset[str]) -> None:
        self._app = app
        self._public_paths = public_paths
        self._keys = [_digest(key.get_secret_value().encode()) for key in settings.api_key]
        self._origins = settings.cors_origin
        self._hosts = settings.allowed_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._check(scope)
            except HTTPException as refusal:
                app = await error_response(Request(scope), refusal)
        await app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if path in self._public_paths:
            return
        headers = Headers(scope=scope)
        if self._keys:
            self._check_key(headers)
        else:
            self._check_host(scope, headers)
            self._check_site(scope["method"], path, headers)

    def _check_key(self, headers: Headers) -> None:
        digests = [_digest(given.encode("latin-1")) for given in given_keys(headers)]
        if not any(hmac.compare_digest(digest, key) for digest in digests for key in self._keys):
            problem = (
                "the API key is missing or wrong; send the header Authorization: Bearer KEY, or x-api-key"
            )
            raise HTTPException(401, problem, {"WWW-Authenticate": "Bearer"})

    def _check_host(self, scope: Scope, headers: Headers) -> None:
        """Refuse DNS rebinding: a page whose name is made to point here would pass for the same site."""
        local, _ = scope.get("server") or ("", None)
        if "*" in self._hosts or not (self._hosts or is_loopback(local)):
            return
        name = _host_name(headers.get("host", "localhost"))
        if not (name in self._hosts or f".{name}".endswith(".localhost") or _address(name)):
            raise HTTPException(
                403, "this server does not answer to that Host; add --allowed-host or --api-key"
            )

    def _check_site(self, method: str, path: str, headers: Headers) -> None:
        site = headers.get("sec-fetch-site")
        origin = headers.get("origin")
        if "*" in self._origins or origin in self._origins:
            return
        if site is not None:
            own = site in ("same-origin", "none")
        elif source := origin or headers.get("referer"):
            # Browsers send no Sec-Fetch-Site to a plain HTTP address.
            own = source.partition("://")[2].partition("/")[0] == headers.get("host")
        else:
            # This is a program, or a page's image. An image can hide its page, but not that a browser asks.
            browser = headers.get("user-agent", "").startswith("Mozilla/") and "accept-language" in headers
            own = not (browser and (method, path) == ("GET", "/generate"))
        if not own:
            raise HTTPException(
                403, "requests from another site's page are refused; allow it with --cors-origin"
            )


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that the time taken does not tell the key's length either."""
    return hashlib.sha256(key).digest()


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


@lru_cache(maxsize=64)
def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    return (address := _address(name)) is not None and address.is_loopback

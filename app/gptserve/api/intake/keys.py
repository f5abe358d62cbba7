"""The API keys that a request gives: OpenAI's clients send a bearer token, and Anthropic's an `x-api-key`."""

from starlette.datastructures import Headers


def given_keys(headers: Headers, any_scheme: bool = False) -> set[str]:
    """With `any_scheme`, credentials that only a proxy checks, such as Basic, count too."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    keys = {headers.get("x-api-key", "").strip()}
    if any_scheme or scheme.lower() == "bearer":
        keys.add(credentials.strip())
    return keys - {""}

"""The options of `gptserve serve`, each also a GPTSERVE_ environment variable."""

import re
from typing import Any, Literal

from pydantic import BaseModel, Field, IPvAnyNetwork, SecretStr, ValidationInfo, field_validator

from gptserve.engine.options import Pooling
from gptserve.hosting.settings import EngineSettings

EMPTY_VARIABLE = object()  # As `api_key`, it stands for a variable that is set but empty.

# Each of these options has a pattern for its values, and an example for the error message.
VALUE_FORMS = {
    "cors_origin": (r"\*|[a-z][\w+.-]*://[^/*]+", "https://example.com"),
    "allowed_host": (r"\*|[\w.-]+", "example.com"),
}


class AccessSettings(BaseModel):
    """Where a server listens, and whom it answers."""

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    api_key: list[SecretStr] = Field(
        [],
        description="Ask clients for this key; repeat it for several. The variable has one on each line, and "
        "stays out of the list of processes.",
    )
    cache_scope: Literal["client", "key", "server"] = Field(
        "client", description="Who shares the prefix cache: one key at one address, one key, or everyone."
    )
    trusted_proxy: list[IPvAnyNetwork] = Field(
        [], description="The address or network of a proxy whose X-Forwarded-For names the client."
    )
    cors_origin: list[str] = Field([], description="A site whose pages may call the server, or *.")
    allowed_host: list[str] = Field(
        [], description="With no key, a name besides localhost that the server answers to, or *."
    )

    @field_validator("api_key", mode="before")
    @classmethod
    def _a_header_can_hold_each(cls, given: Any) -> list[str]:
        """Only a line break separates keys, since a key may hold spaces and commas."""
        if given is EMPTY_VARIABLE:
            raise ValueError("the variable GPTSERVE_API_KEY is empty; set it, or unset it to serve with none")
        if given is None:
            return []
        keys = []
        for one in given if isinstance(given, list) else [given]:
            text = one.get_secret_value() if isinstance(one, SecretStr) else one
            if not isinstance(text, str):
                raise ValueError("it must be text")
            keys += [line.strip() for line in text.split("\n") if line.strip()] or [""]
        if not all(re.fullmatch(r"[ -~]+", key) for key in keys):
            raise ValueError("it must be printable ASCII, and not empty")
        return keys

    @field_validator("trusted_proxy", mode="before")
    @classmethod
    def _one_or_several(cls, values: Any) -> list[str]:
        return _words(values)

    @field_validator(*VALUE_FORMS, mode="before")
    @classmethod
    def _as_browsers_send_them(cls, values: Any, info: ValidationInfo) -> list[str]:
        pattern, example = VALUE_FORMS[info.field_name or ""]
        names = [name.lower().removesuffix("/") for name in _words(values)]
        if not all(re.fullmatch(pattern, name) for name in names):
            raise ValueError(f"each must be like {example}, or *")
        return names


class ServerSettings(AccessSettings, EngineSettings):
    """How models are served, besides how they are run. It reads no variable itself; see variables.py."""

    max_queue: int = Field(
        256, ge=0, description="Requests that may wait beyond the batch. The next gets a 429."
    )
    pooling: Pooling = Field(
        "last", description="For embeddings that name none: the last token's hidden state, or the mean."
    )
    drain_seconds: float = Field(
        20.0, ge=0, le=3600, description="Time that requests get to finish at shutdown."
    )
    log_format: Literal["text", "json"] = Field("text", description="How each line of the log is written.")


def _words(values: Any) -> list[str]:
    """A flag may be repeated, and a variable separates its values by commas or spaces."""
    text = values if isinstance(values, str) else " ".join(map(str, values))
    return text.replace(",", " ").split()

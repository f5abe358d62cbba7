"""The options of `gptserve serve`, each also a GPTSERVE_ environment variable."""

import os
import re
from typing import Any, Literal

from pydantic import Field, SecretStr, ValidationInfo, field_validator

from gptserve.backends.settings import RunnerSettings

FORMS = {
    "cors_origin": (r"\*|[a-z][\w+.-]*://[^/*]+", "https://example.com"),
    "allowed_host": (r"\*|[\w.-]+", "example.com"),
}


class ServerSettings(RunnerSettings):
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    api_key: SecretStr | None = Field(
        None, description="Ask clients for this key. As a variable, it stays out of the list of processes."
    )
    cors_origin: list[str] = Field([], description="A site whose pages may call the server, or *.")
    allowed_host: list[str] = Field(
        [], description="With no key, a name besides localhost that the server answers to, or *."
    )
    max_queue: int = Field(
        256, ge=0, description="Requests that may wait beyond the batch. The next gets a 429."
    )
    drain_seconds: float = Field(
        20.0, ge=0, le=3600, description="Time that requests get to finish at shutdown."
    )
    log_format: Literal["text", "json"] = Field("text", description="How each line of the log is written.")

    @field_validator("api_key")
    @classmethod
    def _a_header_can_hold_it(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None and os.environ.get("GPTSERVE_API_KEY") == "":  # as when a secret was not found
            raise ValueError("the variable GPTSERVE_API_KEY is empty; set it, or unset it to serve with none")
        if key is None:
            return None
        if not re.fullmatch(r"[!-~][ -~]*", text := key.get_secret_value().strip()):  # a file's has a newline
            raise ValueError("it must be printable ASCII, and not empty")
        return SecretStr(text)

    @field_validator(*FORMS, mode="before")
    @classmethod
    def _as_browsers_send_them(cls, values: Any, info: ValidationInfo) -> list[str]:
        pattern, example = FORMS[info.field_name or ""]
        text = values if isinstance(values, str) else " ".join(values)
        names = [name.removesuffix("/") for name in text.lower().replace(",", " ").split()]
        if not all(re.fullmatch(pattern, name) for name in names):
            raise ValueError(f"each must be like {example}, or *")
        return names

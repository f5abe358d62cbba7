"""The fields that every route which runs a model takes, besides the engine's own options."""

import json
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from gptserve.engine.options import GenerationOptions, RequestOptions


class ServedFields(RequestOptions):
    """Which model a request over HTTP is for, and whose it is."""

    model_config = ConfigDict(defer_build=True)  # A start should not wait for routes that nobody may use.

    model: str | None = Field(None, description="The model's name. By default, the first.")
    prompt_cache_key: str = Field("", description="Scopes the prefix cache, as cache_salt does.")
    user: str = Field("", description="Scopes the prefix cache, as cache_salt does.")
    safety_identifier: str = Field("", description="OpenAI's newer name for user.")

    @property
    def cache_keys(self) -> list[Any]:
        """What the client chose to scope the prefix cache by."""
        return [self.cache_salt, self.prompt_cache_key, self.user, self.safety_identifier]

    @property
    def choices_per_prompt(self) -> int:
        return 1

    @property
    def may_compile_grammar(self) -> bool:
        return False

    @field_validator("prompt_cache_key", "user", "safety_identifier", mode="before")
    @classmethod
    def _any_id_will_do(cls, value: Any) -> Any:
        """Programs often number their users."""
        return value if isinstance(value, str) else json.dumps(value)


class ServedOptions(ServedFields, GenerationOptions):
    """The options of a generation that is asked for over HTTP."""

    stream: bool = Field(False, description="Answer with server-sent events.")

    @property
    def may_compile_grammar(self) -> bool:
        return self.has_grammar

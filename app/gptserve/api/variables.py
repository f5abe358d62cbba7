"""The GPTSERVE_ environment variables, which only the ways of starting a server read."""

import os
from typing import Any

from pydantic import create_model, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from gptserve.api.settings import EMPTY_VARIABLE, ServerSettings
from gptserve_model.importing.settings import ImportSettings


class _Variables(BaseSettings):
    """How variables are named and split. `read_variables` adds a field for each option."""

    model_config = SettingsConfigDict(
        alias_generator=lambda name: f"GPTSERVE_{name.upper()}", case_sensitive=True, validate_default=False
    )

    @field_validator("model", check_fields=False)
    @classmethod
    def _split_into_models(cls, text: str) -> list[str]:
        """Commas or line breaks separate them, except in the name of a file that exists."""
        lines = [line.strip() for line in text.splitlines()]
        names = [name for line in lines for name in ([line] if _exists(line) else line.split(","))]
        return [name.strip() for name in names if name.strip()]

    @field_validator("set", check_fields=False)
    @classmethod
    def _split_at_white_space(cls, text: str) -> list[str]:
        """The other lists are split by `ServerSettings`, since their flags may hold several values too."""
        return text.split()

    @field_validator("api_key", check_fields=False)
    @classmethod
    def _an_empty_key_is_not_unset(cls, text: str) -> object:
        """It is empty when a secret was not found, and the server must not then run with no key."""
        return text or EMPTY_VARIABLE


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (pathlib raises for a long list)


def read_variables() -> dict[str, Any]:
    """The models and the options that have a variable, by name. An empty variable counts as unset.

    The values stay text, as those of flags do. They are checked once flags have overridden them, and once the
    log that a mistake is reported in has its format.
    """
    names = ["model", *ServerSettings.model_fields, *ImportSettings.model_fields]
    fields: dict[str, Any] = dict.fromkeys(names, (Any, None))
    variables = create_model("Variables", __base__=_Variables, **fields)()
    return {name: value for name, value in variables if value}

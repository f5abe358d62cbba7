"""What a user can tell us about a live module. Each field is a keyword of `load`, `serve` and `save`."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator

from gptserve_model.chat.template_files import read_template
from gptserve_model.config import GenerationDefaults, OnContextFull


class ModuleSettings(BaseModel):
    """The generation defaults that are left out come from the tokenizer."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    context: int | None = Field(None, ge=1)
    tokenizer: Any = None
    call: Callable[..., Any] | None = None
    name: str | None = Field(None, min_length=1)

    bos_id: NonNegativeInt | None = None
    eos_ids: tuple[NonNegativeInt, ...] = ()
    chat_template: str | None = None
    on_context_full: OnContextFull = "slide"

    @field_validator("eos_ids", mode="before")
    @classmethod
    def _one_or_several(cls, ids: Any) -> Any:
        return () if ids is None else (ids,) if isinstance(ids, int) else ids

    @field_validator("chat_template", mode="before")
    @classmethod
    def _text_or_a_file(cls, given: Any) -> str | None:
        return None if given is None else read_template(given)

    def over(self, defaults: GenerationDefaults) -> GenerationDefaults:
        """The tokenizer's defaults, with those that were given in their place."""
        given = self.model_fields_set & GenerationDefaults.model_fields.keys()
        return defaults.model_copy(update={name: getattr(self, name) for name in given})

"""A conversation as a prompt, by the model's own template, which runs in a sandbox."""

import json
from datetime import datetime
from functools import lru_cache, partial
from typing import NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gptserve.engine.errors import InvalidRequestError
from gptserve_model.errors import TextError
from gptserve_model.model import ModelInfo


def chat_prompt(model: ModelInfo, messages: list[dict[str, str]]) -> list[int]:
    """The template writes every special token itself, BOS included."""
    defaults = model.defaults
    if not (defaults.chat_template and model.tokenizer):
        raise InvalidRequestError(
            "messages", f"{model.name} has no chat template; send a prompt to /v1/completions"
        )
    try:
        text = _compiled(defaults.chat_template).render(
            messages=messages, add_generation_prompt=True, **defaults.chat_tokens
        )
    except Exception as error:  # a template can raise anything
        raise InvalidRequestError("messages", f"the model's chat template refused them: {error}") from None
    try:
        return model.tokenizer.encode_parts([text])[0]
    except TextError as error:
        raise InvalidRequestError("messages", str(error)) from None


@lru_cache(maxsize=32)
def _compiled(source: str) -> Template:
    """With the settings and helpers that templates on the hub are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": raise_exception, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox.from_string(source, globals=helpers)

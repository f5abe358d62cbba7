"""A chat template that a user gives in place of the model's own."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path

from gptserve_model.chat.template import ChatTemplate, RefusedError
from gptserve_model.errors import ChatError
from gptserve_model.formats.huggingface.named_templates import as_one_template
from gptserve_model.info import ModelInfo

MAX_TEMPLATE_BYTES = 1 << 20  # The longest real ones have a few tens of kilobytes.


def read_template(given: object) -> str:
    """The source of a template that is given as its text or as a file. A `ValueError` says what is wrong."""
    if not isinstance(given, str | PathLike):
        raise ValueError("it must be a file's name, or the text of a Jinja template")
    source = given if isinstance(given, str) and _is_jinja(given) else _read(Path(given).expanduser())
    try:
        with suppress(RefusedError):
            ChatTemplate(source).render({"messages": []})
    except ChatError as error:
        raise ValueError(str(error).replace("the model's chat template", "it", 1)) from None
    return source


def with_template(model: ModelInfo, source: str) -> ModelInfo:
    """The model with this template. One that never had any gets names for its BOS and EOS too."""
    defaults, names = model.defaults, {}
    for name, id_ in (("bos_token", defaults.bos_id), ("eos_token", next(iter(defaults.eos_ids), None))):
        if model.tokenizer and id_ is not None:
            names[name] = model.tokenizer.label(id_)
    changes = {"chat_template": source, "chat_tokens": defaults.chat_tokens or names}
    return replace(model, defaults=defaults.model_copy(update=changes))


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {str(path)[:200]}: {error.strerror}") from None
    if len(data) > MAX_TEMPLATE_BYTES:
        raise ValueError(f"{path} is too large to be a chat template")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    text = _inside_json(text, path)
    if "{{ ." in text or "{{- ." in text:
        raise ValueError(f"{path} is a Go template, as Ollama has them, and this takes Jinja")
    if not _is_jinja(text) or "messages" not in text or "\0" in text:
        raise ValueError(f"{path} holds no Jinja template that reads messages")
    return text


def _inside_json(text: str, path: Path) -> str:
    """The template in a tokenizer_config.json or a chat_template.json. Other text is returned as it is."""
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        # Read as Jinja, broken JSON would put all of its other settings into every prompt.
        if re.search(r"""["']chat_template["']\s*:""", text):
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        return text
    match settings:
        case {"chat_template": str(source)}:
            return source
        case {"chat_template": list(named)}:
            entries = [one for one in named if isinstance(one, dict)]
            return as_one_template({str(one.get("name")): str(one.get("template")) for one in entries}) or ""
    return ""


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text

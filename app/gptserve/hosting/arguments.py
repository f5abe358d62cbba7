"""Sorts the keywords of `load` and `serve` into those that describe the model and those that run it."""

import sys
from collections.abc import Set
from os import PathLike
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gptserve.backends.settings import RunnerSettings
from gptserve.hosting.runners import Source
from gptserve_model.errors import GptserveError, describe
from gptserve_model.importing.modules.settings import ModuleSettings
from gptserve_model.importing.settings import ImportSettings

Settings = TypeVar("Settings", bound=RunnerSettings)
Fields = TypeVar("Fields", bound=BaseModel)


def read_arguments(
    model: Any, keywords: dict[str, Any], kind: type[Settings]
) -> tuple[Source, ImportSettings, Settings]:
    """Raises an error that names the first keyword at fault."""
    remaining = dict(keywords)
    source: Source

    def take(fields: type[Fields]) -> Fields:
        return fields(**{name: remaining.pop(name) for name in fields.model_fields if name in remaining})

    try:
        if _is_module(model):
            from gptserve_model.importing.modules.live import LiveModule

            source, importing = LiveModule(model, take(ModuleSettings)), ImportSettings()
            _refuse(remaining.keys(), ImportSettings, "a checkpoint file that other code saved")
        elif model is None or isinstance(model, str | PathLike):
            source, importing = model, take(ImportSettings)
            _refuse(remaining.keys() - kind.model_fields.keys(), ModuleSettings, "a torch module")
        else:
            raise GptserveError(
                f"a model is a torch module, a path or a hub name, not a {type(model).__name__}"
            )
        return source, importing, kind(**remaining)
    except ValidationError as error:
        raise GptserveError(describe(error)) from None


def _is_module(value: object) -> bool:
    """Whoever has a module has imported torch, and nobody else should have to."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _refuse(keywords: Set[str], fields: type[BaseModel], purpose: str) -> None:
    if misplaced := keywords & fields.model_fields.keys():
        raise GptserveError(f"{min(misplaced)}: it is only for {purpose}")

"""Reads back from a live module the arguments that its class was built with, as far as it has kept them."""

import ast
import inspect
from typing import Any

from torch import nn

from gptserve_model.importing.source.constructing import SETTINGS_PARAMETER
from gptserve_model.importing.source.mentions import MISSING
from gptserve_model.importing.source.values import quantity_of


def recalled_settings(module: nn.Module) -> list[str]:
    """Each is NAME=VALUE, as --set takes it. What is left out is found as for any other checkpoint."""
    found = {}
    for name in inspect.signature(type(module)).parameters:
        value = _config(module) if SETTINGS_PARAMETER.fullmatch(name) else _attribute(module, name)
        if value is not MISSING:
            found[name] = value
    return [f"{name}={value!r}" for name, value in found.items()]


def _config(module: nn.Module) -> Any:
    for part in module.modules():
        for name, value in vars(part).items():
            entries = value if isinstance(value, dict) else getattr(value, "__dict__", None)
            if entries and not name.startswith("_") and SETTINGS_PARAMETER.fullmatch(name):
                return {key: item for key, item in entries.items() if _is_setting(key, item)}
    return MISSING


def _attribute(module: nn.Module, name: str) -> Any:
    """The only value that the author's modules hold under this name. Any module may hold the head count."""
    is_heads, values = quantity_of(name) == "heads", {}
    for part in module.modules():
        is_authors = not type(part).__module__.startswith("torch.")
        for key, value in vars(part).items():
            is_same = quantity_of(key) == "heads" if is_heads else is_authors and key == name
            if is_same and _is_setting(key, value):
                values[repr(value)] = value
    return values.popitem()[1] if len(values) == 1 else MISSING


def _is_setting(name: Any, value: Any) -> bool:
    if not isinstance(name, str) or name.startswith("_"):
        return False
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return False
    return True

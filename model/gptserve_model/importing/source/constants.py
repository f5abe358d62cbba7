"""The constants that the author wrote, which are evidence for the settings of their class."""

import ast
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch

from gptserve_model.importing.inferring.names import WINDOW, meaning
from gptserve_model.importing.source import filtering, mentions
from gptserve_model.importing.source.mentions import MISSING
from gptserve_model.importing.source.stored import describes_a_model

PLAIN = (bool, int, float, str, list, tuple, torch.dtype, torch.device)


@dataclass(frozen=True)
class Constant:
    """A global name, or an entry of a global dict or settings object, just after it was set."""

    holder: str  # It is empty for a global name.
    name: str
    value: Any
    replace: Callable[[Any], None]
    is_default: bool = False  # A dataclass's defaults are those of a constructor.


def constants_set_by(statement: ast.stmt, scope: dict[str, Any]) -> Iterator[Constant]:
    if isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.For):
        return
    for name in filtering.names_changed(statement) & scope.keys():
        value = scope[name]
        # None is mostly a value that is filled in later, but for a window it means that there is none.
        if isinstance(value, PLAIN) or (value is None and WINDOW.fullmatch(name)):
            yield Constant("", name, value, partial(scope.__setitem__, name))
        elif isinstance(value, dict):
            for key, item in list(value.items()):
                if isinstance(key, str) and key.isidentifier():
                    yield Constant(name, key, item, partial(value.__setitem__, key))
        elif _holds_settings(value):
            defaults = vars(type(value)) if dataclasses.is_dataclass(value) else {}
            assign = setattr if isinstance(value, type) else object.__setattr__
            for key, item in list(vars(value).items()):
                if not key.startswith("_") and isinstance(item, (*PLAIN, dict)):
                    yield Constant(name, key, item, partial(assign, value, key), defaults.get(key) is item)


def _holds_settings(value: Any) -> bool:
    if isinstance(value, type):
        return not dataclasses.is_dataclass(value) and not issubclass(value, torch.nn.Module)
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, ModuleType)


def _configs_in(statements: list[ast.stmt]) -> list[dict[str, ast.expr]]:
    return list(filter(describes_a_model, mentions.written_dicts(statements)))


class Constants:
    """Values by name, as the author wrote them."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}  # These are the names whose mentions all agree.
        self.disputed: set[str] = set()  # Two presets differ in these, or the script passes who knows what.
        self._mentions: dict[str, dict[str, Any]] = defaultdict(dict)  # They go by name, and then by holder.

    def note(self, constant: Constant) -> None:
        if not constant.is_default:
            self._mentions[constant.name][constant.holder] = constant.value
            self._agree(constant.name, list(self._mentions[constant.name].values()))

    def note_text(self, statements: list[ast.stmt]) -> None:
        """Reads what is written in a file's statements that were not run, such as those of its `main`."""
        configs = _configs_in(statements)
        # Of presets that stand side by side, none is evidence. Of those under `if`, the one that ran is.
        has_presets = len(_configs_in([s for s in statements if not isinstance(s, ast.If)])) > 1
        for name in {name for entries in configs for name in entries}:
            if name not in self._mentions or (has_presets and "" not in self._mentions[name]):
                self._agree(name, [self._written_value(c[name]) if name in c else MISSING for c in configs])
        passed = defaultdict(list)
        for name, expression in mentions.constructor_arguments(statements):
            passed[name].append(MISSING if expression is None else self._written_value(expression))
        # What is passed outranks a constant of the same meaning, even when it cannot be read here.
        for name, values in passed.items():
            if meaning(name) == "heads":
                self.values = {key: value for key, value in self.values.items() if meaning(key) != "heads"}
            if MISSING not in values or name not in self.values:
                self._agree(name, values)

    def _agree(self, name: str, values: list[Any]) -> None:
        if values[0] is not MISSING and all(repr(value) == repr(values[0]) for value in values):
            self.values[name] = values[0]
            self.disputed.discard(name)
        else:
            self.values.pop(name, None)
            self.disputed.add(name)

    def _written_value(self, expression: ast.expr) -> Any:
        """A literal, or a constant by its name, as in `HEADS`, `config.HEADS` or `config["heads"]`."""
        if isinstance(expression, ast.Name):
            return self._mentions.get(expression.id, {}).get("", MISSING)
        if isinstance(expression, ast.Attribute):
            key = expression.attr
        elif isinstance(expression, ast.Subscript):
            key = getattr(expression.slice, "value", "")
        else:
            return mentions.literal(expression)
        holder, found = ast.unparse(expression.value), self._mentions.get(key, {})
        return found.get(holder, found.get("", MISSING) if holder == "config" else MISSING)

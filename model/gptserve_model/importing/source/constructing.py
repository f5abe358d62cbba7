"""Calls the constructor of the author's class, and that of its config, with a value for each argument."""

import ast
import dataclasses
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import nn

from gptserve_model.importing.source import mentions
from gptserve_model.importing.source.filtering import SETTINGS_CLASS
from gptserve_model.importing.source.mentions import MISSING
from gptserve_model.importing.source.values import UNSET, Values

SETTINGS_PARAMETER = re.compile(
    r"(\w+_)?(config|cfg|conf|args|params|hparams|hp|opts?|settings)", re.IGNORECASE
)


class Constructors:
    """What the text of the author's code shows about its constructors."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self._statements = statements
        self._calls: dict[str, list[ast.Call]] = {}

    @cached_property
    def optional_attributes(self) -> dict[str, Any]:
        return mentions.optional_attributes(self._statements)

    def call(self, kind: type, values: Values) -> Any:
        arguments = {}
        for name, parameter in inspect.signature(kind).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            default = MISSING if parameter.default is parameter.empty else parameter.default
            if self._takes_settings(kind, parameter, values.scope):
                arguments[name] = self._settings(str(parameter.annotation), values)
            elif (value := values.argument(name, _real_default(kind, name, default))) is not UNSET:
                arguments[name] = value
        for name, default in self._hidden_defaults(kind, values.scope).items():
            if (value := values.argument(name, default)) is not UNSET:
                arguments[name] = value
        return kind(**arguments)

    def _takes_settings(self, kind: type, parameter: inspect.Parameter, scope: dict[str, Any]) -> bool:
        if not issubclass(kind, nn.Module) and parameter.default is not parameter.empty:
            return False
        is_annotated = dataclasses.is_dataclass(scope.get(str(parameter.annotation)))
        return is_annotated or SETTINGS_PARAMETER.fullmatch(parameter.name) is not None

    def _settings(self, annotation: str, values: Values) -> Any:
        """An instance of the author's settings class if it takes arguments, and otherwise a stand-in."""
        words = re.findall(r"\w+", annotation)
        kinds = [
            kind
            for name, kind in values.scope.items()
            if isinstance(kind, type) and not kind.__module__.startswith("transformers.")
            if SETTINGS_CLASS.fullmatch(name) or (name in words and dataclasses.is_dataclass(kind))
        ]
        kinds.sort(key=lambda kind: (kind.__name__ not in words, "train" in kind.__name__.lower()))
        if kinds and inspect.signature(kinds[0]).parameters:
            return self.call(kinds[0], values)
        return OpenConfig(values, self, kinds[0]() if kinds else None)

    def _hidden_defaults(self, kind: type, scope: dict[str, Any]) -> dict[str, Any]:
        """What a constructor reads from its `**kwargs`, or passes on to another class, with the defaults."""
        own = inspect.signature(kind).parameters
        rest = next((p.name for p in own.values() if p.kind == p.VAR_KEYWORD), None)
        if rest and kind.__name__ not in self._calls:
            self._calls[kind.__name__] = mentions.calls_in_constructor(self._statements, kind.__name__)
        found: dict[str, Any] = {}
        for call in self._calls.get(kind.__name__, ()):
            callee = ast.unparse(call.func)
            if callee in (f"{rest}.get", f"{rest}.pop") and isinstance(call.args[0], ast.Constant):
                default = mentions.literal(call.args[1]) if len(call.args) > 1 else None
                found[str(call.args[0].value)] = UNSET if default is MISSING else default
            elif any(k.arg is None and ast.unparse(k.value) == rest for k in call.keywords):
                inner = kind.__mro__[1] if callee.endswith(".__init__") else scope.get(callee)
                if isinstance(inner, type) and any(
                    getattr(s, "name", "") == inner.__name__ for s in self._statements
                ):
                    for p in list(inspect.signature(inner).parameters.values())[len(call.args) :]:
                        is_named = p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
                        if is_named and all(k.arg != p.name for k in call.keywords):
                            found[p.name] = MISSING if p.default is p.empty else p.default
        return {name: default for name, default in found.items() if name not in own}


def _real_default(kind: type, name: str, default: Any) -> Any:
    """The signature of a dataclass shows only a marker for a field that has a factory."""
    factory = getattr(getattr(kind, "__dataclass_fields__", {}).get(name), "default_factory", None)
    return factory() if callable(factory) else default


class OpenConfig:
    """Stands in for a settings object or dict, and finds each value when it is read."""

    __slots__ = ("_authors", "_constructors", "_values", "_written")  # These keep it from being copied.

    def __init__(self, values: Values, constructors: Constructors, authors: Any) -> None:
        self._values, self._constructors, self._authors = values, constructors, authors
        self._written: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        default, optional = getattr(self._authors, name, MISSING), self._constructors.optional_attributes
        if default is MISSING and name in optional:
            if optional[name] is not MISSING:
                return self.get(name, optional[name])
            if name not in self:
                raise AttributeError(name)
        return self._value(name, default)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            super().__setattr__(name, value)
        else:
            self[name] = value

    def __getitem__(self, name: str) -> Any:
        return self._value(name, MISSING)

    def __setitem__(self, name: str, value: Any) -> None:
        self._written[name] = value

    def __contains__(self, name: str) -> bool:
        return name in self._written or self._values.optional(name) is not UNSET

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def get(self, name: str, default: Any = None) -> Any:
        return self._value(name, default)

    def keys(self) -> list[str]:
        known = self._values.known
        return list(known.config | known.given | self._written)

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self]

    def _value(self, name: str, default: Any) -> Any:
        return self._written[name] if name in self._written else self._values.argument(name, default)

"""Runs the definitions in a user's modules, with their constants corrected to fit the checkpoint."""

import __future__

import ast
import builtins
import dataclasses
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from gptserve_model.importing.source import filtering

MISSING: Any = object()
PLAIN = (bool, int, float, str)


class UserCode(MetaPathFinder, Loader):
    """While it is open, importing one of the user's modules goes through the same filter."""

    def __init__(
        self, roots: list[Path], correction: Callable[[str], Any], filler: Callable[[str], Any]
    ) -> None:
        """`correction(name)` replaces a constant, and `filler(name)` supplies one that is undefined."""
        self.constants: dict[str, Any] = {}  # as the user wrote them
        self.failures: list[str] = []
        self._roots, self._correction, self._filler = [str(root) for root in roots], correction, filler
        self._modules: set[str] = set()

    def __enter__(self) -> "UserCode":
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)
        for name in self._modules:
            sys.modules.pop(name, None)

    def run(self, path: Path) -> ModuleType:
        module = sys.modules[f"users_{path.stem}"] = ModuleType(f"users_{path.stem}")
        module.__file__ = str(path)
        self._modules.add(module.__name__)
        self.exec_module(module)
        return module

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        package = name.rpartition(".")[0]
        spec = (
            PathFinder.find_spec(name, path or self._roots)
            if not package or package in self._modules
            else None
        )
        if spec is None or (spec.origin is None and not package and PathFinder.find_spec(name)):
            return None  # not the user's, or a mere folder with the name of an installed package
        self._modules.add(name)
        if spec.origin and spec.origin.endswith(".py"):
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        path, scope = Path(module.__file__ or ""), vars(module)
        statements = filtering.parse(path)
        for name in filtering.names_used(statements) - vars(builtins).keys():
            if (
                value := self._filler(name)
            ) is not MISSING:  # such as vocab_size = len(chars), which is skipped
                scope[name] = value
        self._execute(statements, scope, path)
        for name, expression in filtering.constructor_keywords(statements):
            written = self.constants.get(getattr(expression, "id", ""), MISSING)
            with suppress(ValueError):
                self.constants[name] = ast.literal_eval(expression) if written is MISSING else written

    def _execute(self, statements: list[ast.stmt], scope: dict[str, Any], path: Path) -> None:
        for statement in statements:
            try:
                if isinstance(statement, ast.Try):
                    self._execute(statement.body, scope, path)
                elif isinstance(statement, ast.If) and filtering.is_constant(statement.test):
                    test = compile(ast.Expression(statement.test), path, "eval")
                    taken = eval(test, scope | {"__name__": "__main__"})  # for the constants there
                    self._execute(statement.body if taken else statement.orelse, scope, path)
                elif filtering.is_definition(statement):
                    if (
                        isinstance(statement, ast.ImportFrom)
                        and not scope["__package__"]
                        and statement.module
                    ):
                        statement.level = 0  # a file taken out of its package
                    flags = __future__.annotations.compiler_flag
                    exec(compile(ast.Module([statement], []), path, "exec", flags), scope)
                    self._correct(statement, scope)
            except Exception as error:  # a missing package may not matter; if it does, this is reported
                self.failures.append(f"{path.name}:{statement.lineno}: {type(error).__name__}: {error}")

    def _correct(self, statement: ast.stmt, scope: dict[str, Any]) -> None:
        """Note and correct what was assigned: constants, and those in dicts and settings objects."""
        stored = [
            n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        ]
        for name in [statement.name] if isinstance(statement, ast.ClassDef) else stored:
            value = scope.get(name)
            if isinstance(value, PLAIN) or name.lower() == "device":
                scope[name] = self._note(name, value)
            elif isinstance(value, dict):
                value.update({k: self._note(k, v) for k, v in value.items() if isinstance(k, str)})
            elif hasattr(value, "__dict__") and not isinstance(value, ModuleType):
                defaults = dataclasses.is_dataclass(value)  # which prove nothing
                for key, item in list(vars(value).items()):
                    if not key.startswith("_") and (new := self._note(key, item, not defaults)) is not item:
                        (setattr if isinstance(value, type) else object.__setattr__)(value, key, new)

    def _note(self, name: str, value: Any, written: bool = True) -> Any:
        if not isinstance(value, PLAIN) and name.lower() != "device":
            return value
        if written:
            self.constants[name] = value
        corrected = self._correction(name)
        return value if corrected is MISSING else corrected

"""Runs the definitions in a user's modules, with their constants corrected to fit the checkpoint."""

import __future__

import ast
import builtins
import dataclasses
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from gptserve_model.importing.inferring.names import WINDOW, meaning
from gptserve_model.importing.source import filtering

MISSING: Any = object()
PLAIN = (bool, int, float, str)


class UserCode(MetaPathFinder, Loader):
    """While it is open, importing one of the user's modules goes through the same filter."""

    def __init__(
        self, roots: list[Path], correction: Callable[[str], Any], filler: Callable[[str], Any]
    ) -> None:
        """`correction(name)` replaces a constant, and `filler(name)` supplies one that is undefined."""
        self.constants: dict[str, Any] = {}  # as the user wrote them, where all their mentions agree
        self.statements: list[ast.stmt] = []
        self._written: dict[str, dict[str, Any]] = defaultdict(dict)  # by name, and then by what holds it
        self._placeholders: set[str] = set()  # names whose values are ours, and so are no evidence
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
        self.statements += statements
        for name in filtering.names_used(statements) - vars(builtins).keys():
            # Such as vocab_size = len(chars), which is skipped.
            if (value := self._filler(name)) is not MISSING:
                scope[name] = value
                if meaning(name) in ("heads", "context") and self._correction(name) is MISSING:
                    self._placeholders.add(name)
        self._execute(statements, scope, path)
        passed = defaultdict(list)
        for name, expression in filtering.constructor_arguments(statements):
            passed[name].append(MISSING if expression is None else self._written_value(expression))
        for name, values in passed.items():
            # What is passed outranks a constant of the same meaning, even when it cannot be read here.
            if meaning(name) == "heads":
                for other in [other for other in self.constants if meaning(other) == "heads"]:
                    del self.constants[other]
            if MISSING not in values:
                self._agree(name, values)

    def _written_value(self, expression: ast.expr) -> Any:
        """A literal, or a constant by its name, as in `HEADS`, `config.HEADS` or `config["heads"]`."""
        with suppress(ValueError, TypeError):
            return ast.literal_eval(expression)
        if isinstance(expression, ast.Name):
            return self._written[expression.id].get("", MISSING)
        if isinstance(expression, ast.Attribute | ast.Subscript):
            key = (
                expression.attr
                if isinstance(expression, ast.Attribute)
                else getattr(expression.slice, "value", "")
            )
            owner, mentions = ast.unparse(expression.value), self._written[key]
            return mentions.get("" if owner in self._modules else owner, MISSING)
        return MISSING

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
                    if not isinstance(statement, ast.FunctionDef):
                        self._correct(statement, scope)
            except Exception as error:  # a missing package may not matter; if it does, this is reported
                self.failures.append(f"{path.name}:{statement.lineno}: {type(error).__name__}: {error}")

    def _correct(self, statement: ast.stmt, scope: dict[str, Any]) -> None:
        """Note and correct what was assigned: constants, and those in dicts and settings objects."""
        stored = [
            n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        ]
        theirs = self._placeholders.isdisjoint(_names_read(statement))
        for target in getattr(statement, "targets", ()):
            if isinstance(target, ast.Attribute | ast.Subscript):
                self._correct_item(target, scope, theirs)
        for name in [statement.name] if isinstance(statement, ast.ClassDef) else stored:
            (self._placeholders.discard if theirs else self._placeholders.add)(name)
            value = scope.get(name)
            if _is_setting(name, value):
                scope[name] = self._note("", name, value, theirs)
            elif isinstance(value, dict):
                value.update(
                    {k: self._note(name, k, v, theirs) for k, v in value.items() if isinstance(k, str)}
                )
            elif hasattr(value, "__dict__") and not isinstance(value, ModuleType):
                written = theirs and not dataclasses.is_dataclass(value)  # whose defaults prove nothing
                for key, item in list(vars(value).items()):
                    if not key.startswith("_") and (new := self._note(name, key, item, written)) is not item:
                        (setattr if isinstance(value, type) else object.__setattr__)(value, key, new)

    def _correct_item(
        self, target: ast.Attribute | ast.Subscript, scope: dict[str, Any], theirs: bool
    ) -> None:
        """After `config.heads = 8` or `config["heads"] = 8`."""
        owner = ast.unparse(target.value)
        holder = eval(owner, scope)
        if isinstance(target, ast.Attribute):
            setattr(holder, target.attr, self._note(owner, target.attr, getattr(holder, target.attr), theirs))
        elif isinstance(key := getattr(target.slice, "value", None), str):
            holder[key] = self._note(owner, key, holder[key], theirs)

    def _agree(self, name: str, values: list[Any]) -> None:
        """Two models or presets with different values do not say which one was saved."""
        if all(value == values[0] for value in values):
            self.constants[name] = values[0]
        else:
            self.constants.pop(name, None)

    def _note(self, owner: str, name: str, value: Any, written: bool) -> Any:
        if not _is_setting(name, value):
            return value
        corrected, mentions = self._correction(name), self._written[name]
        if written and not (mentions and owner not in mentions and value == corrected):  # a copy of ours
            mentions[owner] = value
            self._agree(name, list(mentions.values()))
        return value if corrected is MISSING else corrected


def _is_setting(name: str, value: Any) -> bool:
    """None is mostly a value that is filled in later, but for a window it means that there is none."""
    no_window = value is None and WINDOW.fullmatch(name) is not None
    return isinstance(value, PLAIN) or no_window or name.lower() == "device"


def _names_read(statement: ast.stmt) -> set[str]:
    """Those that running it reads, which leaves out a class's methods."""
    body = statement.body if isinstance(statement, ast.ClassDef) else [statement]
    return filtering.names_used([part for part in body if not isinstance(part, ast.FunctionDef)])

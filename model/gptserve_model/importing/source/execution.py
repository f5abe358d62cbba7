"""Runs one of the user's files: its definitions at once, and its other statements only if they are needed."""

import __future__

import ast
import builtins
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Protocol

from gptserve_model.importing.source import filtering
from gptserve_model.importing.source.mentions import MISSING
from gptserve_model.importing.source.reading import read_statements


class Undefined(NameError):
    """A name whose statement failed or is never run. The message says which statement, and why."""


def missing_package(error: ModuleNotFoundError, place: str) -> str:
    return (
        f"{place} needs the package {(error.name or '').partition('.')[0] or error}, which is not installed. "
        "Install it, or give --python with the Python that the model was trained with"
    )


class Overrides(Protocol):
    """Has a say in the values of a file's global names."""

    def assigned(self, statement: ast.stmt, scope: dict[str, Any]) -> None:
        """Called after each statement that may have set a constant, which it may then replace."""

    def replacement(self, name: str) -> Any:
        """The value for a name whose statement has not been run, or MISSING to have that run."""

    def last_resort(self, name: str) -> Any:
        """The value for a name that no statement gives, or MISSING."""


@dataclass
class SourceFile:
    """A file's statements. A class is built many times over, so each is compiled and examined only once."""

    path: Path
    _facts: dict[tuple[Any, ast.AST], Any] = field(default_factory=dict)

    @cached_property
    def statements(self) -> list[ast.stmt]:
        return read_statements(self.path)

    @cached_property
    def is_script(self) -> bool:
        return filtering.is_script(self.statements)

    def fact(self, function: Callable[[Any], Any], node: ast.AST) -> Any:
        if (function, node) not in self._facts:
            self._facts[function, node] = function(node)
        return self._facts[function, node]

    def does_work(self, statement: ast.stmt) -> bool:
        return filtering.does_work(statement, self.statements)

    def compiled(self, node: ast.stmt | ast.expr) -> CodeType:
        tree = ast.Expression(node) if isinstance(node, ast.expr) else ast.Module([node], [])
        mode, flags = "eval" if isinstance(node, ast.expr) else "exec", __future__.annotations.compiler_flag
        code: CodeType = compile(tree, self.path, mode, flags)
        return code


class Execution(dict[str, Any]):
    """One run of a file. It stands in for the builtins, so Python asks it for each name that is undefined.

    With `whole`, every statement outside the main guard is run, as an import would run it.
    """

    def __init__(self, file: SourceFile, module: ModuleType, overrides: Overrides, whole: bool) -> None:
        super().__init__(vars(builtins))
        self._file, self._scope, self._overrides, self._whole = file, vars(module), overrides, whole
        self._deferred: dict[str, list[ast.stmt]] = defaultdict(list)
        self._hidden: dict[str, Any] = {}  # These had a value, which a deferred statement would change.
        self._problems: dict[str, str] = {}
        self._started: set[ast.stmt] = set()
        self._star_imports: list[Execution] = []
        self._scope |= {"__builtins__": self, "__getattr__": self._attribute}

    def run(self) -> None:
        self._run_all(self._file.statements, tolerant=True)

    def __missing__(self, name: str) -> Any:
        if (value := self._overrides.replacement(name)) is not MISSING:
            return value
        for execution in (self, *self._star_imports):
            if (value := execution._computed(name)) is not MISSING:
                return value
        if (value := self._overrides.last_resort(name)) is not MISSING:
            return value
        problem = self._problems.get(name) or self._problems.get("*")
        raise Undefined(problem) if problem else KeyError(name)

    def _attribute(self, name: str) -> Any:
        """Python calls this when another module imports a name that this one lacks."""
        if name in self._deferred or name in self._problems:
            return self[name]
        raise AttributeError(f"{self._file.path.name} defines no {name}")

    def _run_all(self, statements: list[ast.stmt], tolerant: bool) -> None:
        for statement in statements:
            try:
                self._run_or_defer(statement, tolerant)
            except (Exception, SystemExit) as error:  # It matters only if something reads what it defines.
                if not tolerant or (self._whole and not isinstance(error, ImportError | Undefined)):
                    raise
                self._note_failure(statement, error)

    def _run_or_defer(self, statement: ast.stmt, tolerant: bool) -> None:
        fact = self._file.fact
        if self._whole or fact(filtering.prepares_imports, statement):
            self._execute(statement)
        elif isinstance(statement, ast.Try):
            try:
                self._run_all(statement.body, tolerant=False)
            except Exception as error:
                self._note_failure(statement, error)
                self._run_all(statement.handlers[0].body if statement.handlers else [], tolerant)
            else:
                self._run_all(statement.orelse, tolerant)
        elif isinstance(statement, ast.If) and self._is_known(statement.test, filtering.is_constant):
            # The main guard is entered for the constants in it.
            taken = eval(fact(self._file.compiled, statement.test), self._scope | {"__name__": "__main__"})
            self._run_all(statement.body if taken else statement.orelse, tolerant)
        elif self._is_known(statement, filtering.is_definition):
            self._execute(statement)
        else:
            self._defer(statement)

    def _is_known(self, node: ast.AST, is_cheap: Callable[[Any], bool]) -> bool:
        """`len(data)` is cheap, but not if the data has to be read for it."""
        if not self._file.fact(is_cheap, node):
            return False
        needed = self._file.fact(filtering.names_read, node)
        if isinstance(node, ast.AugAssign):
            needed = needed | self._file.fact(filtering.names_changed, node)
        return all(name in self._scope or name in self for name in needed)

    def _execute(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.ImportFrom) and statement.module and not self._scope["__package__"]:
            statement.level = 0  # The file has been taken out of its package.
        exec(self._file.fact(self._file.compiled, statement), self._scope)
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*" and not statement.level:
            imported = self["__import__"](statement.module, fromlist=["*"])
            if isinstance(other := getattr(imported, "__builtins__", None), Execution):
                self._star_imports.append(other)
        self._overrides.assigned(statement, self._scope)

    def _defer(self, statement: ast.stmt) -> None:
        for name in self._file.fact(filtering.names_changed, statement):
            if self._file.fact(self._file.does_work, statement):
                self._problems[name] = (
                    f"{name} comes from {self._place(statement)}, which may train or write, and so is not "
                    f"run. Give --set {name}=VALUE"
                )
                continue
            value = self._scope.get(name, MISSING)
            if value is not MISSING and not callable(value) and not isinstance(value, ModuleType):
                self._hidden[name] = self._scope.pop(name)
            self._deferred[name].append(statement)

    def _computed(self, name: str) -> Any:
        """Runs the deferred statements that give `name` its value."""
        if name in self._hidden:
            self._scope[name] = self._hidden.pop(name)
        for statement in self._deferred.pop(name, ()):
            if statement not in self._started:
                self._started.add(statement)
                try:
                    self._execute(statement)
                except (Exception, SystemExit) as error:
                    self._note_failure(statement, error)
                    self._scope.pop(name, None)  # An earlier value is not the one that training saw.
                    break
        return self._scope.get(name, MISSING)

    def _note_failure(self, statement: ast.stmt, error: BaseException) -> None:
        if isinstance(error, Undefined):
            problem = str(error)
        elif isinstance(error, ModuleNotFoundError):
            problem = missing_package(error, self._place(statement))
        else:
            problem = f"{self._place(statement)} raised {type(error).__name__}: {error}"
        self._problems |= dict.fromkeys(self._file.fact(filtering.names_changed, statement), problem)

    def _place(self, statement: ast.stmt) -> str:
        return f"{self._file.path.name}:{statement.lineno}"

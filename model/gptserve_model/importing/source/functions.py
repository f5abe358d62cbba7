"""Gets a loaded module from a function of the user's, which knows all of its arguments."""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from gptserve_model.errors import ModelError
from gptserve_model.importing.modules.calling import OnDevice
from gptserve_model.importing.source.classes import explained
from gptserve_model.importing.source.constants import constants_set_by
from gptserve_model.importing.source.loader import Project, UserCode
from gptserve_model.importing.source.mentions import MISSING
from gptserve_model.importing.source.values import evaluated


def call_function(project: Project, name: str, checkpoint: Path, given: dict[str, Any]) -> nn.Module:
    """`given` holds keyword arguments of the function, and values for global constants."""
    constants = _GivenConstants(given)
    code = UserCode(project, constants, trusted=True)
    try:
        with code.importable(), OnDevice():
            file = code.run(project.source)
            if not callable(function := getattr(file, name, None)):
                raise ModelError(f"it defines no class or function {name}")
            keywords = given.keys() & inspect.signature(function).parameters.keys()
            with _as_main(file):
                module = function(
                    str(checkpoint), **{key: evaluated(given[key], vars(file)) for key in keywords}
                )
    except (Exception, SystemExit) as error:  # The author's code can raise anything.
        raise ModelError(f"{name} in {project.source.name} failed: {explained(error)}") from None
    if unused := given.keys() - keywords - constants.used:
        raise ModelError(f"--set {min(unused)}: {project.source.name} has no such argument or constant")
    if isinstance(module, tuple) and len(modules := [m for m in module if isinstance(m, nn.Module)]) == 1:
        module = modules[0]  # Many loaders also return a tokenizer or a config.
    if not isinstance(module, nn.Module):
        raise ModelError(f"{name} must return the loaded nn.Module, and returned a {type(module).__name__}")
    return module


@contextmanager
def _as_main(file: ModuleType) -> Iterator[None]:
    """A script that pickled its whole model wrote the names of its classes as `__main__.GPT`."""
    main = sys.modules["__main__"]
    names = {name for name, value in vars(file).items() if isinstance(value, type)} - vars(main).keys()
    vars(main).update({name: vars(file)[name] for name in names})
    try:
        yield
    finally:
        for name in names:
            del vars(main)[name]


@dataclass(frozen=True)
class _GivenConstants:
    """Replaces the global constants that --set names, and nothing else."""

    given: dict[str, Any]
    used: set[str] = field(default_factory=set)

    def assigned(self, statement: ast.stmt, scope: dict[str, Any]) -> None:
        for constant in constants_set_by(statement, scope) if self.given else ():
            if constant.name in self.given:
                self.used.add(constant.name)
                constant.replace(evaluated(self.given[constant.name], scope))

    def replacement(self, name: str) -> Any:
        self.used.add(name)
        return evaluated(self.given.get(name, MISSING), {})

    def last_resort(self, name: str) -> Any:
        return MISSING

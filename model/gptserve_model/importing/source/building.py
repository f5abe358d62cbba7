"""Builds the author's class with given values for its settings, as often as a search needs."""

import ast
import math
import re
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gptserve_model.errors import ModelError
from gptserve_model.importing.inferring.names import meaning
from gptserve_model.importing.modules.calling import OnDevice
from gptserve_model.importing.source import filtering, mentions
from gptserve_model.importing.source.constants import constants_set_by
from gptserve_model.importing.source.constructing import SETTINGS_PARAMETER, Constructors, OpenConfig
from gptserve_model.importing.source.execution import Undefined
from gptserve_model.importing.source.fitting import Misfit, load_into, misfit_of
from gptserve_model.importing.source.loader import Project, UserCode
from gptserve_model.importing.source.mentions import MISSING
from gptserve_model.importing.source.stored import Sizes
from gptserve_model.importing.source.values import (
    Known,
    Setting,
    Trial,
    Values,
    on_cpu_in_float32,
    spelling,
)

WHOLE_MODEL = re.compile(r"(gpt\d*|model|lm|former)$", re.IGNORECASE)
# A class's defaults may be those of a model a thousand times the checkpoint's size, which must not be made.
# nn.Transformer makes a decoder of several times its encoder's size, which a language model then drops.
SIZE_FACTOR, SPARE_ELEMENTS, SPARE_TENSORS = 8, 2**22, 128
LARGEST_TABLE = 2**29  # This is a mask for a context of 23,000 tokens, and takes 2 GB.
WEIGHT_FACTORIES, TABLE_FACTORIES = (
    (torch.empty, torch.randn, torch.rand),
    (torch.zeros, torch.ones, torch.full),
)
INITIALISERS = re.compile(r"\w*(uniform|normal|orthogonal)_")


@dataclass(frozen=True)
class Build:
    """The class as one trial's values made it, with no weights loaded yet."""

    trial: Trial
    module: nn.Module | None
    error: BaseException | None
    misfit: Misfit
    readers: tuple[Values, ...]

    @property
    def settings(self) -> dict[str, Setting]:
        """Those that have been read so far, by key. A forward pass may read more."""
        return {key: setting for values in self.readers for key, setting in values.used.items()}

    @property
    def fits(self) -> bool:
        return self.module is not None and not self.misfit.problems


class Builder:
    """The user's files are run again only when a trial changes a global constant that the class reads."""

    def __init__(self, project: Project, known: Known) -> None:
        self.known, self._project = known, project
        self._class_name = ""
        self._reached: set[str] | None = None  # It is None during the first run, which notes the constants.
        self._global_keys: set[str] = set()
        self._run({})
        for file in self._code.files:
            known.constants.note_text(file.statements)
        self._choices = mentions.Choices(self._code.statements)

    def classes(self) -> list[str]:
        """The file's modules. Those named like a model, and later ones, come first."""
        kinds = {
            name: kind
            for name, kind in vars(self._module).items()
            if isinstance(kind, type) and issubclass(kind, nn.Module)
            if not kind.__module__.startswith(("torch.", "transformers."))
        }
        return sorted(kinds, key=lambda name: bool(WHOLE_MODEL.search(name)))[::-1]

    def first_problem(self) -> str | None:
        """Why a class of the file could not be defined, if one could not."""
        for statement in self._project.file(self._project.source).statements:
            try:
                getattr(self._module, getattr(statement, "name", ""), None)
            except Undefined as error:
                return str(error)
        return None

    def lookup(self, name: str) -> Any:
        """Raises `Undefined` with the reason, if the statement that defines it failed."""
        return getattr(self._module, name, None)

    def choose(self, class_name: str) -> None:
        self._class_name = class_name
        self._reached = mentions.names_reached(self._code.statements, {class_name})
        self._global_keys = set()
        self._run({})

    def choices(self, setting: Setting) -> list[str]:
        return self._choices.of(setting.name, spelling(setting.written))

    @cached_property
    def constructors(self) -> Constructors:
        return Constructors(self._code.statements)

    def build(self, trial: Trial, seed: int = 0) -> Build:
        self._global_keys |= self._globals.used.keys()
        if any(repr(trial.get(key)) != repr(self._globals.trial.get(key)) for key in self._global_keys):
            self._run(trial)
        values = Values(self.known, trial)
        values.scope, readers = vars(self._module), (self._globals, values)
        uninitialised = _Uninitialised(self.known.sizes)
        try:
            with self._code.importable(), torch.random.fork_rng([]), OnDevice(), uninitialised:
                torch.default_generator.manual_seed(seed)
                module = self.constructors.call(getattr(self._module, self._class_name), values)
            return Build(trial, module, None, misfit_of(module, self.known.sizes.tensors), readers)
        except (Exception, SystemExit) as error:  # The author's code can raise anything.
            return Build(trial, None, error, Misfit(math.inf), readers)

    def load(self, trial: Trial, seed: int = 0) -> Build:
        """With the checkpoint's weights in it."""
        build = self.build(trial, seed)
        if not (build.module is not None and build.fits):
            raise ModelError(f"the checkpoint does not fit {self._class_name}") from build.error
        load_into(build.module, self.known.sizes.tensors)
        return build

    def _run(self, trial: Trial) -> None:
        self._globals = Values(self.known, trial)
        overrides = _Globals(self, self._globals, self._reached)
        self._code = UserCode(self._project, overrides, trusted=False)
        source = self._project.source
        with OnDevice():
            self._module: ModuleType = self._code.run(source)
            config = source.with_name("config.py")
            is_read = any(file.path == config for file in self._code.files)
            if self._reached is None and config.is_file() and not is_read and not self._project.is_installed:
                UserCode(self._project, overrides, trusted=False).run(config)
        self._globals.scope = vars(self._module)


@dataclass(frozen=True)
class _Globals:
    """Treats the global constants that the class reads as settings, like its arguments."""

    builder: Builder
    values: Values
    reached: set[str] | None

    def assigned(self, statement: ast.stmt, scope: dict[str, Any]) -> None:
        for constant in constants_set_by(statement, scope):
            name, value = constant.name, on_cpu_in_float32(constant.name, constant.value)
            if self.reached is None:
                self.values.known.constants.note(constant)
            elif name in self.reached and (constant.holder or name) in self.reached:
                # One that is computed from others, as a head size is, follows them.
                inputs = set() if constant.holder else filtering.names_read(statement) & scope.keys()
                is_derived = any(isinstance(scope[other], int | float | dict) for other in inputs)
                if not is_derived or name in self.values.known.given:
                    value = self.values.constant(name, value, constant.is_default)
            if value is not constant.value:
                constant.replace(value)

    def replacement(self, name: str) -> Any:
        """Such as `vocab_size = len(chars)`, which would need the training text."""
        is_setting = meaning(name) and meaning(name) != "activation"
        return self.values.argument(name) if is_setting or name in self.values.known.given else MISSING

    def last_resort(self, name: str) -> Any:
        """Such as `args = parser.parse_args()`."""
        if SETTINGS_PARAMETER.fullmatch(name) and self.reached is not None:
            return OpenConfig(self.values, self.builder.constructors, None)
        return self.values.argument(name) if self.values.is_known(name) else MISSING


class _Uninitialised(TorchFunctionMode):
    """Skips the random values of parameters, which the checkpoint replaces, and stops at a huge model."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self._elements_left = SIZE_FACTOR * sizes.elements + SPARE_ELEMENTS
        self._tensors_left = SIZE_FACTOR * len(sizes.tensors) + SPARE_TENSORS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in WEIGHT_FACTORIES or func in TABLE_FACTORIES:
            first = args[0] if args else kwargs.get("size", ())
            elements = math.prod(first if isinstance(first, tuple | list) else args)
            if func in WEIGHT_FACTORIES:
                self._elements_left -= elements
                self._tensors_left -= 1
            if min(self._elements_left, self._tensors_left) < 0 or elements > LARGEST_TABLE:
                raise ModelError("with these settings it is far larger than the checkpoint")
        elif INITIALISERS.fullmatch(getattr(func, "__name__", "")):
            target: Tensor | None = args[0] if args else kwargs.get("tensor")
            if isinstance(target, nn.Parameter):
                return target
        return func(*args, **kwargs)

"""Constructs the author's class with the right arguments, and loads the checkpoint into it."""

import ast
import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptserve_model.errors import ModelError
from gptserve_model.formats.torch_files import Saved
from gptserve_model.importing.inferring.names import meaning
from gptserve_model.importing.source import filtering
from gptserve_model.importing.source.filtering import SETTINGS_CLASS
from gptserve_model.importing.source.job import Job
from gptserve_model.importing.source.loader import MISSING, UserCode

SETTINGS_PARAMETER = re.compile(
    r"(\w+_)?(config|cfg|conf|args|params|hparams|hp|opts?|settings)", re.IGNORECASE
)
WHOLE_MODEL = re.compile(r"(gpt\d*|model|lm|former)$", re.IGNORECASE)
AMBIGUOUS = ("eps", "epsilon")  # as a constant, this may be the optimiser's
HARMLESS = {"dropout": 0.0, "device": "cpu"}
ACTIVATIONS = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU}
UNKNOWN_CONTEXT = 64  # for building a class whose context is still to be found or asked for


@dataclass
class Built:
    """The author's model with the checkpoint loaded, and where its arguments came from."""

    model: nn.Module
    constants: dict[str, Any]  # the user's, as written
    constants_used: dict[str, Any]  # those that the model may read, and that nothing better overrides
    defaults: dict[str, Any]  # the constructor's arguments that nothing gave a value
    statements: list[ast.stmt]


@dataclass
class Builder:
    """`trial` overrides everything else; its keys are the author's names, or `heads`."""

    job: Job
    saved: Saved
    trial: dict[str, Any] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)  # every name that was looked up

    def __post_init__(self) -> None:
        self._stored = self.saved.settings()
        self._constants: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._passed: dict[str, Any] = {}  # the arguments that got their values from constants
        self._statements: list[ast.stmt] = []

    def build(self) -> Built:
        """The class that fits the checkpoint. Those named like a model, and later ones, come first."""
        job = self.job
        with UserCode(job.roots, self._correction, self._filler) as code:
            self._constants, self._statements = code.constants, code.statements
            if (config := job.source.with_name("config.py")).is_file() and config != job.source:
                code.run(config)
            scope = vars(code.run(job.source))
            for name in filter(SETTINGS_PARAMETER.fullmatch, filtering.names_used(code.statements)):
                scope.setdefault(name, _Settings(self, None))  # such as args = parser.parse_args()
            classes = [
                value
                for name, value in scope.items()
                if isinstance(value, type) and issubclass(value, nn.Module) and job.class_name in (None, name)
                if not value.__module__.startswith("torch.")
            ]
            problems = []
            for kind in sorted(classes, key=lambda kind: bool(WHOLE_MODEL.search(kind.__name__)))[::-1]:
                try:
                    self._defaults, self._passed = {}, {}
                    model = self._fit(kind, scope)
                    used = self._constants_used(model)
                    return Built(model, code.constants, used, self._defaults, code.statements)
                except Exception as error:  # the user's code can raise anything
                    cause = error if isinstance(error, ModelError) else f"{type(error).__name__}: {error}"
                    problems.append(f"{kind.__name__}: {cause}")
        wanted = f"class {job.class_name}" if job.class_name else "nn.Module class"
        problem = problems[0] if problems else f"it defines no {wanted}"
        skipped = f" (these lines failed: {'; '.join(code.failures[:3])})" if code.failures else ""
        raise ModelError(f"cannot build the model from {job.source.name}. {problem}{skipped}")

    def _constants_used(self, model: nn.Module) -> dict[str, Any]:
        """Those that were passed to the constructor, and those that the model's code mentions."""
        classes = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
        reached = filtering.names_reached(self._statements, classes)
        return self._passed | {
            name: value
            for name, value in self._constants.items()
            if name in reached and self._correction(name) is MISSING
            if find(self._passed, name, meaning(name)) is MISSING
        }

    def _fit(self, kind: type[nn.Module], scope: dict[str, Any]) -> nn.Module:
        """If the defaults do not fit the tensors, a switch such as `bias` may have been the other way."""
        try:
            return self._load(self._call(kind, scope))
        except ModelError:
            for name in [name for name, value in self._defaults.items() if isinstance(value, bool)]:
                flipped = {name: not self._defaults[name]}
                self.trial |= flipped
                try:
                    model = self._load(self._call(kind, scope))
                    del self._defaults[name]
                    return model
                except ModelError:
                    del self.trial[name]
            raise

    def _call(self, kind: type, scope: dict[str, Any]) -> Any:
        parameters = [p for p in inspect.signature(kind).parameters.values() if p.kind != p.VAR_POSITIONAL]
        names = [p.name for p in parameters if p.kind != p.VAR_KEYWORD]
        arguments = {}
        for parameter in (p for p in parameters if p.name in names):
            if SETTINGS_PARAMETER.fullmatch(parameter.name) and issubclass(kind, nn.Module):
                arguments[parameter.name] = self._settings(str(parameter.annotation), scope)
            else:
                default = MISSING if parameter.default is parameter.empty else parameter.default
                arguments[parameter.name] = self.value(parameter.name, default, names)
        for name, default in self._hidden_defaults(kind, scope).items():
            value = self._correction(name, meaning(name)) if default is MISSING else self.value(name, default)
            if value is not MISSING:
                arguments.setdefault(name, value)
        return kind(**arguments)

    def _hidden_defaults(self, kind: type, scope: dict[str, Any]) -> dict[str, Any]:
        """What a constructor reads from its `**kwargs`, or passes on to another class, with the defaults."""
        own = inspect.signature(kind).parameters
        rest = next((p.name for p in own.values() if p.kind == p.VAR_KEYWORD), None)
        found: dict[str, Any] = {}
        for call in filtering.calls_in_constructor(self._statements, kind.__name__) if rest else ():
            callee = ast.unparse(call.func)
            if callee in (f"{rest}.get", f"{rest}.pop") and isinstance(call.args[0], ast.Constant):
                default = getattr(call.args[1], "value", MISSING) if len(call.args) > 1 else None
                found[str(call.args[0].value)] = MISSING if isinstance(default, ast.AST) else default
            elif any(k.arg is None and ast.unparse(k.value) == rest for k in call.keywords):
                inner = kind.__mro__[1] if callee.endswith(".__init__") else scope.get(callee)
                if isinstance(inner, type) and any(
                    getattr(s, "name", "") == inner.__name__ for s in self._statements
                ):
                    for p in list(inspect.signature(inner).parameters.values())[len(call.args) :]:
                        if p.default is not p.empty and all(k.arg != p.name for k in call.keywords):
                            found[p.name] = p.default
        return {name: default for name, default in found.items() if name not in own}

    def _settings(self, annotation: str, scope: dict[str, Any]) -> Any:
        """An instance of the author's settings class if it takes arguments, and otherwise a stand-in."""
        kinds = [k for name, k in scope.items() if isinstance(k, type) and SETTINGS_CLASS.fullmatch(name)]
        kinds.sort(key=lambda kind: (kind.__name__ not in annotation, "train" in kind.__name__.lower()))
        if kinds and any(
            p.kind == p.POSITIONAL_OR_KEYWORD for p in inspect.signature(kinds[0]).parameters.values()
        ):
            return self._call(kinds[0], scope)
        return _Settings(self, kinds[0]() if kinds else None)

    def value(self, name: str, default: Any = MISSING, siblings: list[str] | None = None) -> Any:
        quantity = meaning(name)
        if (
            name.lower().startswith("hidden")
            and sum(meaning(other) == "width" for other in siblings or ()) > 1
        ):
            quantity = "mlp_width"
        value = self._correction(name, quantity)
        if value is MISSING and name.lower() not in AMBIGUOUS:
            value = find(self._constants, name, quantity)
            if value is not MISSING:
                self._passed[name] = value
        if value is MISSING and (default is MISSING or quantity == "dropout"):
            value = self._filler(name)
        if value is MISSING and default is MISSING and "bias" in name.lower():
            default = False  # `_fit` tries the other
        if value is MISSING and default is MISSING:
            raise ModelError(f"nothing says what {name} was; give --set {name}=VALUE")
        if value is MISSING:
            self._defaults[name] = value = default
        if quantity == "activation" and callable(default) and isinstance(value, str):
            return _activation_like(default, value)
        return value

    def _correction(self, name: str, quantity: str | None = None) -> Any:
        """What the flags, the tensors or the checkpoint's own settings say."""
        self.used.add(name)
        if quantity is None:
            quantity = None if name.lower().startswith("hidden") else meaning(name)
        if quantity == "device":
            return "cpu"
        for source in (self.trial, self.job.given, self.job.known, self._stored):
            if (value := find(source, name, quantity)) is not MISSING:
                return value
        if quantity == "kv_heads" and (heads := self._correction("heads")) is not MISSING:
            queries, keys = self.job.attention_sizes
            return heads * keys // queries
        return MISSING

    def _filler(self, name: str) -> Any:
        value, quantity = self._correction(name, meaning(name)), meaning(name)
        placeholders = {
            "heads": self.job.head_counts[0],
            "context": self.job.longest_context or UNKNOWN_CONTEXT,
        }
        return (HARMLESS | placeholders).get(quantity or "", MISSING) if value is MISSING else value

    def _load(self, model: nn.Module) -> nn.Module:
        """Every parameter must get exactly its saved value. Buffers are loaded where they fit."""
        tensors, own = self.saved.tensors, model.state_dict(keep_vars=True)
        last = next(reversed(dict(model.named_parameters())), "")
        prefix = min(
            (name.removesuffix(last) for name in tensors if name.endswith(last)), key=len, default=""
        )
        saved = {name: tensors[prefix + name] for name in own if prefix + name in tensors}
        covered = {id(own[name]) for name in saved}
        for name, parameter in model.named_parameters():
            if id(parameter) not in covered:
                raise ModelError(f"the checkpoint has no {name}")
        if extra := [
            n for n, t in tensors.items() if n.removeprefix(prefix) not in own and n.endswith("weight")
        ]:
            raise ModelError(f"it has no place for {extra[0]}")
        fitting: dict[str, Tensor] = {name: t for name, t in saved.items() if t.shape == own[name].shape}
        model.load_state_dict(fitting, strict=False)
        for name, tensor in saved.items():
            if isinstance(own[name], nn.Parameter) and not torch.equal(own[name], tensor.to(own[name].dtype)):
                sizes = f"{list(own[name].shape)} in the class and {list(tensor.shape)} in the checkpoint"
                raise ModelError(f"{name} does not fit ({sizes}); give the argument with --set name=value")
        biases = [name for name, t in tensors.items() if t.ndim == 1 and name.endswith("bias")]
        if extra := [name for name in biases if name.removeprefix(prefix) not in own]:
            raise ModelError(f"it has no place for {extra[0]}")
        # Not float64: code such as nn.RMSNorm takes its epsilon from the dtype, and would be another model.
        return model.float().eval()


class _Settings:
    """Stands in for a settings object or dict, and finds each value when it is read."""

    def __init__(self, builder: Builder, authors: Any) -> None:
        self._builder, self._authors = builder, authors

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._builder.value(name, getattr(self._authors, name, MISSING))

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self._builder.value(name, default)


def spelling(value: Any) -> Any:
    """As `--set` takes it: a class, module or function goes by its name."""
    return getattr(value, "__name__", type(value).__name__).lower() if callable(value) else value


def _activation_like(default: Any, name: str) -> Any:
    """The activation called `name`, as a class, a module or a function: whichever the default is."""
    if name == spelling(default):
        return default
    if name not in ACTIVATIONS:
        raise ModelError(
            f"the activation must be one of {', '.join({spelling(default): None} | ACTIVATIONS)}"
        )
    if isinstance(default, type):
        return ACTIVATIONS[name]
    return ACTIVATIONS[name]() if isinstance(default, nn.Module) else getattr(F, name)


def find(values: dict[str, Any], name: str, quantity: str | None) -> Any:
    """The value under `name` in any case, or else the only one under names that mean the same."""
    for key, value in values.items():
        if key.lower() == name.lower():
            return value
    same = {value for key, value in values.items() if quantity and meaning(key) == quantity}
    return same.pop() if len(same) == 1 else MISSING

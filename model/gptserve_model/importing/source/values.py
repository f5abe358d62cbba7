"""Gives each setting that the author's code reads a value, and remembers where that came from."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn
from torch.nn import functional as F

from gptserve_model.errors import ModelError
from gptserve_model.importing.inferring.names import meaning
from gptserve_model.importing.source.constants import Constants
from gptserve_model.importing.source.mentions import MISSING, literal
from gptserve_model.importing.source.stored import Sizes

Origin = Literal["given", "stored", "constant", "default", "guess", "harmless"]
Trial = dict[str, Any]  # It replaces the values of some settings, by their keys.

UNSET: Any = object()  # The class works this value out for itself, unless it is passed.
SHARED = ("heads", "context")  # A class may read these under several names, which must change together.
AMBIGUOUS = ("eps", "epsilon")  # As a constant, this may be the optimiser's.
SWITCH = re.compile(r"(use|is|has|with|tie|enable)_.*|.*(bias|_norm|flash)", re.IGNORECASE)
UNKNOWN_CONTEXT = 64  # A class is built with this while its context is still to be found or asked for.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"gelu": nn.GELU, "relu": nn.ReLU, "silu": nn.SiLU}


@dataclass(frozen=True)
class Setting:
    """A constructor's argument, an entry of a config, or a global constant."""

    name: str
    value: Any
    origin: Origin
    written: Any  # This is the value that the origin gives, before any trial.

    @property
    def quantity(self) -> str | None:
        return quantity_of(self.name)


@dataclass(frozen=True)
class Known:
    """All that is known about the settings before the class is built."""

    given: dict[str, Any]  # These come from --set, under the author's names.
    flags: dict[str, Any]  # These come from flags such as --heads, by their meaning.
    stored: dict[str, Any]
    config: dict[str, Any]  # This is the part of what is stored that looks like the model's own config.
    sizes: Sizes
    constants: Constants = field(default_factory=Constants)


@dataclass(frozen=True)
class Expression:
    """A value of --set that is code, such as `nn.ReLU`, and is evaluated in the author's file."""

    text: str


class Values:
    """The settings of one build of the class."""

    def __init__(self, known: Known, trial: Trial) -> None:
        self.known, self.trial = known, trial
        self.used: dict[str, Setting] = {}
        self.scope: dict[str, Any] = {}

    def argument(self, name: str, default: Any = MISSING) -> Any:
        """The value for a constructor's argument or a config's entry."""
        constants = self.known.constants
        constant = MISSING if name.lower() in AMBIGUOUS else find(constants.values, name)
        is_disputed = key_of(name) in SHARED and key_of(name) in map(key_of, constants.disputed)
        if constant is not MISSING:
            return self._value(name, constant, "constant", default)
        if default is MISSING or meaning(name) == "dropout":
            return self._value(name, self._guess(name), "guess", default)
        return self._value(name, default, "guess" if is_disputed else "default", default)

    def constant(self, name: str, value: Any, is_default: bool) -> Any:
        """The value for a global constant that the class reads."""
        return self._value(name, value, "default" if is_default else "constant", value)

    def optional(self, name: str) -> Any:
        """The value for an entry that a config may lack. Unless that config is stored, nobody knows."""
        if self.known.config or find(self.known.constants.values, name) is not MISSING:
            return self.argument(name, UNSET)
        return self._value(name, UNSET, "guess", MISSING)

    def is_known(self, name: str) -> bool:
        return self._vouched(name)[0] is not MISSING or key_of(name) in self.trial

    def _value(self, name: str, written: Any, origin: Origin, default: Any) -> Any:
        vouched, vouched_origin = self._vouched(name)
        if vouched is not MISSING:
            written, origin = vouched, vouched_origin
        if quantity_of(name) == "context" and origin != "given" and "context" in self.known.flags:
            # Windows may follow from it, so a shorter context does not replace the one that was stored.
            written = max(self.known.flags["context"], written if origin == "stored" and written else 0)
        written = evaluated(written, self.scope)
        if (
            meaning(name) in ("device", "dropout")
            or isinstance(written, torch.dtype)
            or "dtype" in name.lower()
        ):
            written, origin = on_cpu_in_float32(name, written), "harmless"
        value = self.trial.get(key_of(name), written)
        self.used.setdefault(key_of(name), Setting(name, value, origin, written))
        if meaning(name) == "activation" and callable(default) and isinstance(value, str):
            return _activation_like(default, value)
        return value

    def _vouched(self, name: str) -> tuple[Any, Origin]:
        known, quantity = self.known, quantity_of(name)
        value = find(known.given, name)
        if value is MISSING and quantity != "context":
            value = known.flags.get(quantity or "", MISSING)
        if value is not MISSING:
            return value, "given"
        return find(known.stored, name), "stored"

    def _guess(self, name: str) -> Any:
        sizes, heads = self.known.sizes, self.used.get("heads")
        head_count = heads.value if heads and isinstance(heads.value, int) else self.trial.get("heads", 1)
        guesses = {
            "kv_heads": head_count,
            "head_size": sizes.width // head_count,
            "width": sizes.width,
            "mlp_width": sizes.width,
            "layers": next(iter(sizes.list_lengths), 1),
            "vocab_size": sizes.vocab_size,
            "context": UNKNOWN_CONTEXT,
            "activation": "gelu",
            "norm_eps": 1e-5,
            "rotary_base": 1e4,
            "dropout": 0.0,
        }
        if name.lower() in AMBIGUOUS:
            return guesses["norm_eps"]
        if "dtype" in name.lower():
            return torch.float32
        return guesses.get(meaning(name) or "", False if SWITCH.fullmatch(name) else 1)


def quantity_of(name: str) -> str | None:
    """`hidden_dim` is the width to some authors and the MLP's to others, so only shapes can tell."""
    return None if name.lower().startswith("hidden") and meaning(name) == "width" else meaning(name)


def key_of(name: str) -> str:
    quantity = quantity_of(name)
    return quantity if quantity and quantity in SHARED else name


def find(values: dict[str, Any], name: str) -> Any:
    """The value under `name` in any case, or else the only one under names that mean the same."""
    spellings = (name, name.lower(), name.upper())
    if found := next((spelled for spelled in spellings if spelled in values), None):
        return values[found]
    if not (quantity := quantity_of(name)):
        return MISSING
    same = {
        value
        for key, value in values.items()
        if quantity_of(key) == quantity
        if type(value) in (int, float) or (quantity == "activation" and isinstance(value, str))
    }
    return same.pop() if len(same) == 1 else MISSING


def on_cpu_in_float32(name: str, value: Any) -> Any:
    """A device or a precision becomes the one that the class is run in. Any other value is left alone."""
    if meaning(name) == "device" or isinstance(value, torch.device):
        return torch.device("cpu") if isinstance(value, torch.device) else "cpu"
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float32
    return "float32" if "dtype" in name.lower() and value in ("bfloat16", "float16") else value


def assignment(text: str) -> tuple[str, Any]:
    """One --set. A value that is neither a literal nor code is a string."""
    name, equals, written = (part.strip() for part in text.partition("="))
    if not (equals and name.isidentifier()):
        raise ModelError(f"--set {text}: write it as name=value")
    try:
        expression = ast.parse({"true": "True", "false": "False"}.get(written, written), mode="eval").body
    except SyntaxError:
        return name, written
    if (value := literal(expression)) is not MISSING:
        return name, value
    is_code = isinstance(expression, ast.Call | ast.List | ast.Dict) or re.match(
        r"(torch|nn|F)\.|\[", written
    )
    return name, Expression(written) if is_code else written


def evaluated(value: Any, scope: dict[str, Any]) -> Any:
    return (
        eval(value.text, {"torch": torch, "nn": nn, "F": F} | scope)
        if isinstance(value, Expression)
        else value
    )


def spelling(value: Any) -> Any:
    """As `--set` takes it: a class, module or function goes by its name."""
    return getattr(value, "__name__", type(value).__name__).lower() if callable(value) else value


def _activation_like(default: Any, name: str) -> Any:
    """The activation called `name`, as a class, a module or a function: whichever the default is."""
    if name == spelling(default):
        return default
    if name not in ACTIVATIONS:
        raise ModelError(
            f"the activation must be one of {', '.join({spelling(default): None} | ACTIVATIONS)}, "
            "or code such as nn.Tanh"
        )
    if isinstance(default, type):
        return ACTIVATIONS[name]
    return ACTIVATIONS[name]() if isinstance(default, nn.Module) else getattr(F, name)

"""Finds the context that a model was trained with: as stated, as stored, or as its code shows it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gptserve_model.errors import ModelError
from gptserve_model.importing.modules.calling import is_from_transformers
from gptserve_model.importing.modules.context import shown_context
from gptserve_model.importing.source.building import Build, Builder
from gptserve_model.importing.source.constructing import SETTINGS_PARAMETER
from gptserve_model.importing.source.doubts import ORIGINS, is_current
from gptserve_model.importing.source.values import Known, find
from gptserve_model.importing.verifying.losses import LONG_WINDOW_TOKENS


@dataclass(frozen=True)
class Context:
    """A length in tokens."""

    tokens: int
    weak_origin: str | None = None  # It says where the length is from, if that does not prove it.


def context_of_class(builder: Builder, build: Build) -> Context | None:
    assert build.module is not None
    setting = build.settings.get("context")
    tokens = setting.value if setting and type(setting.value) is int else None
    longer = builder.build(build.trial | {"context": tokens + 1}) if tokens else build
    rows = tokens if longer.module is not None and not longer.fits else None  # A parameter has these.
    # A transformers config would show its own default, which is no better than any other.
    if context := _certain(
        builder.known, None if rows or is_from_transformers(build.module) else build.module
    ):
        if rows and context.tokens > rows:
            raise ModelError(f"it has positions for {rows:,} tokens, and {context.tokens:,} were asked for")
        return context
    if rows:
        return Context(rows)
    if size := min(map(_mask_size, builder.known.sizes.tensors.values()), key=lambda size: size or torch.inf):
        return Context(size, "the size of its stored mask")
    if setting and tokens and longer.misfit.cost > build.misfit.cost and setting.value != setting.written:
        return Context(tokens, "the size of a stored table")
    constant = _length_in(builder.known.constants.values)
    if constant and is_current(build, "constant") and "context" not in build.trial:
        return Context(constant, ORIGINS["constant"])
    # Tables of sinusoids are often made for 5,000 tokens, which is more than the loss could rule out.
    if setting and tokens and setting.origin == "default" and tokens <= LONG_WINDOW_TOKENS:
        return Context(tokens, ORIGINS["default"]) if is_current(build, "default") else None
    return None


def context_of_module(known: Known, module: nn.Module) -> Context | None:
    """For a module that the user's own function built, so that its config is the true one."""
    if context := _certain(known, module):
        return context
    lengths = filter(None, map(_length_in, _configs_of(module)))
    return Context(tokens, "its config") if (tokens := min(lengths, default=None)) else None


def _certain(known: Known, module: nn.Module | None) -> Context | None:
    for values in (known.flags, known.given, known.stored):
        if tokens := _length_in(values):
            return Context(tokens)
    with suppress(ModelError):  # A module that cannot be called is refused later, with the cause.
        return None if module is None else Context(shown_context(module, None))
    return None


def _length_in(values: dict[str, Any]) -> int | None:
    value = find(values, "context")
    return value if type(value) is int and value > 0 else None


def _configs_of(module: nn.Module) -> Iterator[dict[str, Any]]:
    yield {name: value for name, value in vars(module).items() if name != "max_len"}
    for part in module.modules():
        for name, value in vars(part).items():
            if SETTINGS_PARAMETER.fullmatch(name):
                entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                yield {key: entry for key, entry in entries.items() if isinstance(key, str)}


def _mask_size(tensor: Tensor) -> int | None:
    """The side of a causal mask."""
    if (
        tensor.ndim < 2
        or tensor.numel() != tensor.shape[-1] ** 2
        or not 2 < tensor.shape[-1] == tensor.shape[-2]
    ):
        return None
    square = tensor.reshape(tensor.shape[-2:])
    is_seen = square == square[0, 0]
    return len(square) if torch.equal(is_seen, torch.ones_like(is_seen).tril()) else None

"""Calls the author's model, whatever it returns, and checks that it is a language model."""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptserve_model.errors import ModelError

TARGETS = re.compile(r"targets?|labels?|y|yb")
LEAK = 1e-4  # a change in logits, relative to their spread, that rounding cannot cause
MASK = re.compile(r"((src|tgt|attn|causal)_)?mask")
MASKS = (None, (0.0, -torch.inf), (True, False), (False, True))  # the values for seen and hidden tokens


@dataclass(frozen=True)
class Convention:
    """How `forward` is called."""

    vocab_size: int
    time_first: bool = False
    mask: tuple[float, float] | None = None  # if it requires one

    def mask_for(self, length: int, dtype: torch.dtype) -> Tensor | None:
        if self.mask is None:
            return None
        mask = torch.where(torch.ones(length, length, dtype=torch.bool).tril(), *self.mask)
        return mask.to(dtype) if mask.is_floating_point() else mask


def convention_of(model: nn.Module, ids: Tensor, vocab_size: int) -> Convention:
    """The first with which the model can generate text, or else the plainest."""
    for time_first, mask in itertools.product((False, True), MASKS):
        with suppress(Exception):  # the user's code can raise anything
            if not fault_of(model, ids, convention := Convention(vocab_size, time_first, mask)):
                return convention
    return Convention(vocab_size)


@torch.no_grad()
def logits_of(model: nn.Module, ids: Tensor, convention: Convention) -> Tensor:
    """[rows, tokens, vocabulary]."""
    vocab_size, dtype = convention.vocab_size, next(model.parameters()).dtype
    others = list(inspect.signature(model.forward).parameters.values())[1:]
    required = [p for p in others if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]

    def call(part: Tensor, with_targets: bool = False) -> Tensor | None:
        mask = convention.mask_for(part.shape[1], dtype)
        part = part.T.contiguous() if convention.time_first else part
        arguments = {p.name: part if TARGETS.fullmatch(p.name) else None for p in required}
        arguments |= {p.name: mask for p in required if MASK.fullmatch(p.name)}
        arguments |= {p.name: part for p in others if with_targets and TARGETS.fullmatch(p.name)}
        outputs = _tensors_in(model(part, **arguments))
        return next((t for t in outputs if t.ndim in (2, 3) and t.shape[-1] == vocab_size), None)

    logits = call(ids)
    if logits is None:
        raise ModelError(f"{type(model).__name__}.forward returns nothing that ends in {vocab_size} logits")
    if logits.numel() == len(ids) * vocab_size:  # the last position only, unless it is asked for a loss
        logits = call(ids, with_targets=True)
        if logits is None or logits.numel() == len(ids) * vocab_size:
            lasts: list[Any] = [call(ids[:, :end].contiguous()) for end in range(1, ids.shape[1] + 1)]
            return torch.stack([last.reshape(len(ids), vocab_size) for last in lasts], dim=1)
    if convention.time_first:
        return logits.reshape(*ids.T.shape, vocab_size).transpose(0, 1)
    return logits.reshape(*ids.shape, vocab_size)


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif hasattr(output, "logits"):
        yield output.logits
    elif isinstance(output, Mapping | tuple | list):
        for item in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors_in(item)


def differs(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() > LEAK * a.std())


def fault_of(model: nn.Module, ids: Tensor, convention: Convention) -> str | None:
    """Why this model cannot generate text, if it cannot."""
    logits, half = logits_of(model, ids, convention), ids.shape[1] // 2
    if logits.isnan().any():
        return "gives logits that are not numbers"
    other_row, later = ids.clone(), ids.clone()
    other_row[1:] = (ids[1:] + 1) % convention.vocab_size
    later[:, half:] = (ids[:, half:] + 1) % convention.vocab_size
    if differs(logits, logits_of(model, ids, convention)):
        return (
            "gives other logits each time, even in eval mode; look for a dropout that ignores self.training"
        )
    if differs(logits[0], logits_of(model, other_row, convention)[0]):
        return "mixes the rows of a batch: one row changed another's logits; look for a missing batch_first"
    if differs(logits[:, :half], logits_of(model, later, convention)[:, :half]):
        return "is not causal: changing later tokens changed earlier logits; look for a missing mask"
    return None


def window_losses(model: nn.Module, windows: Tensor, convention: Convention) -> Tensor:
    """The mean loss in each of [windows, tokens + 1]."""
    losses = [
        F.cross_entropy(
            logits_of(model, part[:, :-1].contiguous(), convention).mT, part[:, 1:], reduction="none"
        )
        for part in windows.split(16)
    ]
    return torch.cat(losses).mean(1)

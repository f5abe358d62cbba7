"""Calls the author's model, whatever it returns, and checks that it is a language model."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptserve_model.errors import ModelError

TARGETS = re.compile(r"targets?|labels?|y|yb")
LEAK = 1e-4  # a change in logits, relative to their spread, that rounding cannot cause


@torch.no_grad()
def logits_of(model: nn.Module, ids: Tensor, vocab_size: int) -> Tensor:
    """[rows, tokens, vocabulary]."""
    others = list(inspect.signature(model.forward).parameters.values())[1:]
    required = [p for p in others if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]

    def call(part: Tensor, with_targets: bool = False) -> Tensor | None:
        arguments = {p.name: part if TARGETS.fullmatch(p.name) else None for p in required}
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
            logits = torch.stack([last.reshape(len(ids), vocab_size) for last in lasts], dim=1)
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


def fault_of(model: nn.Module, ids: Tensor, vocab_size: int) -> str | None:
    """Why this model cannot generate text, if it cannot."""
    logits, half = logits_of(model, ids, vocab_size), ids.shape[1] // 2
    other_row, later = ids.clone(), ids.clone()
    other_row[1:] = (ids[1:] + 1) % vocab_size
    later[:, half:] = (ids[:, half:] + 1) % vocab_size
    if differs(logits, logits_of(model, ids, vocab_size)):
        return (
            "gives other logits each time, even in eval mode; look for a dropout that ignores self.training"
        )
    if differs(logits[0], logits_of(model, other_row, vocab_size)[0]):
        return "mixes the rows of a batch: one row changed another's logits; look for a missing batch_first"
    if differs(logits[:, :half], logits_of(model, later, vocab_size)[:, :half]):
        return "is not causal: changing later tokens changed earlier logits; look for a missing mask"
    return None


def window_losses(model: nn.Module, windows: Tensor, vocab_size: int) -> Tensor:
    """The mean loss in each of [windows, tokens + 1]."""
    losses = [
        F.cross_entropy(
            logits_of(model, part[:, :-1].contiguous(), vocab_size).mT, part[:, 1:], reduction="none"
        )
        for part in windows.split(16)
    ]
    return torch.cat(losses).mean(1)

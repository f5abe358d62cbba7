"""Calls the author's model, whatever it returns, and checks that it is a language model."""

import bisect
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gptserve_model.errors import ModelError
from gptserve_model.importing.verifying.comparing import Reference, centred

TARGETS = re.compile(r"targets?|labels?|y|yb")
LEAK = 1e-4  # a change in logits, relative to their spread, that rounding cannot cause
MASK = re.compile(r"((src|tgt|attn|causal)_)?mask")
MASKS = (None, (0.0, -torch.inf), (True, False), (False, True))  # the values for seen and hidden tokens
MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
MOST_LOGITS = 2**26  # 256 MB, which holds all of GPT-2's for its whole context
# A class that gives only the last position's logits is run at this many lengths, or more if they are short.
SEPARATE_RUNS, SEPARATE_TOKENS = 16, 2**16
EARLY_TOKENS = 16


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


class NarrowHead(TorchFunctionMode):
    """While it is open, a product with a matrix of the vocabulary's size gives only some of its columns."""

    def __init__(self, vocab_size: int, columns: Tensor) -> None:
        super().__init__()
        self._vocab_size, self._columns = vocab_size, columns

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and len(args[1]) == self._vocab_size:
            args = (args[0], *(None if part is None else part[self._columns] for part in args[1:]))
        elif func in MATMULS and len(args) == 2 and args[1].shape[1:] == (self._vocab_size,):
            args = (args[0], args[1][:, self._columns])
        return func(*args, **(kwargs or {}))


def logits_of(model: nn.Module, ids: Tensor, convention: Convention) -> Tensor:
    """[rows, tokens, vocabulary]."""
    return _logits_at(model, ids, convention, torch.arange(ids.shape[1]))[0]


@torch.no_grad()
def _logits_at(
    model: nn.Module, ids: Tensor, convention: Convention, fewest: Tensor
) -> tuple[Tensor, Tensor]:
    """Logits and their positions: all, or only `fewest` if each position takes a run of its own."""
    vocab_size, dtype = convention.vocab_size, next(model.parameters()).dtype
    others = list(inspect.signature(model.forward).parameters.values())[1:]
    required = [p for p in others if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]

    def call(part: Tensor, with_targets: bool = False) -> Tensor | None:
        mask = convention.mask_for(part.shape[1], dtype)
        part = part.T.contiguous() if convention.time_first else part
        targets = part % vocab_size  # which is smaller than the ids under a narrow head
        arguments = {p.name: targets if TARGETS.fullmatch(p.name) else None for p in required}
        arguments |= {p.name: mask for p in required if MASK.fullmatch(p.name)}
        arguments |= {p.name: targets for p in others if with_targets and TARGETS.fullmatch(p.name)}
        outputs = _tensors_in(model(part, **arguments))
        return next((t for t in outputs if t.ndim in (2, 3) and t.shape[-1] == vocab_size), None)

    logits = call(ids)
    if logits is None:
        raise ModelError(f"{type(model).__name__}.forward returns nothing that ends in {vocab_size} logits")
    if logits.numel() == len(ids) * vocab_size:  # the last position only, unless it is asked for a loss
        logits = call(ids, with_targets=True)
        if logits is None or logits.numel() == len(ids) * vocab_size:
            lasts: list[Any] = [call(ids[:, : last + 1].contiguous()) for last in fewest.tolist()]
            return torch.stack([last.reshape(len(ids), vocab_size).clone() for last in lasts], dim=1), fewest
    if convention.time_first:
        return logits.reshape(*ids.T.shape, vocab_size).transpose(0, 1), torch.arange(ids.shape[1])
    return logits.reshape(*ids.shape, vocab_size), torch.arange(ids.shape[1])


def gives_all_positions(model: nn.Module, ids: Tensor, convention: Convention) -> bool:
    """Whether one run gives the logits of every position, and not only of the last."""
    return len(_logits_at(model, ids, convention, fewest=torch.tensor([0]))[1]) == ids.shape[1]


def long_reference(model: nn.Module, ids: Tensor, convention: Convention) -> Reference:
    """The logits of one long row. If they are too many to hold, those of ids from all through the vocabulary.

    Those are far more than the model's width, so they show any change in what its head is given.
    """
    length, vocab_size = ids.shape[1], convention.vocab_size
    fewest = _spread(length, max(SEPARATE_RUNS, SEPARATE_TOKENS // length))
    columns = _spread(vocab_size, MOST_LOGITS // length)
    if len(columns) < vocab_size:
        narrow, start = replace(convention, vocab_size=len(columns)), ids[:, :16].contiguous()
        usual = logits_of(model, start, convention)[..., columns]
        # This fails if the class reshapes by its vocabulary's size, and then it has to make all the logits.
        with suppress(Exception), NarrowHead(vocab_size, columns):
            if not differs(centred(usual), centred(logits_of(model, start, narrow))):
                return Reference(ids, *_logits_at(model, ids, narrow, fewest), columns)
    logits, positions = _logits_at(model, ids, convention, fewest)
    return Reference(ids, logits[..., columns] if len(columns) < vocab_size else logits, positions, columns)


def length_limit(model: nn.Module, whole: Reference, convention: Convention) -> int | None:
    """The longest input that leaves the first tokens' logits alone, if the whole one does not."""
    if len(whole.positions) < whole.length:
        return None  # each position had a run of its own length
    usual = logits_of(model, whole.ids[:, :EARLY_TOKENS].contiguous(), convention)

    def has_changed(reference: Reference) -> bool:
        early = reference.logits[:, :EARLY_TOKENS]
        return differs(centred(usual[..., reference.columns]), centred(early))

    def changes_at(length: int) -> bool:
        return has_changed(long_reference(model, whole.ids[:, :length].contiguous(), convention))

    if not has_changed(whole):
        return None
    return bisect.bisect_left(range(whole.length), True, lo=EARLY_TOKENS + 1, key=changes_at) - 1


def _spread(size: int, count: int) -> Tensor:
    """At most `count` indices below `size`, evenly spaced, with the first and the last."""
    return torch.linspace(0, size - 1, min(count, size), dtype=torch.float64).round().long()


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

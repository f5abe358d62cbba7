"""Finds how to call a module, by trying the usual conventions until one passes the check for faults."""

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor, nn

from gptserve_model.errors import ModelError
from gptserve_model.importing.modules.blame import described, explained
from gptserve_model.importing.modules.calling import (
    MASK,
    POSITIONS,
    TARGETS,
    Call,
    Caller,
    Convention,
    Layout,
    Mask,
    NoLogits,
    Positions,
    Reading,
    arguments_of,
    is_from_transformers,
)
from gptserve_model.importing.modules.faults import RESHAPED_LEAK, Fault, differs, fault_of
from gptserve_model.language_module import LanguageModule

PROBE_TOKENS = 23  # It is prime, so a module that needs a multiple of some length shows that at once.
LAST_ONLY_PROBE_TOKENS = 7  # Each position takes a pass.
CAUSAL_VALUES = ((0.0, -math.inf), (True, False), (False, True))
MASKS = (*(Mask(seen, hidden, rank) for rank in (2, 3, 4) for seen, hidden in CAUSAL_VALUES), Mask(1, None))
# A module is called row by row only if it cannot take a batch, never because it mixes the rows of one.
LAYOUTS: tuple[tuple[Layout, ...], ...] = (("batch first", "time first"), ("one row", "flat"))


class CannotCall(ModelError):
    """A module that gives logits in none of the conventions."""


@dataclass(frozen=True)
class Found:
    """A way to call a module that passed the check."""

    caller: Caller
    vocab_size: int

    def language_module(self, context: int) -> LanguageModule:
        last = self.caller.last if self.caller.convention.reading == "last" else None
        return LanguageModule(self.caller.module, self.caller, self.vocab_size, context, last)


def random_ids(vocab_size: int, rows: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab_size, (rows, length), generator=generator, device="cpu")


def find_convention(module: nn.Module, context: int, call: Call | None = None) -> Found:
    """Raises the fault of the plainest convention that runs, or its error if none does."""
    name, errors = type(module).__name__, list[Exception]()
    for layouts, multiple in itertools.product(LAYOUTS, (1, context)):
        faults: list[tuple[Found, Fault]] = []
        for convention in _conventions(module, layouts, multiple, call):
            try:
                found = _with_reading(module, convention, context, call)
                fault = fault_of(found.caller, _probe(found, context), found.vocab_size)
            except Exception as error:  # The author's code can raise anything.
                errors.append(error)
                continue
            if not fault:
                return _with_least_padding(found, context, call)
            faults.append((found, fault))
        if faults:
            found, fault = faults[0]
            raise ModelError(
                explained(found.caller, found.vocab_size, _probe(found, context).shape[1], fault)
            )
    raise CannotCall(
        f"{name} gives no logits for a batch of token ids: {described(errors[0])}. "
        + ("`call` must" if call else "Say how to get them with call=lambda module, ids: ..., which must")
        + " take [batch, tokens] ids to [batch, tokens, vocabulary] logits"
    ) from errors[0]


def _probe(found: Found, context: int) -> Tensor:
    length = LAST_ONLY_PROBE_TOKENS if found.caller.convention.reading == "last" else PROBE_TOKENS
    return random_ids(found.vocab_size, 2, min(length, context))


def _conventions(
    module: nn.Module, layouts: tuple[Layout, ...], multiple: int, call: Call | None
) -> Iterator[Convention]:
    # transformers makes its own masks, and giving one to BERT would pass it off as causal.
    is_known = call is not None or is_from_transformers(module)
    names = [] if is_known else list(arguments_of(module))
    masks = (None, *MASKS) if any(map(MASK.fullmatch, names)) else (None,)
    ways: tuple[Positions, ...] = get_args(Positions)
    for positions, mask in itertools.product(
        ways if any(map(POSITIONS.fullmatch, names)) else ways[:1], masks
    ):
        for layout in layouts[:1] if is_known else layouts:
            yield Convention(layout, mask=mask, positions=positions, length_multiple=multiple)


def _with_reading(module: nn.Module, convention: Convention, context: int, call: Call | None) -> Found:
    """The first way to read the logits of all positions that agrees with what the module itself returns."""
    ids = random_ids(2, 2, min(LAST_ONLY_PROBE_TOKENS, context))  # Any vocabulary has the ids 0 and 1.
    errors: list[Exception] = []

    def attempt(reading: Reading, targets: bool) -> tuple[Caller, Tensor] | None:
        caller = Caller(module, replace(convention, reading=reading, targets=targets), call)
        try:
            return caller, caller(ids).clone()
        except Exception as error:  # The author's code can raise anything.
            errors.append(error)
            return None

    returned = attempt("output", targets=False)
    if not returned:
        takes_targets = not call and any(TARGETS.fullmatch(name) for name in arguments_of(module))
        if convention.length_multiple == 1:
            returned = attempt("last", targets=False)
        if takes_targets and not returned:
            returned = attempt("output", targets=True)
        # Stopping at the loss comes first, because it spares the recorder and the backend the loss itself.
        others: list[tuple[Reading, bool]] = [("loss", takes_targets), ("shifted loss", takes_targets)]
        others += [("output", takes_targets), ("unsliced", False)]
        for other in filter(None, itertools.starmap(attempt, others)):
            if not returned or not differs(_centred(returned[1]), _centred(other[1]), RESHAPED_LEAK / 100):
                returned = other
                break
    if not returned:
        raise errors[0]
    caller, vocab_size = returned[0], returned[1].shape[-1]
    try:
        caller(ids + (vocab_size - 2))
    except IndexError as error:
        raise NoLogits(f"it gives {vocab_size} logits, but cannot read the id {vocab_size - 1}") from error
    return Found(caller, vocab_size)


def _centred(logits: Tensor) -> Tensor:
    """A module may return log-probabilities, and give its loss the logits."""
    return logits.log_softmax(-1)


def _with_least_padding(found: Found, context: int, call: Call | None) -> Found:
    """Some modules need a multiple of their chunk's length, and some need more than one token."""
    caller, ids = found.caller, _probe(found, context)[:1]
    if caller.convention.reading == "last":
        return found
    is_padded = caller.convention.length_multiple > 1
    expected = caller(ids).clone()
    for multiple in (size for size in range(1, context + 1) if context % size == 0):
        trial = Caller(caller.module, replace(caller.convention, length_multiple=multiple), call)
        lengths = (1, 2, ids.shape[1]) if is_padded or multiple > 1 else (1, 2)
        with suppress(Exception):  # The author's code can raise anything.
            if not any(differs(expected[:, :n], trial(ids[:, :n]), RESHAPED_LEAK) for n in lengths):
                return Found(trial, found.vocab_size)
    raise CannotCall(f"{type(caller.module).__name__} gives no logits for a single row of ids")

"""Finds a module's context where the module itself proves it, and checks that it can run a stated one."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gptserve_model.errors import ModelError
from gptserve_model.importing.modules.blame import described, explained
from gptserve_model.importing.modules.calling import Call, is_from_transformers
from gptserve_model.importing.modules.conventions import (
    PROBE_TOKENS,
    CannotCall,
    Found,
    find_convention,
    random_ids,
)
from gptserve_model.importing.modules.faults import lookahead_of

# A whole context is run only within these limits, which keep the check to about a second on two cores and
# to 256 MB of logits. The work is counted in parameters times tokens.
MOST_WORK, MOST_LOGITS, MOST_TOKENS = 2**34, 2**26, 2048
SLICED_LENGTHS = (5, 7)  # A slice that has both of these lengths follows the input.
PRODUCTS = (F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.addmm, torch.einsum, torch.lstm)


def shown_context(module: nn.Module, call: Call | None) -> int:
    """The length of its learned table of positions, or what a transformers config says.

    Nothing else is proof. Masks, rotary tables and sinusoids are often made longer than any training text.
    """
    if length := _configured_context(module):
        return length
    learned = [
        part for part in module.modules() if isinstance(part, nn.Embedding) and part.weight.requires_grad
    ]
    with suppress(CannotCall):
        if len(learned) > 1:
            length = min(PROBE_TOKENS, *(table.num_embeddings for table in learned))
            found = find_convention(module, length, call)
            with _PositionTables(length) as seen:
                found.caller.last(torch.zeros(1, length, dtype=torch.long, device="cpu"))
            sizes = {len(table.weight) for table in learned if id(table.weight) in seen.tables}
            if len(sizes) == 1:
                return sizes.pop()
        if length := _sliced_table_length(module, call):
            return length
    raise ModelError(
        f"{type(module).__name__} does not show its context. "
        "Give context=N, the number of tokens that it was trained to see at once"
    )


def check_context(found: Found, context: int) -> None:
    """Raises `ModelError` if it cannot take that many tokens, or looks ahead only in a long input.

    A large model is run as far as its first matrix product, by when most have looked their positions up.
    """
    caller, module = found.caller, found.caller.module
    work = context * sum(parameter.numel() for parameter in module.parameters())
    is_cheap = work <= MOST_WORK and context * found.vocab_size <= MOST_LOGITS and context <= MOST_TOKENS
    if not is_cheap and context <= (_configured_context(module) or 0):
        return
    fault = None
    try:
        ids = random_ids(found.vocab_size, 1, context)
        if not is_cheap:
            with suppress(_ProductReached), _StopAtProduct():
                caller.last(ids)
        elif caller.convention.reading == "last":
            caller.last(ids)
        elif context > PROBE_TOKENS:
            fault = lookahead_of(caller, ids, caller(ids).clone(), found.vocab_size, [context - 1])
    except Exception as error:  # The author's code can raise anything.
        raise ModelError(
            f"{type(module).__name__} cannot run a context of {context:,} tokens: {described(error)}. "
            "Give the length that it was trained with as the context"
        ) from error
    if fault:
        raise ModelError(explained(caller, found.vocab_size, context, fault))


def _configured_context(module: nn.Module) -> int | None:
    config: Any = getattr(module, "config", None)
    if config is None or not is_from_transformers(module):
        return None
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else None


def _sliced_table_length(module: nn.Module, call: Call | None) -> int | None:
    """The length of a parameter from which forward cuts one row for each token."""
    found, sizes = find_convention(module, max(SLICED_LENGTHS), call), []
    for length in SLICED_LENGTHS:
        with _Slices(length) as seen:
            found.caller.last(torch.zeros(1, length, dtype=torch.long, device="cpu"))
        sizes.append(seen.sizes)
    common = set.intersection(*sizes)
    return common.pop() if len(common) == 1 else None


class _Slices(TorchFunctionMode):
    """Notes the sizes of the axes of parameters that are cut to a given length."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length
        self.sizes: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__getitem__ and isinstance(args[0], nn.Parameter) and args[0].requires_grad:
            cut = [pair for pair in zip(args[0].shape, result.shape, strict=False) if pair[0] != pair[1]]
            if args[0].ndim == result.ndim > 1 and len(cut) == 1 and cut[0][1] == self._length:
                self.sizes.add(cut[0][0])
        return result


class _PositionTables(TorchFunctionMode):
    """Notes the embeddings in which the positions of one row are looked up."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._positions = list(range(length))
        self.tables: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[0].flatten().tolist() == self._positions:
            self.tables.add(id(args[1]))
        return func(*args, **(kwargs or {}))


class _ProductReached(BaseException):
    """Ends a forward pass before its cost begins. The author's `except Exception` must not swallow it."""


class _StopAtProduct(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS or func is F.multi_head_attention_forward:
            raise _ProductReached
        return func(*args, **(kwargs or {}))

"""Lets `flex_attention` be traced, by calling its `score_mod` and `mask_mod` once on whole tensors."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


@contextmanager
def plain_flex_attention() -> Iterator[None]:
    """torch has no hook for this, since the operation is only ever reached through its compiler."""
    flex = sys.modules.get("torch.nn.attention.flex_attention")
    with ExitStack() as stack:
        if flex is not None:
            stack.enter_context(patch.object(flex, "flex_attention_hop", _attend))
            stack.enter_context(patch.object(flex, "create_mask", _mask))
            stack.enter_context(patch.object(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True))
        yield


def _indices(*sizes: int) -> list[Tensor]:
    """The batch, head, query and key of each score."""
    return [torch.arange(size).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes)]


def _mask(mask_mod: Callable[..., Tensor], *sizes: Any, **_: Any) -> Tensor:
    shape = [size or 1 for size in sizes[:4]]
    return mask_mod(*_indices(*shape)).expand(shape)


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the logarithm of each row's sum and its maximum, both to base 2."""
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = queries @ keys.mT * scale
    indices = _indices(*scores.shape)
    scores = torch.where(block_mask[-1](*indices), score_mod(scores, *indices), -math.inf)
    return scores.softmax(-1) @ values, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)

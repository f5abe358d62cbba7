"""Computes in float32 behind tensors that a module takes for half precision."""

from collections.abc import Sequence
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload

from gptserve_model.importing.recording.tracing.values import mapped

HALF_PRECISIONS = (torch.bfloat16, torch.float16)


class Widening:
    """Every tensor keeps the dtype that its author expects, and has its unrounded elements here.

    Handing the module float32 tensors would not do. It would then skip casts such as `cos.to(x.dtype)`,
    whose rounding the model was trained on, and which the graph's tables have.
    """

    def __init__(self) -> None:
        self._exact: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()

    def exact(self, x: Tensor) -> Tensor:
        """The tensor in at least float32. Views share a storage, and so find the same elements."""
        if x.dtype not in HALF_PRECISIONS:
            return x
        held = self._exact.get(x.untyped_storage())
        return x.float() if held is None else held.as_strided(x.shape, x.stride(), x.storage_offset())

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        floats = [x for x in tensors_in((args, kwargs)) if x.is_floating_point()]
        wanted = kwargs.get("dtype")
        if wanted not in HALF_PRECISIONS and all(x.dtype not in HALF_PRECISIONS for x in floats):
            return op(*args, **kwargs)
        target = kwargs.get("out", args[0]) if op._schema.is_mutable else None
        is_half = isinstance(target, Tensor) and target.dtype in HALF_PRECISIONS
        if is_half and isinstance(target, Tensor) and target.untyped_storage() not in self._exact:
            self._exact[target.untyped_storage()] = target.new_empty(0).set_(target.untyped_storage()).float()
        wide_args, wide_kwargs = mapped(Tensor, self.exact, (args, kwargs))
        result = op(
            *wide_args, **wide_kwargs | ({"dtype": torch.float32} if wanted in HALF_PRECISIONS else {})
        )
        if isinstance(target, Tensor):
            return target.copy_(result) if is_half else result
        # A tensor with no axes does not widen those that have some.
        deciding = [x for x in floats if x.ndim] or floats
        dtype = wanted or reduce(torch.promote_types, (x.dtype for x in deciding))
        return mapped(Tensor, lambda x: self._rounded(x, dtype), result)

    def _rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in HALF_PRECISIONS or x.dtype != torch.float32:
            return x
        rounded = x.to(dtype)
        self._exact[rounded.untyped_storage()] = torch.empty_like(rounded, dtype=x.dtype).copy_(x)
        return rounded


def tensors_in(values: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    mapped(Tensor, tensors.append, values)
    return tensors

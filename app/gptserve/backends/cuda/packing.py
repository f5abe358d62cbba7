"""A program's tensors moved to the device, in the order and precision that the kernels read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gptserve.backends.lowering.program import Lowered, Matmul


class PackedLinear(NamedTuple):
    """A matmul's tensors, with an axis for its experts. A gate's row is followed by the row that it gates."""

    weight: Tensor  # [experts, outputs, inputs]
    bias: Tensor | None  # [experts, outputs]
    transposed: bool  # Each matrix lies in memory as [inputs, outputs].


class PackedWeights:
    """Copies of all of a program's tensors. A table that is also a matrix is held once."""

    def __init__(self, lowered: Lowered, device: torch.device, precision: torch.dtype) -> None:
        self.tensors: dict[str, Tensor] = {}  # These have their rows in the program's order, and any strides.
        self.read_back: dict[str, Tensor | Callable[[], Tensor]] = {}
        self._stacks: dict[tuple[tuple[str, ...], bool], Tensor] = {}
        self._contiguous: dict[str, Tensor] = {}

        def pack(names: tuple[str, ...], gated: bool = False, multiplied: bool = False) -> None:
            if not names or (names, gated) in self._stacks:
                return
            dtype = precision if lowered.roundable.issuperset(names) else torch.float32
            shape = lowered.program.graph.tensors[names[0]].shape
            if multiplied and _is_transposed(dtype):
                stack = torch.empty((len(names), *shape[::-1]), dtype=dtype, device=device).mT
            else:
                stack = torch.empty((len(names), *shape), dtype=dtype, device=device)
            self._stacks[names, gated] = stack
            for name, packed in zip(names, stack, strict=True):
                held = lowered.tensors[name]
                tensor = held if isinstance(held, Tensor) else held()
                if gated:
                    packed.copy_(_regrouped(tensor, (2, -1)))
                    self.read_back[name] = partial(_regrouped, packed, (-1, 2))
                else:
                    self.tensors[name] = self.read_back[name] = packed.copy_(tensor)

        for matmul in lowered.program.instructions:
            if isinstance(matmul, Matmul):
                pack(matmul.matrices, matmul.gated, multiplied=True)
                pack(matmul.biases, matmul.gated)
        for name in lowered.tensors:
            if name not in self.read_back:
                pack((name,))

    def linear(self, matmul: Matmul) -> PackedLinear:
        weight = self._stacks[matmul.matrices, matmul.gated]
        bias = self._stacks.get((matmul.biases, matmul.gated))
        return PackedLinear(weight, bias, _is_transposed(weight.dtype))

    def contiguous(self, name: str) -> Tensor:
        """A tensor in float32 with its rows in one piece. That takes a copy only if it is also a matrix."""
        if name not in self._contiguous:
            self._contiguous[name] = self.tensors[name].float().contiguous()
        return self._contiguous[name]


def _is_transposed(dtype: torch.dtype) -> bool:
    """As [outputs, inputs], every column of a float32 tile would be in the same banks of shared memory."""
    return dtype == torch.float32


def _regrouped(tensor: Tensor, grid: tuple[int, int]) -> Tensor:
    """The rows, written into a grid line by line and read out column by column. It takes no GPU memory."""
    return tensor.cpu().reshape(*grid, *tensor.shape[1:]).transpose(0, 1).reshape(tensor.shape)

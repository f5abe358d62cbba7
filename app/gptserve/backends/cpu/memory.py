"""Memory that kernels refer to by address, and weights laid out in it."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor
from torch.nn import functional as F

from gptserve.backends.cpu.target import LANES, PANEL

ALIGNMENT = 128  # bytes; also the slack after an array, for vector loads that run past its end
SLAB = 64 << 20


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


class Arena:
    """Zeroed, aligned arrays that live as long as the arena. A page costs nothing until it is touched."""

    def __init__(self) -> None:
        self._slabs: list[mmap.mmap] = []
        self._used = 0

    def zeros(self, count: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        size = round_up(count * np.dtype(dtype).itemsize, ALIGNMENT) + ALIGNMENT
        if not self._slabs or self._used + size > len(self._slabs[-1]):
            slab = mmap.mmap(-1, max(size, SLAB), access=mmap.ACCESS_COPY)
            with suppress(AttributeError, OSError):  # Linux only; huge pages make streaming faster
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._slabs.append(slab)
            self._used = 0
        self._used += size
        return np.frombuffer(self._slabs[-1], dtype, count, self._used - size)

    def floats(self, tensor: Tensor) -> int:
        """The address of a flat float32 copy."""
        array = self.zeros(tensor.numel())
        torch.from_numpy(array).copy_(tensor.flatten())
        return address(array)

    def panels(self, matrix: Tensor, paired: bool) -> NDArray[np.int32]:
        """An [outputs, inputs] matrix as [outputs / PANEL, depth, PANEL] words."""
        outputs, depth = round_up(len(matrix), PANEL), depth_of(matrix.shape[1], paired)
        array = self.zeros(outputs * depth, np.int32)
        target = torch.from_numpy(array).view(-1, depth, PANEL)
        step = 16  # panels at a time, so that the conversions stay in cache
        for index, part in enumerate(matrix.split(step * PANEL)):
            part = part.to(torch.bfloat16 if paired else torch.float32)
            part = F.pad(part, (0, part.shape[1] % 2 if paired else 0, 0, -len(part) % PANEL)).contiguous()
            target[index * step : (index + 1) * step] = part.view(torch.int32).view(-1, PANEL, depth).mT
        return array


def from_panels(panels: NDArray[np.int32], shape: torch.Size, paired: bool, gated: bool = False) -> Tensor:
    """The matrix that was packed, after `interleave_gate` if it is `gated`."""
    words = torch.from_numpy(panels).view(-1, depth_of(shape[1], paired), PANEL).mT.contiguous()
    rows = words.view(torch.bfloat16 if paired else torch.float32)[..., : shape[1]]
    if gated:
        return torch.cat([half.flatten(0, 1)[: shape[0] // 2] for half in rows.chunk(2, dim=1)])
    return rows.flatten(0, 1)[: shape[0]]


def depth_of(inputs: int, paired: bool) -> int:
    """The words that `inputs` values take."""
    return -(-inputs // 2) if paired else inputs


def interleave_gate(rows: Tensor) -> Tensor:
    """Reorder [gate; up] so that each panel holds LANES gate rows and the LANES rows they multiply."""
    halves = rows.reshape(2, len(rows) // 2, -1)
    halves = F.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
    return torch.unflatten(halves, 1, (-1, LANES)).transpose(0, 1).flatten(0, 2)

"""Writes records where the kernels can read them."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.cpu.runtime.memory import Arena, address

Fields = Mapping[str, float]
CHUNK_BYTES = 1 << 16


def as_records(dtype: np.dtype[np.void], records: Sequence[Fields]) -> NDArray[np.void]:
    """A field that is left out is zero."""
    zeros = dict.fromkeys(dtype.names or (), 0)
    return np.array([tuple({**zeros, **fields}.values()) for fields in records], dtype)


class RecordWriter:
    """Lays records end to end, so that the kernels read them as one stream."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._free: NDArray[np.uint8] = np.zeros(0, np.uint8)

    def write(self, dtype: np.dtype[np.void], *records: Fields) -> int:
        """Returns the address of the first."""
        data = as_records(dtype, records).view(np.uint8)
        if len(data) > len(self._free):
            self._free = self._arena.zeros(max(len(data), CHUNK_BYTES), np.uint8)
        place, self._free = self._free[: len(data)], self._free[len(data) :]
        place[:] = data
        return address(place)

"""A model as the kernels read it. These are plain arrays, so a start from the cache needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.cpu.layout.records import Format
from gptserve.backends.cpu.runtime.memory import address
from gptserve.backends.lowering.program import Matmul, Program
from gptserve.backends.settings import DtypeName
from gptserve_model.info import ModelInfo

Floats = NDArray[np.float32]


class Linear(NamedTuple):
    """One linear layer, as panels of PANEL output columns."""

    panels: NDArray[np.int32]  # [outputs / PANEL, depth, PANEL] words
    bias: Floats  # It is in the panels' order.
    format: Format
    shape: tuple[int, int]  # outputs, inputs
    gated: bool = False
    smoothing: Floats | None = None  # For integers, this has each input's centre, and 1 / its spread.

    @property
    def is_integer(self) -> bool:
        return self.format >= Format.BYTES

    def fields(self) -> dict[str, int]:
        """The fields of a record that say how its panels are laid out."""
        return {"panels": len(self.panels), "depth": self.panels.shape[1], "format": self.format}


class LookupTable(NamedTuple):
    """A table whose rows are looked up. It is row-major, unless it is rounded or tied to a matrix."""

    words: NDArray[np.int32]  # [rows / panel, depth, panel], where a panel is 1 or PANEL
    shape: tuple[int, int]
    format: Format
    smoothing: Floats | None = None  # This is as in a `Linear`.

    def fields(self) -> dict[str, int]:
        """The fields of a step that reads it."""
        _, depth, panel = self.words.shape
        layout = {"count": self.shape[0], "stride": depth, "panel": panel, "format": self.format}
        return layout | {"table": address(self.words), "smoothing": address(self.smoothing)}


@dataclass(frozen=True)
class Packed:
    """A model's packed weights. All are copies, since its tensors may be mapped from a file that changes."""

    linears: Mapping[Matmul, tuple[Linear, ...]]  # There is one for each expert.
    tables: dict[str, LookupTable]
    floats: dict[str, Floats]  # These are the vectors, the rotary tables and the biases by distance.
    paired: bool  # What may be rounded is no finer than bfloat16, and so is the KV.

    @property
    def panel_bytes(self) -> int:
        return sum(layer.panels.nbytes for layers in self.linears.values() for layer in layers)


@dataclass(frozen=True)
class PackedModel:
    """All that serving a model on this kind of CPU takes. It is what the cache keeps."""

    info: ModelInfo
    parameters: int
    dtype: DtypeName
    program: Program
    weights: Packed
    draft: Packed | None = None  # These are cheaper weights for the same program, if they are worth having.

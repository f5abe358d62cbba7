"""What a forward pass leaves behind: for each tensor, the call that would compute it."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve_model.errors import RecordingError

Indices = NDArray[np.int64]
Shape = tuple[int, ...]
T = TypeVar("T")

LIBRARIES = frozenset({"torch", "gptserve", "gptserve_model", "einops", "contextlib", "functools"})


class Unsupported(Exception):
    """Something that no graph can hold. Whoever knows the operation and its line adds them."""


@dataclass(frozen=True)
class Site:
    """An operation, and the line of the author's code that called it."""

    operation: str
    file: str = "the module"
    line: int = 0

    @classmethod
    def here(cls, operation: str) -> "Site":
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if is_authors(frame):
                return cls(operation, frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return cls(operation)

    def refusal(self, reason: object) -> RecordingError:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return RecordingError(f"no graph can hold `{self.operation}` at {place}: {reason}")


def is_authors(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in LIBRARIES


@dataclass(eq=False, repr=False)
class Source:
    """Row-major elements that never change: those of a real tensor, or the result of a call.

    `function` is one of the primitives, or an aten operation. Tensors among its arguments are `Value`s.
    """

    number: int  # Sources are numbered as they are made, so each comes after its arguments.
    shape: Shape
    dtype: torch.dtype
    site: Site
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    pointwise: bool = False
    from_tokens: bool = False
    from_parameters: bool = False
    computable: bool = True  # It can be evaluated without running any layer of the model.
    tensor: Tensor | None = None  # These are its elements, if they are at hand.
    name: str | None = None  # This is what the author calls it, if it is a parameter or a buffer.
    listed_at: Site | None = None  # Python took its elements here, as numbers of its own.
    stand_in: float = math.nan  # Python gets this for an element that cannot be computed.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def constant(self) -> bool:
        return not (self.from_tokens or self.from_parameters)

    @property
    def operation(self) -> str:
        return "" if self.function is None else self.function.__name__.partition(".")[0]

    @property
    def operands(self) -> list["Value"]:
        return list(values_in((self.args, tuple(self.kwargs.values()))))


@dataclass(frozen=True)
class Value:
    """A tensor as it was at one moment: a strided view of a source."""

    source: Source
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def whole(cls, source: Source) -> "Value":
        return cls(source, source.shape, row_major(source.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it has all of its source's elements, in their order."""
        return self.size == self.source.size and [stride for _, stride in self._axes()] in ([], [1])

    def broadcast(self, shape: Shape) -> "Value":
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(kept)) + tuple(kept))

    def transposed(self) -> "Value":
        """With its last two axes swapped."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def at(self, index: int) -> "Value":
        """One entry of its first axis."""
        return Value(self.source, self.shape[1:], self.strides[1:], self.offset + index * self.strides[0])

    def in_source(self, indices: Indices) -> Indices:
        """Where elements are in the source, given their row-major indices in this view."""
        found = np.full_like(indices, self.offset)
        axes = self._axes()
        for size, stride in reversed(axes[1:]):
            outer = indices // size
            if stride:
                found += (indices - outer * size) * stride
            indices = outer
        return found + indices * axes[0][1] if axes else found

    def _axes(self) -> list[tuple[int, int]]:
        """The size and the stride of each axis, with neighbours merged where one stride serves both."""
        axes: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if axes and axes[-1][1] == size * stride:
                axes[-1] = (axes[-1][0] * size, stride)
            elif size != 1:
                axes.append((size, stride))
        return axes


def row_major(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def values_in(nested: Any) -> Iterator[Value]:
    if isinstance(nested, Value):
        yield nested
    elif isinstance(nested, list | tuple):
        for item in nested:
            yield from values_in(item)


def mapped(kind: type[T], function: Callable[[T], Any], nested: Any) -> Any:
    """Arguments, with the function applied to each that is of one kind."""
    if isinstance(nested, kind):
        return function(nested)
    if isinstance(nested, dict):
        return {key: mapped(kind, function, item) for key, item in nested.items()}
    if isinstance(nested, list | tuple):
        return tuple(mapped(kind, function, item) for item in nested)
    return nested


def reachable(starts: Sequence[Source], through: Callable[[Source], bool]) -> list[Source]:
    """Sources and those that they depend on, in order. Only some sources' arguments are followed."""
    found, stack = set(starts), list(starts)
    while stack:
        source = stack.pop()
        if through(source):
            new = {operand.source for operand in source.operands} - found
            found |= new
            stack += new
    return sorted(found, key=lambda source: source.number)

"""Finds the line of the author's code that raised an error, or that lets one token see another."""

import inspect
import linecache
import math
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gptserve_model.importing.modules.calling import Caller, NoLogits
from gptserve_model.importing.modules.faults import LEAK, Fault
from gptserve_model.importing.recording.tracing.values import is_authors

ROWS = 5  # Few modules have this many of anything else.


def authors_line(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The author's line below our call, as `file:line (code)`. The innermost frame comes first."""
    for frame, number in frames:
        if isinstance(frame.f_locals.get("self"), Caller):
            break
        if is_authors(frame):
            code = linecache.getline(frame.f_code.co_filename, number).strip()
            return f"{frame.f_code.co_filename}:{number}" + (f" (`{code}`)" if code else "")
    return None


def described(error: BaseException) -> str:
    """An error of the author's forward as one line, with the place that raised it."""
    if isinstance(error, NoLogits):
        return str(error)
    line = authors_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    message = str(error).strip().partition("\n")[0]
    return f"it raised {type(error).__name__}{f': {message}' * bool(message)}{f', at {line}' * bool(line)}"


def explained(caller: Caller, vocab_size: int, length: int, fault: Fault) -> str:
    """A refusal that names the cause, and the operation that brings it about if that can be found."""
    place = None
    with suppress(Exception):  # The author's code can raise anything, and the place is only a hint.
        place = _first_at_fault(caller, vocab_size, length, fault)
    message = f"{type(caller.module).__name__} {fault.cause}"
    return f"{message}, first in {place}; {fault.advice}" if place else f"{message}; {fault.advice}"


def _first_at_fault(caller: Caller, vocab_size: int, length: int, fault: Fault) -> str | None:
    """Runs the module twice, and compares the part of each result that should not have changed."""
    rows = 1 if fault.cut else ROWS
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocab_size, (rows, length), generator=generator, device="cpu")
    changed = (ids + 1) % vocab_size
    padded = length + -length % caller.convention.length_multiple
    sizes = (padded, rows) if caller.convention.layout == "time first" else (rows, padded)
    if fault.cut:
        changed[:, : fault.cut] = ids[:, : fault.cut]
        comparison = _Comparison(sizes, padded, slice(fault.cut))
    elif fault.is_between_rows:
        changed[rows // 2] = ids[rows // 2]
        comparison = _Comparison(sizes, rows, slice(rows // 2, rows // 2 + 1))
    else:
        changed = ids
        comparison = _Comparison(sizes, padded, slice(None))
    with comparison:
        caller(ids)
        comparison.compare_from_now()
        caller(changed)
    return comparison.place


class _Comparison(TorchFunctionMode):
    """Keeps `part` of each axis of `size` in the results of one pass, and compares the next pass with that.

    An axis is known only by its size, which is why the sizes are prime.
    """

    def __init__(self, sizes: tuple[int, int], size: int, part: slice) -> None:
        super().__init__()
        self._sizes, self._size, self._part = sizes, size, part
        self._kept: list[tuple[Any, Tensor]] = []
        self._earlier: Iterator[tuple[Any, Tensor]] | None = None
        self.place: str | None = None

    def compare_from_now(self) -> None:
        self._earlier = iter(self._kept)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        part = self._part_of(result[0] if isinstance(result, tuple) and result else result)
        if self.place or part is None or "empty" in name:
            return result
        if self._earlier is None:
            self._kept.append((func, part.clone()))
            return result
        earlier_func, earlier = next(self._earlier, (None, part))
        is_comparable = earlier_func == func and earlier.shape == part.shape
        if part.isnan().any() or (is_comparable and not torch.allclose(earlier, part, LEAK, LEAK / 100)):
            line = authors_line(traceback.walk_stack(inspect.currentframe()))
            self.place = name.strip("_") + (f" at {line}" if line else "")
        return result

    def _part_of(self, tensor: Any) -> Tensor | None:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or not tensor.ndim:
            return None
        if len(tensor) == math.prod(self._sizes):
            tensor = tensor.unflatten(0, self._sizes)
        if self._size not in tensor.shape:
            return None
        part: Tensor = tensor[
            tuple(self._part if size == self._size else slice(None) for size in tensor.shape)
        ]
        return part

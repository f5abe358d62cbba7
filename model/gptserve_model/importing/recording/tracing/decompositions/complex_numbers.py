"""Complex numbers, as far as rotating by them needs."""

from typing import Any

import torch
from torch import Tensor

from gptserve_model.importing.recording.tracing.decompositions.table import Table
from gptserve_model.importing.recording.tracing.tape import LazyTensor, Tape
from gptserve_model.importing.recording.tracing.values import row_major

TABLE = Table()


@TABLE.of("view_as_complex")
def view_as_complex(tape: Tape, x: Tensor) -> Any:
    """A complex tensor that is no constant keeps a real source, in which each number takes two elements."""
    if tape.source(x).constant:
        return NotImplemented
    shape = x.shape[:-1]
    return LazyTensor.over(tape.lazy(x.clone()).cell, shape, row_major(shape), 0, torch.complex64)


@TABLE.of("view_as_real")
def view_as_real(tape: Tape, z: Tensor) -> Any:
    value = tape.value(z)
    if value.source.dtype.is_complex:
        return NotImplemented
    strides = (*(2 * stride for stride in value.strides), 1)
    return LazyTensor.over(tape.lazy(z).cell, (*z.shape, 2), strides, 2 * value.offset, value.source.dtype)


@TABLE.of("complex")
def complex_(tape: Tape, real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1))


@TABLE.of("mul")
def multiply(tape: Tape, left: Any, right: Any) -> Any:
    pair = left, right
    if not all(isinstance(z, Tensor) and z.is_complex() for z in pair):
        return NotImplemented
    (a, b), (c, d) = (torch.view_as_real(z).unbind(-1) for z in pair)
    return complex_(tape, a * c - b * d, b * c + a * d)

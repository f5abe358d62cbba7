"""Rewrites torch's operations as primitives, views and pointwise operations, each under its aten name.

A decomposition takes the tape and then the operation's own arguments. It may return NotImplemented.
"""

from typing import Any

from gptserve_model.importing.recording.tracing.decompositions import (
    attention,
    complex_numbers,
    copying,
    indexing,
    layers,
    reducing,
    score_sums,
)
from gptserve_model.importing.recording.tracing.tape import Tape

TABLES = tuple(
    part.TABLE for part in (copying, complex_numbers, indexing, attention, score_sums, reducing, layers)
)


def decomposed(tape: Tape, name: str, args: Any, kwargs: dict[str, Any], small_constants: bool) -> Any:
    """The operation's result, or NotImplemented."""
    # Most operations on small constants are simply run. Copying and indexing may give a large result.
    for table in (copying.TABLE, indexing.TABLE) if small_constants else TABLES:
        if name in table and (result := table[name](tape, *args, **kwargs)) is not NotImplemented:
            return result
    return NotImplemented

"""Makes the nodes for a count of the tokens so far that meet a condition, as for positions that skip padding.

Attention whose scores are all zero gives the mean of the flags, and the position turns that into their sum.
"""

import torch

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.operations import Attention, Positions
from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.reader import Reader
from gptserve_model.importing.recording.tracing.rows import Rows
from gptserve_model.importing.recording.tracing.values import Source, Unsupported, Value


def running_count(builder: GraphBuilder, reader: Reader, source: Source) -> Rows:
    """The rows of a cumulative sum. Only flags are summed, because a 16-bit KV cache holds them exactly."""
    flags, axis = source.args[:2]
    is_count = _holds_flags(flags) and flags.shape[axis] == builder.context
    layout = reader.layout([flags]) if is_count else None
    if layout is None or layout.axis != axis % len(flags.shape):
        raise Unsupported("it is a cumulative sum, which over tokens is a recurrence")
    values = builder.select(reader.read(flags, layout))
    zero = builder.apply("mul", builder.slice(values, 0, 1), builder.scalar(0))
    mean = builder.add(Attention((zero, zero, values), heads=1, kv_heads=1, scale=1.0))
    length = builder.apply("add", builder.add(Positions(())), builder.scalar(1))
    return Rows(
        layout, source.shape, builder.features(builder.apply("round", builder.apply("mul", mean, length)))
    )


def _holds_flags(value: Value) -> bool:
    source = value.source
    while source.dtype != torch.bool and source.function is primitives.copy:
        source = source.args[0].source
    return source.dtype == torch.bool

"""Goes between a `Select`'s spans and a list of single features, which is easier to rearrange."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gptserve_model.graph.operations import Select, Span

# One row for each feature: the node that it is from, its index there, and its lag.
Features = NDArray[np.int64]
NODE, INDEX, LAG = range(3)


def features_at(node: ArrayLike, index: ArrayLike, lag: ArrayLike = 0) -> Features:
    return np.stack(np.broadcast_arrays(node, index, lag), axis=-1).astype(np.int64).reshape(-1, 3)


def features_of(select: Select) -> Features:
    parts = [
        features_at(select.inputs[span.input], span.start + span.stride * np.arange(span.count), span.lag)
        for span in select.spans
    ]
    return np.concatenate(parts)


def select_of(features: Features) -> Select:
    """The `Select` of these features, with each span as long as it can be."""
    steps = np.diff(features, axis=0)
    strides = np.where((steps[:, NODE] == 0) & (steps[:, LAG] == 0), steps[:, INDEX], -1)
    # A span goes on for as long as its stride does, so it can end only at these features.
    ends = np.append(np.flatnonzero(np.diff(strides)) + 1, len(strides))
    inputs: dict[int, int] = {}
    spans, first = [], 0
    while first < len(features):
        node, start, lag = features[first].tolist()
        last, stride = first, 1
        if first < len(strides) and strides[first] >= 0:
            last, stride = int(ends[np.searchsorted(ends, first, side="right")]), int(strides[first])
        spans.append(Span(inputs.setdefault(node, len(inputs)), start, last + 1 - first, stride, lag))
        first = last + 1
    return Select(tuple(inputs), tuple(spans))

"""The tensors of the graph: views of the author's own where that is possible, and else computed ones."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.check import MAX_AXES
from gptserve_model.graph.graph import unused_name
from gptserve_model.graph.operations import View
from gptserve_model.importing.recording.tracing.evaluation import evaluate, locate
from gptserve_model.importing.recording.tracing.values import Indices, Source, Value

SPOT_CHECKS = 256  # A matrix is placed by its first row and column, and this many other elements must agree.


class Tensors:
    """Declares tensors to a builder, and keeps their elements."""

    def __init__(self, builder: GraphBuilder, taken: set[str]) -> None:
        self.weights: dict[str, Tensor] = {}
        self._builder = builder
        self._taken = set(taken)
        self._computed: dict[tuple[object, ...], View] = {}

    def matrix(self, value: Value) -> View:
        """A value that depends on no token, with a row for each entry of its first axis."""
        rows, columns = value.shape[0], math.prod(value.shape[1:])
        spots = np.random.default_rng(0).integers(value.size, size=SPOT_CHECKS)
        asked = np.concatenate([np.arange(rows) * columns, np.arange(columns), spots])
        found = only_source(value, asked)
        if found is not None:
            source, indices = found
            starts, steps = indices[:rows], indices[rows : rows + columns] - indices[0]
            regular = np.array_equal(
                indices[rows + columns :], starts[spots // columns] + steps[spots % columns]
            )
            if regular and (view := self.view(source, starts, steps)) is not None:
                return view
        return self.computed("matrix", evaluate(value).reshape(rows, columns), value.source.from_parameters)

    def vector(self, value: Value) -> View:
        found = only_source(value, np.arange(value.size))
        view = found and self.view(*found)
        return view or self.computed("vector", evaluate(value).flatten(), value.source.from_parameters)

    def view(self, source: Source, starts: Indices, steps: Indices | None = None) -> View | None:
        """The vector at `starts` in one of the author's tensors, or the matrix at `starts[i] + steps[j]`."""
        axes, last = _strided(starts), [] if steps is None else _strided(steps)
        if source.name is None or source.tensor is None or not source.dtype.is_floating_point:
            return None
        if axes is None or last is None or len(last) > 1 or len(axes) >= MAX_AXES:
            return None
        shape, strides = zip(*axes, *last, strict=True)
        view = View(source.name, shape, strides, int(starts[0]))
        if view.size > source.size:
            return None
        self._builder.declare(source.name, source.shape, source.from_parameters)
        self.weights[source.name] = source.tensor.float()
        return view

    def computed(self, kind: str, tensor: Tensor, trainable: bool) -> View:
        """A tensor under a new name. Equal ones are held once."""
        tensor = tensor.to(torch.float32).contiguous()
        key = (tensor.shape, trainable, hashlib.sha256(tensor.numpy().data).digest())
        if key not in self._computed:
            name = unused_name(f"{kind} {len(self._computed)}", self._taken)
            self._taken.add(name)
            self.weights[name] = tensor.clone()
            self._computed[key] = self._builder.declare(name, tensor.shape, trainable)
        return self._computed[key]


def only_source(value: Value, indices: Indices) -> tuple[Source, Indices] | None:
    """The source of some elements and their places in it, if they all have the same."""
    places, sources = np.empty_like(indices), set()
    for which, source, found in locate(value, indices):
        places[which] = found
        sources.add(source)
    return (sources.pop(), places) if len(sources) == 1 else None


def _strided(indices: Indices) -> list[tuple[int, int]] | None:
    """The sizes and strides of axes that go through these indices in order, if there are any."""
    if len(indices) == 1:
        return [(1, 1)]
    stride = int(indices[1] - indices[0])
    breaks = np.flatnonzero(np.diff(indices) != stride)
    size = int(breaks[0]) + 1 if len(breaks) else len(indices)
    if stride < 0 or len(indices) % size or (np.diff(indices.reshape(-1, size)) != stride).any():
        return None
    outer = [] if size == len(indices) else _strided(indices[::size])
    return None if outer is None else [*outer, (size, stride)]

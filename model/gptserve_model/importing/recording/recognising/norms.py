"""Finds LayerNorms and RMSNorms that were written by hand, by running them on probes."""

import torch
from torch import Tensor

from gptserve_model.graph import functions
from gptserve_model.graph.check import FLOAT32_LIMIT, FLOAT32_TINY
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import (
    Constant,
    Elementwise,
    Node,
    Norm,
    Reduce,
    Select,
    reads_other_tokens,
)
from gptserve_model.importing.recording.recognising.rewriting import Pass, same_values
from gptserve_model.weights import Weights

MAX_SOURCES = 8  # A norm's input is at most a few steps behind the last value that all of it goes through.
# At the first scale only epsilon counts, and at the last it does not. Those between tell its place: inside
# the root, outside it, or as a floor. `F.normalize` has a floor of 1e-12, which nothing between can see.
VANISHING, OVERWHELMING = 1e-30, 1e15
SCALES = (1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1, 1e2, 1e4)


class FindNorms(Pass):
    """Each becomes a `Norm` with no gain, times a number and times any gain that was inside the formula."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        super().__init__(graph, weights)
        self._vectors: set[int] = set()  # These follow from constants alone.
        # For a node, the earlier ones that it is a function of, each with the size of the sums between them.
        self._sources: dict[int, dict[int, int]] = {}

    def rewrite(self, node: Node, origin: int) -> int:
        index = self.add(node)
        node = self.nodes[index]
        if isinstance(node, Constant):
            self._vectors.add(index)
        if not isinstance(node, Elementwise | Reduce | Select) or reads_other_tokens(node):
            return index
        varying = [x for x in node.inputs if x not in self._vectors and self.number(x) is None]
        if not varying:
            self._vectors.add(index)
            return index
        operands = [self._sources.get(x, {}) | {x: 0} for x in varying]
        size = node.size if isinstance(node, Reduce) else 0
        self._sources[index] = {
            source: max(size, *(operand[source] for operand in operands))
            for source in sorted(set.intersection(*map(set, operands)), reverse=True)[:MAX_SOURCES]
        }
        if isinstance(node, Elementwise) and node.function in ("mul", "div") and len(varying) == 2:
            return self._as_norm(index)
        return index

    def _as_norm(self, index: int) -> int:
        width = self.widths[index]
        matches = (
            self._match(index, source, size)
            for source, size in self._sources[index].items()
            if size > 1 and self.widths[source] == width and width % size == 0
        )
        found = [match for match in matches if match]
        if not found:
            return index
        # A LayerNorm is also an RMSNorm of a nearer node, from which the mean has been taken.
        norm, factor, gains = max(found, key=lambda match: match[0].centred)
        result = self.add(norm)
        for gain in gains:
            result = self.apply("mul", result, gain)
        return self.scale(result, factor)

    def _match(self, index: int, source: int, size: int) -> tuple[Norm, float, list[int]] | None:
        """The norm of `source` that gives the node, with the number and the vectors that multiply it."""
        width = self.widths[index]
        region = self.region(index, lambda x: x == source or x in self._vectors)
        gains = [x for x in region if x in self._vectors]
        if any(width % self.widths[gain] for gain in gains):
            return None
        scales = torch.tensor([VANISHING, *SCALES, OVERWHELMING], dtype=torch.float64)[:, None]
        x = (self.noise(len(scales), width) + 0.5) * scales
        given = {gain: 1 + self.noise(len(x), self.widths[gain]).abs() for gain in gains}
        y = self.evaluate(index, given | {source: x}, len(x))
        for values in given.values():
            y = functions.elementwise("div", [y, values])
        for centred in (False, True):
            if fit := _fit(Norm((source,), size, centred, 0.0), x, y):
                return *fit, gains
        return None


def _fit(bare: Norm, x: Tensor, y: Tensor) -> tuple[Norm, float] | None:
    """Read the factor off the largest probe and epsilon off the smallest, and test both on the others."""
    unit = functions.norm(bare, x[-1], None, None)
    factor = (y[-1] @ unit / (unit @ unit)).item()
    groups = x[0].view(-1, bare.size)
    deviations = groups - groups.mean(-1, keepdim=True) if bare.centred else groups
    eps = (factor * deviations.norm() / y[0].norm()).square().item()
    if not eps < FLOAT32_LIMIT or factor == 0:
        return None
    # Twelve digits give back the number that the author typed.
    norm = Norm(bare.inputs, bare.size, bare.centred, float(f"{eps:.12g}") if eps > FLOAT32_TINY else 0.0)
    expected = functions.norm(norm, x[1:], None, None)
    fits = same_values(y[1:] / factor, expected, expected.abs().amax(-1, keepdim=True))
    return (norm, float(f"{factor:.12g}")) if fits else None

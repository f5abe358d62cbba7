"""Runs the gates of a mixture on made-up choices of experts, to learn what they do."""

import math

import torch
from torch import Tensor

from gptserve_model.graph.operations import Gather, Positions, Route, reads_other_tokens
from gptserve_model.importing.recording.recognising.rewriting import ROUNDING, Pass

MIN_PROBES = 256
MAX_CANDIDATES = 32
EXTREME_SPREAD = 6  # Extreme probes then lie between about 1e-8 and 1e8, on both sides of any threshold.


class GateProbes:
    """`gates` has one feature for each term. All that it reads besides the route is given random values."""

    def __init__(self, graph: Pass, route: int, node: Route, gates: int) -> None:
        self._graph, self._route, self._experts = graph, route, node.size
        # Each random order is used in all its rotations, so that every expert is tried in every place.
        rounds = range(MIN_PROBES // node.size + 1)
        orders = torch.stack([torch.randperm(node.size, generator=graph.generator) for _ in rounds])
        places = (torch.arange(node.size)[:, None] + torch.arange(node.count)) % node.size
        # The choices come twice: with usual values, and with extreme ones that show a rare threshold or cap.
        self._chosen = orders[:, places].flatten(0, 1).repeat(2, 1)
        self._usual = len(self._chosen) // 2
        self._given = {route: self._chosen.double()}
        routed = {route}
        self._region = graph.region(gates, lambda x: x <= route and not graph.is_fixed(x))
        for index in self._region:
            if not routed.isdisjoint(graph.nodes[index].inputs):
                routed.add(index)
        free = {x for x in self._region if x not in routed and not graph.is_fixed(x)}
        free |= {x for x in self._region if isinstance(graph.nodes[x], Positions)}
        free |= {x for x in self._region if reads_other_tokens(graph.nodes[x])}
        self._region = graph.region(gates, lambda x: x in free or x == route)
        for index in free.intersection(self._region):
            # Scores are usually probabilities, of which an author may take a root or a logarithm.
            usual, sizes, signs = graph.noise(3, self._usual, graph.widths[index])
            self._given[index] = torch.cat([usual.exp(), (EXTREME_SPREAD * sizes).exp() * signs.sign()])
        self._gates = self._values(gates)

    def owners(self) -> list[int | None]:
        """For each term, the one expert without which its gate is zero, if there is one."""
        is_chosen = torch.zeros(len(self._chosen), self._experts).scatter(1, self._chosen, 1)
        needed = (self._gates.nan_to_num(0) != 0).float().T @ (1 - is_chosen) == 0
        return [int(row.nonzero()) if row.sum() == 1 else None for row in needed]

    def weights(self, terms: list[int]) -> int | None:
        """A node with the gates of the chosen experts and no step for each expert, if one is found.

        `terms` has the term of each expert.
        """
        graph, count = self._graph, self._chosen.shape[1]
        gathered = (Gather((x, self._route), self._experts) for x in self._of_width(self._experts))
        candidates = [*self._of_width(count), *map(graph.add, gathered)]
        return self._first_like(self._gates[:, terms].gather(1, self._chosen), candidates)

    def simplest(self, term: int) -> int | None:
        """A term's gate as one of the values that belong to the chosen experts, if it is one."""
        graph, count = self._graph, self._chosen.shape[1]
        candidates = [graph.slice(x, place, 1) for x in self._of_width(count) for place in range(count)]
        return self._first_like(self._gates[:, term, None], candidates)

    def _of_width(self, width: int) -> list[int]:
        """The first few of the nodes that the gates were made from. Steps for each expert come later."""
        return [x for x in self._region if self._graph.widths[x] == width][:MAX_CANDIDATES]

    def _first_like(self, wanted: Tensor, candidates: list[int]) -> int | None:
        """The first candidate that is a multiple of what is wanted, scaled to be equal to it."""
        graph, width = self._graph, wanted.shape[1]
        candidates = [graph.scalar(1), *candidates]
        values = self._values(graph.join([graph.widen(x, width) for x in candidates])).split(width, dim=1)
        for candidate, value in zip(candidates, values, strict=True):
            factor = (wanted / value)[: self._usual].nanmedian().item()
            agrees = torch.isclose(value * factor, wanted, rtol=ROUNDING, atol=0)
            agrees[self._usual :] |= ~wanted[self._usual :].isfinite()
            if 0 < abs(factor) < math.inf and agrees.all():
                return graph.scale(candidate, factor)
        return None

    def _values(self, index: int) -> Tensor:
        return self._graph.evaluate(index, self._given, len(self._chosen)).double()

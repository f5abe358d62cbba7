"""Runs the gates of a mixture on made-up choices of experts, to learn what they do."""

import torch

from gptserve_model.graph.operations import Gather, Positions, Route
from gptserve_model.importing.recording.recognising.rewriting import Pass, same_values

MIN_PROBES = 256


class GateProbes:
    """`gates` has one feature for each term. All that it reads besides the route is given random values."""

    def __init__(self, graph: Pass, route: int, node: Route, gates: int) -> None:
        self._graph, self._route, self._experts = graph, route, node.size
        # Each random order is used in all its rotations, so that every expert is tried in every place.
        rounds = range(MIN_PROBES // node.size + 1)
        orders = torch.stack([torch.randperm(node.size, generator=graph.generator) for _ in rounds])
        places = (torch.arange(node.size)[:, None] + torch.arange(node.count)) % node.size
        self._chosen = orders[:, places].flatten(0, 1)
        self._given = {route: self._chosen.double()}
        routed = {route}
        self._region = graph.region(gates, lambda x: x <= route and not graph.is_fixed(x))
        for index in self._region:
            if not routed.isdisjoint(graph.nodes[index].inputs):
                routed.add(index)
        free = {x for x in self._region if x not in routed and not graph.is_fixed(x)}
        free |= {x for x in self._region if isinstance(graph.nodes[x], Positions)}
        self._region = graph.region(gates, lambda x: x in free or x == route)
        for index in free.intersection(self._region):
            # Scores are usually probabilities, of which an author may take a root or a logarithm.
            self._given[index] = graph.noise(len(self._chosen), graph.widths[index]).mul(2).exp()
        self._gates = self._values(gates)

    def owners(self) -> list[int | None]:
        """For each term, the one expert without which its gate is zero, if there is one."""
        is_chosen = torch.zeros(len(self._chosen), self._experts).scatter(1, self._chosen, 1)
        needed = (self._gates != 0).float().T @ (1 - is_chosen) == 0
        return [int(row.nonzero()) if row.sum() == 1 else None for row in needed]

    def weights(self, terms: list[int]) -> int | None:
        """A node with the gates of the chosen experts, which has no step for each expert, if one is found.

        `terms` has each expert's term. The node is the earliest that the gates were made from, and that fits.
        """
        graph, count = self._graph, self._chosen.shape[1]
        wanted = self._gates[:, terms].gather(1, self._chosen)
        candidates = [graph.scalar(1), *(x for x in self._region if graph.widths[x] == count)]
        candidates += [
            graph.add(Gather((x, self._route), self._experts))
            for x in self._region
            if graph.widths[x] == self._experts
        ]
        values = self._values(graph.join([graph.widen(x, count) for x in candidates])).split(count, dim=1)
        for candidate, value in zip(candidates, values, strict=True):
            ratios = wanted / value
            factor = ratios.median()
            if factor != 0 and same_values(ratios / factor, torch.ones(1)):
                return graph.scale(candidate, factor.item())
        return None

    def _values(self, index: int) -> torch.Tensor:
        return self._graph.evaluate(index, self._given, len(self._chosen)).double()

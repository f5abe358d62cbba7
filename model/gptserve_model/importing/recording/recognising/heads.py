"""Gives attention its usual form: all heads in one node, each KV head once, and the scale as a number."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gptserve_model.graph.check import FLOAT32_LIMIT, FLOAT32_TINY
from gptserve_model.graph.features import INDEX, LAG, NODE, features_of
from gptserve_model.graph.operations import Attention, Elementwise, Node, Norm, Rotary, Select, views_of
from gptserve_model.importing.recording.recognising.rewriting import Pass

MAX_STEPS_AFTER_REPEAT = 6  # Repeated heads may still go through a norm, a gain, a rotation and a scale.


class JoinHeads(Pass):
    """Merges attention nodes that are alike, and that are read only by the select that joins them."""

    def rewrite(self, node: Node, origin: int) -> int:
        if not isinstance(node, Select):
            return self.add(node)
        alike = defaultdict(list)
        for source, index in zip(self.original.nodes[origin].inputs, node.inputs, strict=True):
            layer = self.nodes[index]
            if isinstance(layer, Attention) and self.has_one_reader(source):
                alike[replace(layer, inputs=tuple(self.widths[x] for x in layer.inputs))].append(index)
        groups = {kind: parts for kind, parts in alike.items() if len(parts) > 1 and not views_of(kind)}
        if not groups:
            return self.add(node)
        features = features_of(node)
        for kind, parts in groups.items():
            inputs = tuple(self.join([self.nodes[part].inputs[role] for part in parts]) for role in range(3))
            heads, kv_heads = kind.heads * len(parts), kind.kv_heads * len(parts)
            joined = self.add(replace(kind, inputs=inputs, heads=heads, kv_heads=kv_heads))
            for place, part in enumerate(parts):
                rows = features[:, NODE] == part
                features[rows, NODE] = joined
                features[rows, INDEX] += place * self.widths[part]
        return self.select(features)


class TidyAttention(Pass):
    """Every repeat that is removed here is keys and values that the cache need not hold."""

    def rewrite(self, node: Node, origin: int) -> int:
        if not isinstance(node, Attention):
            return self.add(node)
        return self._with_shared_heads(self._without_reordering(self._with_scale(node)))

    def _with_scale(self, node: Attention) -> Attention:
        (queries, query_factor), (keys, key_factor) = map(self._unscaled, node.inputs[:2])
        scale = node.scale * query_factor * key_factor
        if not FLOAT32_TINY < scale < FLOAT32_LIMIT:
            return node
        return replace(node, inputs=(queries, keys, node.inputs[2]), scale=scale)

    def _unscaled(self, index: int) -> tuple[int, float]:
        """A node as another times a number, which may come before a select or a rotation."""
        node = self.nodes[index]
        if isinstance(node, Select | Rotary):
            inputs, factors = zip(*map(self._unscaled, node.inputs), strict=True)
            if len(set(factors)) == 1 and inputs != node.inputs:
                return self.add(replace(node, inputs=inputs)), factors[0]
        base, factor = self.scaling(index)
        if base == index or not math.isfinite(factor):
            return index, 1.0
        base, inner = self._unscaled(base)
        return base, factor * inner

    def _without_reordering(self, node: Attention) -> Attention:
        """A product is the same in any order, so a reordering within heads that q and k share can go."""
        size = self.widths[node.inputs[0]] // node.heads
        sources, orders = [], []
        for index in node.inputs[:2]:
            features = self.features(index)
            source = int(features[0, NODE])
            if np.ptp(features[:, NODE]) or features[:, LAG].any() or self.widths[source] != len(features):
                return node
            sources.append(source)
            orders.append(features[:, INDEX].reshape(-1, size) - np.arange(0, len(features), size)[:, None])
        order = np.concatenate(orders)
        if (order == order[0]).all() and (np.sort(order[0]) == np.arange(size)).all():
            return replace(node, inputs=(*sources, node.inputs[2]))
        return node

    def _with_shared_heads(self, node: Attention) -> int:
        queries, keys, values = node.inputs
        # The builder makes equal nodes one, so heads that are computed alike get the same indices.
        repeats = defaultdict(list)
        for head in range(node.kv_heads):
            repeats[tuple(self._heads(x, node.kv_heads, np.array([head])) for x in (keys, values))].append(
                head
            )
        count = math.gcd(*map(len, repeats.values()))
        order = np.concatenate(list(repeats.values()))
        in_order = (np.diff(order) > 0).all()
        if count == 1 or (views_of(node) and not in_order):
            return self.add(node)
        shared = (self._heads(x, node.kv_heads, order[::count]) for x in (keys, values))
        queries = queries if in_order else self._heads(queries, node.kv_heads, order)
        attended = self.add(replace(node, inputs=(queries, *shared), kv_heads=node.kv_heads // count))
        return self._heads(attended, node.kv_heads, np.argsort(order))

    def _heads(
        self, index: int, total: int, heads: NDArray[np.int64], steps: int = MAX_STEPS_AFTER_REPEAT
    ) -> int:
        """Some of a node's `total` heads, taken before the steps that treat every head alike."""
        node, width = self.nodes[index], self.widths[index]
        if width == 1 < total:
            return index
        if steps and self._treats_heads_alike(node, total, width // total):
            inputs = tuple(self._heads(x, total, heads, steps - 1) for x in node.inputs)
            return self.add(replace(node, inputs=inputs))
        return self.select(self.features(index).reshape(total, -1, 3)[heads].reshape(-1, 3))

    def _treats_heads_alike(self, node: Node, total: int, size: int) -> bool:
        match node:
            case Rotary():
                return size % node.head_size == 0
            case Norm():
                return size % node.size == 0 and all(view.size == node.size for view in views_of(node))
            case Elementwise():
                return all(self.widths[x] == 1 or self.widths[x] % total == 0 for x in node.inputs)
        return False

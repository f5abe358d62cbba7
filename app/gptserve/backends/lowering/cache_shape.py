"""What the KV pool must hold for each token of a graph."""

from dataclasses import dataclass

from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import Select


@dataclass(frozen=True)
class CacheLayer:
    """One attention layer's keys and values. If it is `sliding`, they are in the pool of sliding blocks."""

    kv_heads: int
    key_size: int
    value_size: int
    sliding: bool

    @property
    def values(self) -> int:
        """The numbers that it holds for one token."""
        return self.kv_heads * (self.key_size + self.value_size)


@dataclass(frozen=True)
class LaggedFeatures:
    """The features of one node that later tokens read, and their `offset` among all such features."""

    start: int
    width: int
    offset: int


@dataclass(frozen=True)
class CacheShape:
    """The layers are in the graph's order. Lagged features are float32, and are in the main pool."""

    layers: tuple[CacheLayer, ...]
    lagged: dict[int, LaggedFeatures]  # The keys are indices of nodes.
    window: int | None  # This is the longest window of a sliding layer.

    @property
    def kv_values(self) -> int:
        """The numbers that all layers hold for one token."""
        return sum(layer.values for layer in self.layers)

    @property
    def lag_width(self) -> int:
        return sum(features.width for features in self.lagged.values())


def cache_shape(graph: Graph) -> CacheShape:
    layers, windows = [], []
    for node in graph.layers.values():
        _, keys, values = (graph.widths[source] // node.kv_heads for source in node.inputs)
        # A longer window would save little memory, and would make the prefix cache miss more often.
        sliding = node.window is not None and node.window <= graph.context // 2
        layers.append(CacheLayer(node.kv_heads, keys, values, sliding))
        if sliding and node.window:
            windows.append(node.window)
    return CacheShape(tuple(layers), _lagged_features(graph), max(windows, default=None))


def _lagged_features(graph: Graph) -> dict[int, LaggedFeatures]:
    ends: dict[int, list[int]] = {}
    for node in graph.nodes:
        if isinstance(node, Select):
            for span in node.spans:
                if span.lag:
                    last = span.start + (span.count - 1) * span.stride
                    ends.setdefault(node.inputs[span.input], []).extend((span.start, last))
    lagged, offset = {}, 0
    for index, features in ends.items():
        lagged[index] = LaggedFeatures(min(features), max(features) + 1 - min(features), offset)
        offset += lagged[index].width
    return lagged

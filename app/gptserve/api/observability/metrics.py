"""The Prometheus metrics, which are read from the engines' snapshots."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gptserve.engine.snapshot import EngineSnapshot, Histogram
from gptserve.hosting.catalog import Catalog

# A metric has a name, a help text and a way to read it from a snapshot.
Reading = tuple[str, str, Callable[[EngineSnapshot], int]]
GAUGES: list[Reading] = [
    ("requests_running", "Sequences in the batch.", lambda e: e.running),
    ("requests_waiting", "Sequences in the queue.", lambda e: e.waiting),
    ("kv_blocks", "Blocks in the KV pool.", lambda e: e.kv_blocks),
    ("kv_blocks_used", "Blocks that running sequences hold.", lambda e: e.kv_blocks_used),
    ("kv_blocks_cached", "Blocks that are kept only for their prefix.", lambda e: e.kv_blocks_cached),
]
COUNTERS: list[Reading] = [
    ("prompt_tokens", "Tokens in prompts.", lambda e: e.statistics.prompt_tokens),
    ("prefix_cache_hit_tokens", "Prompt tokens found in the cache.", lambda e: e.statistics.cached_tokens),
    ("generated_tokens", "Tokens in answers.", lambda e: e.statistics.generated_tokens),
    ("draft_tokens", "Tokens that were guessed ahead.", lambda e: e.tokens_guessed),
    ("draft_tokens_accepted", "Guesses that were right.", lambda e: e.guesses_accepted),
    ("preemptions", "Times that a sequence was paused to make room.", lambda e: e.preemptions),
]
HISTOGRAMS: list[tuple[str, str, Callable[[EngineSnapshot], Histogram]]] = [
    ("batch_size", "Sequences in a step.", lambda e: e.statistics.batch_size),
    ("time_to_first_token_seconds", "From entering the queue.", lambda e: e.statistics.time_to_first_token),
    ("time_between_tokens_seconds", "Within one answer.", lambda e: e.statistics.time_between_tokens),
]


class Metrics(Collector):
    """The engines' figures are read when they are asked for. A model that is reloaded starts from zero."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "gptserve_http_requests", "Requests that have ended.", ["route", "status"], registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        current = [engine.snapshot() for engine in self._catalog.current()]
        with_replaced = [engine.snapshot() for engine in self._catalog.running()]
        yield from _sums_by_model(GaugeMetricFamily, GAUGES, with_replaced)
        yield from _sums_by_model(CounterMetricFamily, COUNTERS, current)
        yield from _histograms(current)


def _sums_by_model(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    readings: list[Reading],
    snapshots: list[EngineSnapshot],
) -> Iterator[Metric]:
    """A model has several engines while requests still run on its earlier weights."""
    for name, meaning, read in readings:
        family = kind(f"gptserve_{name}", meaning, labels=["model"])
        for model in sorted({snapshot.model for snapshot in snapshots}):
            total = sum(read(snapshot) for snapshot in snapshots if snapshot.model == model)
            family.add_metric([model], total)
        yield family


def _histograms(snapshots: list[EngineSnapshot]) -> Iterator[Metric]:
    for name, meaning, read in HISTOGRAMS:
        family = HistogramMetricFamily(f"gptserve_{name}", meaning, labels=["model"])
        for snapshot in snapshots:
            histogram = read(snapshot)
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
            family.add_metric([snapshot.model], buckets, histogram.total)
        yield family

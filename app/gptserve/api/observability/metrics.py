"""`/metrics`, in Prometheus's format."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from fastapi import APIRouter, Request, Response
from prometheus_client import CollectorRegistry, Counter, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from gptserve.engine.snapshot import EngineSnapshot, Histogram
from gptserve.hosting.catalog import Catalog

router = APIRouter()
MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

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
        engines = [engine.snapshot() for engine in self._catalog.current()]
        with_replaced = [engine.snapshot() for engine in self._catalog.running()]
        for kind, readings, counted in (
            (GaugeMetricFamily, GAUGES, with_replaced),
            (CounterMetricFamily, COUNTERS, engines),
        ):
            for name, meaning, read in readings:
                family = kind(f"gptserve_{name}", meaning, labels=["model"])
                for model in sorted({engine.model for engine in counted}):
                    family.add_metric([model], sum(read(one) for one in counted if one.model == model))
                yield family
        for name, meaning, find in HISTOGRAMS:
            histograms = HistogramMetricFamily(f"gptserve_{name}", meaning, labels=["model"])
            for engine in engines:
                one = find(engine)
                bounds = [*(str(float(bound)) for bound in one.bounds), "+Inf"]
                buckets = list(zip(bounds, accumulate(one.counts), strict=True))
                histograms.add_metric([engine.model], buckets, one.total)
            yield histograms


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(http: Request) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(http.app.state.metrics.registry), media_type=MEDIA_TYPE)

"""`/metrics` and `/health`."""

from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest

from gptserve.api.app_state import app_state
from gptserve.engine.snapshot import Status
from gptserve.hosting.catalog import Catalog

router = APIRouter()
PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(http: Request) -> Response:
    """Prometheus metrics."""
    registry = app_state(http.scope).metrics.registry
    return Response(generate_latest(registry), media_type=PROMETHEUS_MEDIA_TYPE)


@dataclass(frozen=True)
class Health:
    """The counts are over all models. The rest describes the default one, or gives the reason for none."""

    status: Literal[Status, "no_model"]
    running: int
    waiting: int
    kv_blocks_used: int
    model: str | None = None
    device: str | None = None
    backend: str | None = None
    dtype: str | None = None
    reason: str | None = None


@router.get("/health", responses={503: {"model": Health}})
async def health(http: Request, response: Response) -> Health:
    """200 only while there is a model, and every engine makes progress."""
    report = _health_of(app_state(http.scope).catalog)
    response.status_code = 200 if report.status == "ok" else 503
    return report


def _health_of(catalog: Catalog) -> Health:
    with_replaced = [engine.snapshot() for engine in catalog.running()]
    current = [engine.snapshot() for engine in catalog.current()]
    counts = (
        sum(snapshot.running for snapshot in with_replaced),
        sum(snapshot.waiting for snapshot in with_replaced),
        sum(snapshot.kv_blocks_used for snapshot in with_replaced),
    )
    if not current:
        return Health("failed" if catalog.failed else "no_model", *counts, reason=catalog.why_empty())
    statuses: list[Status] = ["failed"] if catalog.failed else [snapshot.status for snapshot in current]
    status = next((status for status in statuses if status != "ok"), statuses[0])
    default = current[0]
    return Health(status, *counts, default.model, default.device, default.backend, default.dtype)

"""The FastAPI application around a catalog of running engines."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from fastapi.telemetry import TelemetryConfig
from starlette.exceptions import HTTPException

from gptserve.api.errors import ERROR_RESPONSES, STATUSES, Backoff, error_response
from gptserve.api.intake.body import Holding, use_engine
from gptserve.api.intake.executors import Workrooms
from gptserve.api.middleware.access_log import PROBES, AccessLog
from gptserve.api.middleware.guard import Guard
from gptserve.api.observability import metrics
from gptserve.api.routes import attention, generate, tokens
from gptserve.api.routes import chat as openai_chat
from gptserve.api.routes import completions as openai_completions
from gptserve.api.server.connection import RefuseWhenCrowded
from gptserve.api.settings import ServerSettings
from gptserve.api.streaming.loop_waker import LoopWaker
from gptserve.engine.snapshot import Status
from gptserve.hosting.catalog import Catalog
from gptserve.version import VERSION
from gptserve_model.model import ModelInfo

PLAYGROUND = Path(__file__).with_name("playground")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
NO_TELEMETRY = TelemetryConfig(tracing=False, metrics=False, logs=False)  # a trace holds the query string
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


@dataclass(frozen=True)
class Health:
    """The counts are over all models, and the rest describes the default one."""

    status: Literal[Status, "no_model"]
    running: int
    waiting: int
    kv_blocks_used: int
    model: str | None = None
    device: str | None = None
    backend: str | None = None
    dtype: str | None = None
    reason: str | None = None  # why there is no model


def create_app(catalog: Catalog, settings: ServerSettings) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.loop_waker, app.state.workrooms = LoopWaker(), Workrooms()
        yield
        app.state.workrooms.close()

    app = FastAPI(
        title="gptserve", version=VERSION, lifespan=lifespan, redoc_url=None, telemetry=NO_TELEMETRY
    )
    app.state.catalog, app.state.metrics = catalog, metrics.Metrics(catalog)
    app.state.backoff, app.state.settings = Backoff(), settings
    for module in (generate, openai_completions, openai_chat, tokens, attention, metrics):
        app.include_router(module.router)
    app.add_exception_handler(HTTPException, error_response)
    for kind, _, _ in STATUSES:
        app.add_exception_handler(kind, error_response)

    @app.get("/health", responses={503: {"model": Health}})
    async def health(response: Response) -> Health:
        """200 only while there is a model, and every engine makes progress."""
        report = _health(catalog)
        response.status_code = 200 if report.status == "ok" else 503
        return report

    @app.get("/v1/models", responses=ERROR_RESPONSES)
    async def models() -> dict[str, Any]:
        """The models that are being served. The first is the default."""
        return {"object": "list", "data": [_card(engine.model) for engine in catalog.current()]}

    @app.get("/v1/models/{name:path}", responses=ERROR_RESPONSES)
    async def model(name: str, http: Request) -> dict[str, Any]:
        return _card(use_engine(http, name, any_name=True).model)

    files = {path.name: path for path in PLAYGROUND.iterdir()}

    @app.get("/playground/{name}", include_in_schema=False)
    async def playground_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], media_type=MEDIA_TYPES[files[name].suffix], headers=PAGE_HEADERS)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return await playground_file("index.html")

    # The last one added sees a request first.
    public = frozenset(["/", "/health", *(f"/playground/{name}" for name in files)])
    app.add_middleware(Holding)
    app.add_middleware(RefuseWhenCrowded, PROBES)
    app.add_middleware(Guard, settings, public)
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Retry-After"],
        )
    app.add_middleware(AccessLog, app.state.metrics)
    return app


def _health(catalog: Catalog) -> Health:
    running = [engine.snapshot() for engine in catalog.running()]
    current = [engine.snapshot() for engine in catalog.current()]
    counts = (
        sum(one.running for one in running),
        sum(one.waiting for one in running),
        sum(one.kv_blocks_used for one in running),
    )
    if not current:
        return Health("failed" if catalog.failed else "no_model", *counts, reason=catalog.why_empty())
    statuses: list[Status] = ["failed"] if catalog.failed else [one.status for one in current]
    status = next((status for status in statuses if status != "ok"), statuses[0])
    default = current[0]
    return Health(status, *counts, default.model, default.device, default.backend, default.dtype)


def _card(model: ModelInfo) -> dict[str, Any]:
    sizes = {"context": model.config.context, "layers": model.config.layers, "heads": model.config.heads}
    chat = bool(model.defaults.chat_template)
    return {"id": model.name, "object": "model", "created": 0, "owned_by": "gptserve", "chat": chat, **sizes}

"""Assembles the FastAPI application around a catalog of running engines."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.telemetry import TelemetryConfig
from starlette.exceptions import HTTPException

from gptserve.api.app_state import Application, AppState
from gptserve.api.backoff import Backoff
from gptserve.api.errors import STATUSES, error_response
from gptserve.api.intake.executors import Executors
from gptserve.api.middleware.access_log import AccessLog
from gptserve.api.middleware.guard import Guard
from gptserve.api.middleware.load_shedding import LoadShedding
from gptserve.api.middleware.release import ReleaseResources
from gptserve.api.observability.metrics import Metrics
from gptserve.api.openapi import complete_document
from gptserve.api.routes import ROUTERS, playground
from gptserve.api.settings import ServerSettings
from gptserve.api.streaming.event_stream import keep_events_out_of_the_log
from gptserve.api.streaming.loop_waker import LoopWaker
from gptserve.hosting.catalog import Catalog
from gptserve.version import VERSION

# A trace would hold the query string, and so the prompt of `GET /generate`.
NO_TELEMETRY = TelemetryConfig(tracing=False, metrics=False, logs=False)
PROBE_PATHS = frozenset(["/health", "/metrics"])
# Except for /health, these are the same on every server of a version, so they tell nothing of its models.
PUBLIC_PATHS = frozenset(["/health", "/openapi.json", *playground.PATHS])


def create_app(catalog: Catalog, settings: ServerSettings) -> Application:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        """The state is made here because the loop waker needs the event loop that will serve."""
        with closing(Executors()) as executors:
            app.shared = AppState(catalog, settings, Metrics(catalog), Backoff(), executors, LoopWaker())
            yield

    keep_events_out_of_the_log()
    app = Application(
        title="gptserve",
        version=VERSION,
        lifespan=lifespan,
        docs_url=None,  # FastAPI's own pages load their scripts from another host.
        redoc_url=None,
        telemetry=NO_TELEMETRY,
    )
    complete_document(app, PUBLIC_PATHS if settings.api_key else None)
    for router in ROUTERS:  # `include_router` would add a layer that each request has to pass through.
        app.router.routes += router.routes
    app.add_exception_handler(HTTPException, error_response)
    for kind, _, _ in STATUSES:
        app.add_exception_handler(kind, error_response)

    # The last one added sees a request first.
    app.add_middleware(ReleaseResources)
    app.add_middleware(LoadShedding, exempt_paths=PROBE_PATHS)
    app.add_middleware(Guard, settings, public_paths=PUBLIC_PATHS)
    if settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Request-ID", "Retry-After"],
        )
    app.add_middleware(AccessLog, quiet_paths=PROBE_PATHS)
    return app

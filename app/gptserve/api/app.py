"""The FastAPI application around a running engine."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI, Response
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from gptserve.api import completions, generate
from gptserve.api.errors import STATUSES, error_response
from gptserve.api.reply import Doorbell
from gptserve.engine.engine import Engine, Status
from gptserve.version import VERSION


@dataclass(frozen=True)
class Health:
    status: Status
    model: str
    device: str
    backend: str
    dtype: str
    running: int
    waiting: int
    kv_blocks_used: int


def create_app(engine: Engine) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.doorbell = Doorbell()
        yield

    app = FastAPI(title="gptserve", version=VERSION, lifespan=lifespan, redoc_url=None)
    app.state.engine = engine
    app.include_router(generate.router)
    app.include_router(completions.router)
    app.add_exception_handler(HTTPException, error_response)
    for kind, _, _ in STATUSES:
        app.add_exception_handler(kind, error_response)

    @app.get("/health", responses={503: {"model": Health}})
    async def health(response: Response) -> Health:
        """200 only while the engine makes progress."""
        runner, scheduler, status = engine.runner, engine.scheduler, engine.status
        response.status_code = 200 if status == "ok" else 503
        counts = len(scheduler.running), engine.waiting, scheduler.blocks_used
        return Health(status, engine.model.name, runner.device, runner.backend, runner.dtype, *counts)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("docs")

    return app

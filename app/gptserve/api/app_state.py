"""What all requests to one application share."""

from dataclasses import dataclass

from fastapi import FastAPI
from starlette.types import Scope

from gptserve.api.backoff import Backoff
from gptserve.api.intake.executors import Executors
from gptserve.api.observability.metrics import Metrics
from gptserve.api.settings import ServerSettings
from gptserve.api.streaming.loop_waker import LoopWaker
from gptserve.hosting.catalog import Catalog


@dataclass(frozen=True)
class AppState:
    """The parts that live from the application's start-up to its shutdown."""

    catalog: Catalog
    settings: ServerSettings
    metrics: Metrics
    backoff: Backoff
    executors: Executors
    loop_waker: LoopWaker


class Application(FastAPI):
    """FastAPI with a typed state, since its own `state` takes any attribute of any type."""

    shared: AppState


def app_state(scope: Scope) -> AppState:
    """The state of the application that is handling this request."""
    app: Application = scope["app"]
    return app.shared

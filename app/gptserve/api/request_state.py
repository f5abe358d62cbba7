"""What the connection, the middleware and the route tell each other about one HTTP request."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Literal

from starlette.types import Scope

Outcome = Literal["done", "cancelled", "error"]


@dataclass(frozen=True)
class GenerationSummary:
    """The fields that a generation adds to its request's line in the log."""

    model: str
    prompt_tokens: int
    completion_tokens: int
    outcome: Outcome


@dataclass(slots=True)
class RequestState:
    """One request's state.

    The connection sets `crowded` if the request came while too many connections were busy. `body_bytes` is
    known once the body has been read. `resources` are released when the response has ended. A `Reply` leaves
    its `generation` for the access log.
    """

    body_bytes: int | None = None
    crowded: bool = False
    resources: ExitStack = field(default_factory=ExitStack)
    generation: GenerationSummary | None = None


def request_state(scope: Scope) -> RequestState:
    """Made on first use. The scope is all that ASGI passes between layers, so it carries this one object."""
    state: RequestState | None = scope.get(__name__)
    if state is None:
        state = scope[__name__] = RequestState()
    return state


def request_bytes(scope: Scope) -> int:
    """The size of the body once it has been read, or else of the query."""
    body_bytes = request_state(scope).body_bytes
    return len(scope["query_string"]) if body_bytes is None else body_bytes

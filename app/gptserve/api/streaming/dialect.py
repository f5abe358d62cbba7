"""The shape of one API's output: its whole body, its events, and how its streams end or fail."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from gptserve.api.errors import explain, to_json
from gptserve.engine.results import Completion, Delta
from gptserve_model.errors import GptserveError


class Dialect(ABC):
    """Formats the output of one `Reply`. Bodies and events are objects for `to_json`.

    By default, events have no names, a whole stream ends with [DONE], and a failed one with an error's body.
    """

    TERMINATOR: ClassVar[str] = "data: [DONE]\n\n"

    @abstractmethod
    def whole(self, answers: Sequence[Completion]) -> object:
        """The body of a response that is not streamed, or a `Response` that writes its own."""

    def opening(self) -> list[object]:
        """Events to go before the first deltas."""
        return []

    @abstractmethod
    def events(self, index: int, delta: Delta) -> list[object]:
        """The events for one request's new output. There may be none."""

    def closing(self, ends: Sequence[Completion]) -> list[object]:
        """Events to follow the last deltas."""
        return []

    def failure(self, error: GptserveError) -> list[object]:
        """The last events of a stream that fails."""
        _, body = explain(error)
        return [body]

    def encode(self, events: list[Any]) -> str:
        """The events as server-sent events."""
        return "".join([f"data: {to_json(event)}\n\n" for event in events])


class NamedEventsDialect(Dialect):
    """A dialect whose events are dicts, each named by its `type`. Its last event tells the end."""

    TERMINATOR = ""

    def encode(self, events: list[Any]) -> str:
        return "".join([f"event: {event['type']}\ndata: {to_json(event)}\n\n" for event in events])

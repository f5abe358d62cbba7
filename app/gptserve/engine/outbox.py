"""Carries one request's output from the engine's thread to its reader. The engine never waits."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from gptserve.engine.results import Completion, Delta, Output, is_last
from gptserve_model.errors import GptserveError


class Outbox:
    """A queue with one writer and one reader, whose deltas merge for as long as nobody takes them."""

    def __init__(self) -> None:
        self._items: deque[Output] = deque()
        self._wake: Callable[[bool], None] = lambda _: None
        self._streaming = self._begun = False

    def listen(self, wake: Callable[[bool], None], streaming: bool) -> None:
        """Have the engine's thread call `wake` when there is output. Unless `streaming`, it comes whole.

        It is told whether the output is urgent, as the first and the last are.
        """
        self._wake, self._streaming = wake, streaming

    def put(self, item: Output) -> None:
        self._items.append(item)
        last = is_last(item)
        if last or self._streaming:
            self._wake(last or not self._begun)
            self._begun = True

    def take(self) -> Delta | None:
        """All that has arrived, as one delta: a Completion if it is the end. Raises a failure in its turn."""
        items = self._items
        if not self._streaming:
            newest = items[-1] if items else None
            if isinstance(newest, GptserveError):
                raise newest
            if not isinstance(newest, Completion):
                return None
        deltas: list[Delta] = []
        while items:
            item = items[0]
            if isinstance(item, GptserveError):
                if not deltas:
                    raise item
                self._wake(True)  # The reader gets the text first, and must come back for the failure.
                break
            deltas.append(item)
            items.popleft()
        return merged(deltas) if deltas else None


def merged(deltas: list[Delta]) -> Delta:
    """One delta with all that these have. It is a `Completion` if the last is."""
    if len(deltas) == 1:
        return deltas[0]
    logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=None if deltas[-1].logprobs is None else logprobs,
    )

"""Carries one request's output from the engine's thread to its reader. The engine never waits."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

from gptserve.engine.results import Completion, Delta
from gptserve_model.errors import GptserveError


class Mailbox:
    def __init__(self) -> None:
        self._items: deque[Delta | GptserveError] = deque()
        self._wake: Callable[[bool], None] = lambda _: None
        self._streaming = self._begun = False

    def listen(self, wake: Callable[[bool], None], streaming: bool) -> None:
        """Have the engine's thread call `wake` when there is output. Unless `streaming`, it comes whole.

        It is told whether the output is urgent, as the first and the last are.
        """
        self._wake, self._streaming = wake, streaming

    def put(self, item: Delta | GptserveError) -> None:
        self._items.append(item)
        if (last := type(item) is not Delta) or self._streaming:
            self._wake(last or not self._begun)
            self._begun = True

    def take(self) -> Delta | None:
        """All that has arrived, as one delta: a Completion if it is the end. Raises a failure in its turn."""
        if not self._streaming:
            last = self._items[-1] if self._items else None
            if isinstance(last, GptserveError):
                raise last
            if not isinstance(last, Completion):
                return None
        deltas = []
        while self._items and isinstance(item := self._items[0], Delta):
            deltas.append(item)
            self._items.popleft()
        if self._items and isinstance(failure := self._items[0], GptserveError):
            if not deltas:
                raise failure
            self._wake(True)
        if len(deltas) < 2:
            return deltas[0] if deltas else None
        logprobs = [entry for delta in deltas for entry in delta.logprobs or ()]
        return replace(
            deltas[-1],
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            logprobs=None if deltas[-1].logprobs is None else logprobs,
        )

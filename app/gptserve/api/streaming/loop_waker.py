"""How the engines' threads wake the event loop."""

import asyncio
from collections import deque

# A tiny model makes a token in less time than writing an event takes. So after waking some
# streams the bell rests, and the tokens that come meanwhile share an event.
REST_PER_STREAM, SHORTEST_REST, LONGEST_REST = 0.0003, 0.001, 0.01  # seconds


class LoopWaker:
    """Sets asyncio events from other threads, waking the loop once for a whole step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._urgent, self._ordinary = _Line(), _Line()

    def ring(self, event: asyncio.Event, urgent: bool) -> None:
        line = self._urgent if urgent else self._ordinary
        line.events.append(event)
        if not line.attended and not self._loop.is_closed():
            line.attended = True
            self._loop.call_soon_threadsafe(self._answer, line)

    def _answer(self, line: "_Line") -> None:
        line.attended = False  # first, so that no ring is lost
        events = {line.events.popleft() for _ in range(len(line.events))}
        for event in events:
            event.set()
        if events and line is self._ordinary and not line.attended:
            line.attended = True
            rest = min(max(REST_PER_STREAM * len(events), SHORTEST_REST), LONGEST_REST)
            self._loop.call_later(rest, self._answer, line)


class _Line:
    def __init__(self) -> None:
        self.events: deque[asyncio.Event] = deque()
        self.attended = False  # the loop is going to look at it

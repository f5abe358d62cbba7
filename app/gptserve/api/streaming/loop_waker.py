"""How the engines' threads wake the event loop."""

import asyncio
from collections import deque
from dataclasses import dataclass, field

# A tiny model makes a token in less time than writing an event takes. So each round of wake-ups is followed
# by a delay, and the tokens that come meanwhile share an event. The values were set by hand: the delay grows
# with the events that the round has to write, and stays too short for a reader to notice.
DELAY_SECONDS_PER_STREAM = 0.0003
MIN_DELAY_SECONDS = 0.001
MAX_DELAY_SECONDS = 0.01


@dataclass
class _Pending:
    """Events that are yet to be set, and whether a call that will set them is scheduled on the loop."""

    events: deque[asyncio.Event] = field(default_factory=deque)
    scheduled: bool = False


class LoopWaker:
    """Sets asyncio events from other threads, waking the loop once for a whole step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._urgent = _Pending()
        self._ordinary = _Pending()

    def wake(self, event: asyncio.Event, urgent: bool) -> None:
        """Have the loop set the event. An `urgent` one does not wait for the delay between rounds."""
        pending = self._urgent if urgent else self._ordinary
        pending.events.append(event)
        if not pending.scheduled and not self._loop.is_closed():
            pending.scheduled = True
            self._loop.call_soon_threadsafe(self._set_events, pending)

    def _set_events(self, pending: _Pending) -> None:
        pending.scheduled = False  # This comes first, so that an event which is added meanwhile is not lost.
        events = {pending.events.popleft() for _ in range(len(pending.events))}
        for event in events:
            event.set()
        if events and pending is self._ordinary and not pending.scheduled:
            pending.scheduled = True
            delay = min(max(DELAY_SECONDS_PER_STREAM * len(events), MIN_DELAY_SECONDS), MAX_DELAY_SECONDS)
            self._loop.call_later(delay, self._set_events, pending)

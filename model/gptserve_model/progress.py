"""Lets slow work say how far it is. Nothing is shown unless a command has set a display for its thread."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")
Advance = Callable[[], None]
# It shows a description, for as long as its context lasts, and how many of the steps are done.
Display = Callable[[str, int | None], AbstractContextManager[Advance]]

_display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def showing_progress(display: Display | None) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


def working(description: str, steps: int | None = None) -> AbstractContextManager[Advance]:
    """Gives a function to call after each of the `steps`, if their number is known."""
    display = _display.get()
    return display(description, steps) if display else nullcontext(lambda: None)


@contextmanager
def working_through(description: str, items: Collection[Item]) -> Iterator[Iterator[Item]]:
    """Gives the items, each of which is a step."""

    def counted() -> Iterator[Item]:
        for item in items:
            yield item
            advance()

    with working(description, len(items)) as advance:
        yield counted()

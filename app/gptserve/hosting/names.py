"""Gives each of a server's models a name of its own."""

import threading
from collections.abc import Collection

from gptserve_model.errors import GptserveError
from gptserve_model.sources import Location


class ServedNames:
    """A model keeps its plain name unless another has that too. Then it gets folders, as in run1/ckpt.

    A name never passes to another model, so a client is never answered by one that it did not mean.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Each folder has a watcher of its own.
        self._names: dict[Location, str] = {}

    def assign(self, locations: Collection[Location]) -> dict[Location, str]:
        """The names of these models. If two that clash are both new, neither gets the plain name."""
        with self._lock:
            known = {*self._names, *locations}
            for location in locations:
                if location not in self._names:
                    self._names[location] = _shortest_name(location, known - {location})
            return {location: self._names[location] for location in locations}


def _shortest_name(location: Location, others: set[Location]) -> str:
    for length in range(1, len(location)):
        name = "/".join(location[-length:])
        if not any(f"/{'/'.join(other)}".endswith(f"/{name}") for other in others):
            return name
    return "/".join(location)


def refuse_twins(sources: Collection[tuple[object, Location]]) -> None:
    """Two files that differ only in their suffixes cannot be told apart by their folders."""
    seen: dict[Location, object] = {}
    for source, location in sources:
        if location in seen:
            raise GptserveError(f"{seen[location]} and {source} would have one name; drop one, or rename it")
        seen[location] = source

"""The models that a server has now. One that is replaced lives on until its last request has ended."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from gptserve.engine.engine import Engine
from gptserve.engine.errors import UnknownModelError

# Clients read these, so they hold no path and nothing from a file.
Absence = Literal["is not loaded yet", "could not be loaded; the server's log says why", "has been removed"]


class Catalog:
    """Engines by name, and the reason for each name of this server's that has none."""

    def __init__(self, rank: Callable[[str], int] = lambda _: 0) -> None:
        """Models are listed by their names' `rank`, and then by name."""
        self._rank = rank
        self.on_failure: Callable[[], None] = lambda: None
        self.failed = False
        self._lock = threading.Lock()
        self._current: dict[str, Engine] = {}
        self._absent: dict[str, Absence] = {}
        self._users: Counter[Engine] = Counter()

    def put(self, name: str, engine: Engine) -> None:
        """Add or replace a model."""
        engine.on_failure = self.fail
        with self._lock:
            self._withdraw(name)
            self._current[name] = engine
            self._absent.pop(name, None)

    def remove(self, name: str) -> None:
        with self._lock:
            self._withdraw(name)
            self._absent[name] = "has been removed"

    def reserve(self, name: str, reason: Absence) -> None:
        """Keep other models from answering for this one. If an earlier version is served, it stays."""
        with self._lock:
            if name not in self._current:
                self._absent[name] = reason

    def current(self) -> list[Engine]:
        """The first is the default."""
        with self._lock:
            return [self._current[name] for name in self._names()]

    def running(self) -> list[Engine]:
        """The current engines, and the replaced ones that are still in use."""
        with self._lock:
            return list({*self._current.values(), *self._users})

    def why_empty(self) -> str:
        """For when there is no model to serve. It names none, since `/health` needs no key."""
        reasons = sorted(set(self._absent.copy().values()))
        return "; ".join(f"a model {reason}" for reason in reasons) or (
            "the folder has no .safetensors checkpoint or Hugging Face folder yet"
        )

    @contextmanager
    def use(self, name: str | None, any_name: bool = False) -> Iterator[Engine]:
        """With `any_name`, a server's only model also answers to names that were never this server's."""
        with self._lock:
            if name in self._absent:
                raise UnknownModelError("model", f"{name!r} {self._absent[name]}")
            if not self._current:
                raise UnknownModelError("model", self.why_empty())
            if name is None or (any_name and len(self._current) == 1):
                name = self._names()[0]
            if name not in self._current:
                names = ", ".join(map(repr, self._names()))
                raise UnknownModelError("model", f"this server has only {names}")
            engine = self._current[name]
            self._users[engine] += 1
        try:
            yield engine
        finally:
            with self._lock:
                self._users -= Counter([engine])
                if engine not in self._users and self._current.get(name) is not engine:
                    engine.stop()

    def fail(self) -> None:
        """A thread that the server needs has ended, and has logged why. The process is to follow."""
        self.failed = True
        self.on_failure()

    def _names(self) -> list[str]:
        return sorted(self._current, key=lambda name: (self._rank(name), name))

    def _withdraw(self, name: str) -> None:
        old = self._current.pop(name, None)
        if old and old not in self._users:
            old.stop()

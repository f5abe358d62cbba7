"""The models that a server has now. One that is replaced lives on until its last request has ended."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gptserve.engine.engine import Engine
from gptserve.engine.errors import UnknownModelError


class Catalog:
    def __init__(self) -> None:
        self.on_failure: Callable[[], None] = lambda: None
        self.failed = False
        self._lock = threading.Lock()
        self._current: dict[str, Engine] = {}
        self._users: Counter[Engine] = Counter()

    def put(self, name: str, engine: Engine | None) -> None:
        """Add or replace a model, or with None remove it."""
        with self._lock:
            old = self._current.pop(name, None)
            if engine:
                engine.on_failure = self._fail
                self._current[name] = engine
            if old and old not in self._users:
                old.stop()

    def current(self) -> list[Engine]:
        """By name. The first is the default."""
        with self._lock:
            return [self._current[name] for name in sorted(self._current)]

    def running(self) -> list[Engine]:
        """The current engines, and the replaced ones that are still in use."""
        with self._lock:
            return list({*self._current.values(), *self._users})

    @contextmanager
    def use(self, name: str | None, any_name: bool = False) -> Iterator[Engine]:
        """With `any_name`, a server that has only one model does not mind what it is called."""
        with self._lock:
            if name is None or (any_name and len(self._current) == 1):
                name = min(self._current, default="")
            if name not in self._current:
                names = ", ".join(map(repr, sorted(self._current)))
                raise UnknownModelError(
                    "model", f"this server has only {names}" if names else "there is none yet"
                )
            engine = self._current[name]
            self._users[engine] += 1
        try:
            yield engine
        finally:
            with self._lock:
                self._users -= Counter([engine])
                if engine not in self._users and self._current.get(name) is not engine:
                    engine.stop()

    def _fail(self) -> None:
        self.failed = True
        self.on_failure()

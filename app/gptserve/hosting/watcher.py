"""Keeps a catalog in step with the models on disk, loading in the background.

It polls, because change events do not cross the mounts that containers and clusters use.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gptserve.engine.engine import Engine
from gptserve.hosting.catalog import Catalog
from gptserve.hosting.model_files import Models, Version
from gptserve_model.errors import GptserveError

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5  # A change must hold for two polls, so with this a reload begins within a second.
# A load may fail for a reason that passes, such as a lack of memory, so it is tried again. The wait
# doubles each time, so that a file which really is broken costs next to nothing.
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 3600.0
CLOSE_SECONDS = 5.0  # With the default drain, the process then ends within a container's usual 30 s.


@dataclass
class _Attempt:
    """How loading one version of a model has gone."""

    version: Version
    due: float = -math.inf  # This is when to try it next, which is never once it is served.
    retry_seconds: float = 0.0
    problem: str | None = None


class Watcher:
    """Polls on a thread of its own, and loads each model that is new or changed.

    `find` lists the models, given the last listing. `load` takes a model's path and its name. A model
    whose file was rewritten while it loaded is dropped, unless `load` makes sure that it `reads_whole` files.
    """

    def __init__(
        self,
        catalog: Catalog,
        find: Callable[[Models], Models],
        load: Callable[[Path, str], Engine],
        reads_whole: bool = False,
    ) -> None:
        self._catalog, self._find, self._load = catalog, find, load
        self._reads_whole = reads_whole
        self._seen = find({})  # This is what the last poll found.
        self._attempts: dict[str, _Attempt] = {}
        self._problem: str | None = None  # This is what went wrong with the last poll.
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gptserve-watcher", daemon=True)

    def start(self, already_loaded: bool) -> None:
        """Load what is there, and then watch."""
        if already_loaded:
            self._attempts = {name: _Attempt(version, math.inf) for name, version in self._seen.items()}
        self.poll()
        self._thread.start()

    def close(self) -> None:
        """A load cannot be interrupted, so one that is slow or stuck is left behind."""
        self._closed.set()
        self._thread.join(CLOSE_SECONDS)

    def poll(self) -> None:
        """Act on each change that has held since the last poll, so a file that is being copied can finish."""
        before, self._seen = self._seen, self._find(self._seen)
        for name in self._attempts.keys() - self._seen.keys() - before.keys():
            self._catalog.remove(name)
            log.info("%s is gone, so it is no longer served.", self._attempts.pop(name).version.path)
        for name, version in self._seen.items():
            if name not in self._attempts or self._attempts[name].version != version:
                self._attempts[name] = _Attempt(version)
                self._catalog.reserve(name, "is not loaded yet")
        for name, version in sorted(self._seen.items()):
            due = self._attempts[name].due <= time.monotonic()
            if due and version == before.get(name) and not self._closed.is_set():
                self._try_to_serve(name, self._attempts[name])

    def _try_to_serve(self, name: str, attempt: _Attempt) -> None:
        try:
            engine = self._load(attempt.version.path, name)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in a library that is written in Rust is no Exception.
            self._note_failure(name, attempt, error)
            return
        intact = False
        try:
            now = self._find(self._seen).get(name)
            intact = self._reads_whole or not (now and attempt.version.was_rewritten(now))
        finally:
            if intact:
                attempt.due = math.inf
                self._catalog.put(name, engine)
            else:
                engine.stop()

    def _note_failure(self, name: str, attempt: _Attempt, error: BaseException) -> None:
        """Whatever is wrong with one model, the others are still served."""
        path = attempt.version.path
        problem = str(error) if isinstance(error, GptserveError) else f"cannot load {path}: {error!r}"
        if problem != attempt.problem:
            log.error("%s. If an earlier version was being served, it still is.", problem)
        attempt.problem = problem
        attempt.retry_seconds = min(2 * attempt.retry_seconds or FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS)
        attempt.due = time.monotonic() + attempt.retry_seconds
        self._catalog.reserve(name, "could not be loaded; the server's log says why")

    def _run(self) -> None:
        try:
            while not self._closed.wait(POLL_SECONDS):
                self._poll_if_readable()
        except BaseException:
            log.exception("The watcher failed.")
            self._catalog.fail()

    def _poll_if_readable(self) -> None:
        """A mount may drop out for a while, and descriptors or memory may run short."""
        try:
            self.poll()
        except (OSError, MemoryError) as error:
            if (problem := str(error) or repr(error)) != self._problem:
                log.warning("Cannot look for changed models, so the loaded ones stay for now: %s", problem)
            self._problem = problem
        else:
            self._problem = None

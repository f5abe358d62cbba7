"""Keeps a catalog in step with checkpoint files, loading in the background.

It polls, because change events do not cross the mounts that containers and clusters use.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from gptserve.engine.catalog import Catalog
from gptserve.engine.engine import Engine
from gptserve_model.errors import GptserveError

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5

Stamps = dict[Path, tuple[int, ...]]


def checkpoints_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.safetensors") if not path.name.startswith(".")]


class Watcher:
    def __init__(self, catalog: Catalog, find: Callable[[], Iterable[Path]], load: Callable[[Path], Engine]):
        self._catalog, self._find, self._load = catalog, find, load
        self._seen = self._stamps()  # at the last poll
        self._tried: Stamps = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gptserve-watcher", daemon=True)

    def start(self, already_loaded: bool) -> None:
        """Load what is there, and then watch."""
        if already_loaded:
            self._tried = dict(self._seen)
        self.poll()
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def poll(self) -> None:
        """Act on each change that has held since the last poll, so a file that is being copied can finish."""
        before, self._seen = self._seen, self._stamps()
        for path in self._tried.keys() - self._seen.keys() - before.keys():
            del self._tried[path]
            self._catalog.put(path.stem, None)
            log.info("%s is gone, so it is no longer served.", path)
        for path, stamp in sorted(self._seen.items()):
            if stamp == before.get(path) and stamp != self._tried.get(path):
                self._tried[path] = stamp
                self._swap_in(path, stamp)

    def _swap_in(self, path: Path, stamp: tuple[int, ...]) -> None:
        try:
            engine = self._load(path)
        except Exception as error:  # whatever is wrong with one file, the others are still served
            cause = error if isinstance(error, GptserveError) else f"cannot load {path}: {error!r}"
            log.error("%s. If an earlier version was being served, it still is.", cause)
            return
        now = self._stamps().get(path)
        if now and now[0] == stamp[0] and now != stamp:  # rewritten in place while it was being read
            engine.stop()
        else:
            self._catalog.put(path.stem, engine)

    def _run(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            self.poll()

    def _stamps(self) -> Stamps:
        stamps: Stamps = {}
        for path in self._find():
            with suppress(OSError):
                status = path.stat()
                stamps[path] = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return stamps

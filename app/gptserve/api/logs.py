"""The server's log, as text or JSON. A reader that stops taking it cannot hold the server up."""

import json
import logging
import os
import re
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

MAX_WAITING = 10_000  # lines
GATHER_SECONDS = 0.02  # so that a busy server's lines share a write
FLUSH_SECONDS = 2.0
PLAIN = re.compile(r"[\w./:{}-]+", re.ASCII)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if not (fields := getattr(record, "fields", None)):
            return super().format(record)
        pairs = (f"{name}={v if PLAIN.fullmatch(str(v)) else json.dumps(v)}" for name, v in fields.items())
        return " ".join([_time(record), *pairs])


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}))


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class BackgroundHandler(logging.Handler):
    """Writes to a file descriptor from its own thread, holding no lock that anyone else needs."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._records: deque[logging.LogRecord] = deque()
        self._dropped = 0
        self._arrived, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._write, name="gptserve-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._records) >= MAX_WAITING:
            self._dropped += 1
            return
        if self._dropped:
            notice = f"{self._dropped} lines were dropped, because the log was not being read."
            self._records.append(logging.LogRecord(__name__, logging.WARNING, "", 0, notice, None, None))
            self._dropped = 0
        self._records.append(record)
        if not self._arrived.is_set():
            self._arrived.set()

    def finish(self) -> None:
        self._closing.set()
        self._arrived.set()
        self._thread.join(FLUSH_SECONDS)

    def _write(self) -> None:
        while self._records or not self._closing.is_set():
            self._arrived.wait()
            self._arrived.clear()
            lines = [f"{self.format(self._records.popleft())}\n" for _ in range(len(self._records))]
            with suppress(OSError):  # a full disk, or a pipe that nobody has any more
                data = "".join(lines).encode(errors="backslashreplace")
                while data:
                    data = data[os.write(self._descriptor, data) :]
            if self._closing.wait(GATHER_SECONDS):
                self._arrived.set()


@contextmanager
def logging_to_stderr(as_json: bool, logger: logging.Logger = logging.root) -> Iterator[None]:
    handler = BackgroundHandler(sys.stderr.fileno())
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter())
    usual, logger.handlers = logger.handlers, [handler]
    try:
        yield
    finally:
        logger.handlers = usual
        handler.finish()

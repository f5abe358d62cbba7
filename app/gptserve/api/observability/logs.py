"""The server's log, as text or JSON. A reader that stops taking it cannot hold the server up."""

import io
import json
import logging
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from datetime import UTC, datetime
from typing import TextIO, cast

log = logging.getLogger(__name__)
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
        return json.dumps(line | getattr(record, "fields", {}), default=str)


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
            self._records.append(_notice(notice))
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
            with suppress(OSError, MemoryError):  # such as a full disk, or a pipe that nobody has any more
                lines = [self._line(self._records.popleft()) for _ in range(len(self._records))]
                self._send("".join(lines).encode(errors="backslashreplace"))
            if self._closing.wait(GATHER_SECONDS):
                self._arrived.set()

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return f"{self.format(record)}\n"
        except Exception as error:  # Any library may log a message that does not fit its arguments.
            problem = f"A line from {record.name} could not be formatted: {type(error).__name__}."
            return f"{self.format(_notice(problem))}\n"

    def _send(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # Whoever shares the pipe has made it non-blocking, as Node.js does.
                time.sleep(GATHER_SECONDS)


def _notice(message: str) -> logging.LogRecord:
    return logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)


class LineLogger(io.TextIOBase):
    """A stand-in for standard error, which logs each line that is printed to it."""

    encoding = "utf-8"

    def __init__(self, original: TextIO) -> None:
        self._original = original
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = re.split(r"[\r\n]", self._unfinished + text)
        for line in filter(str.strip, lines):
            log.warning("%s", line)
        return len(text)

    def fileno(self) -> int:
        return self._original.fileno()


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


@contextmanager
def logging_stray_output() -> Iterator[None]:
    """Send through the root logger all that Python code would write to standard error by itself."""
    with ExitStack() as undo:
        # Libraries such as torch give their loggers a handler of their own as they are imported.
        # One that is made from now on writes to the stand-in.
        for logger in list(logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger) and (own := list(filter(_is_on_stderr, logger.handlers))):
                undo.callback(setattr, logger, "handlers", logger.handlers)
                undo.callback(setattr, logger, "propagate", logger.propagate)
                logger.handlers, logger.propagate = [one for one in logger.handlers if one not in own], True
        undo.enter_context(redirect_stderr(cast(TextIO, LineLogger(sys.stderr))))
        undo.callback(setattr, threading, "excepthook", threading.excepthook)
        threading.excepthook = _log_thread_error
        undo.callback(logging.captureWarnings, False)
        logging.captureWarnings(True)
        yield


def _is_on_stderr(handler: logging.Handler) -> bool:
    return getattr(handler, "stream", None) is sys.stderr


def _log_thread_error(failure: threading.ExceptHookArgs) -> None:
    log.error("The thread %s failed.", failure.thread and failure.thread.name, exc_info=failure.exc_value)

"""The server's log, as text or JSON. A reader that stops taking it cannot hold the server up."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue

# These were set by hand. The waiting lines take some megabytes at most. A busy server's lines share a write,
# since each write must win the GIL back, and yet appear at once to a reader. An unread log delays an exit
# by no more than a moment.
MAX_WAITING_LINES = 10_000
MAX_BATCH_LINES = 1000
BATCH_SECONDS = 0.02
FLUSH_SECONDS = 2.0

UNQUOTED_PATTERN = re.compile(r"[\w./:{}-]+", re.ASCII)


class TextFormatter(logging.Formatter):
    """Writes a record that has `fields` as its time and name=value pairs, and any other as its message."""

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", None)
        if not fields:
            return super().format(record)
        pairs = (f"{name}={_quote(value)}" for name, value in fields.items())
        return " ".join([_time(record), *pairs])


def _quote(value: object) -> str:
    """A value such as a model's name must not be able to break a line or to pose as another field."""
    text = str(value)
    return text if UNQUOTED_PATTERN.fullmatch(text) else json.dumps(value)


class JsonFormatter(logging.Formatter):
    """Writes a record as one JSON object: its time, level and message, and any `fields`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(line | getattr(record, "fields", {}), default=str)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")


class DroppingQueueHandler(QueueHandler):
    """Queues records while there is room. Otherwise it drops them, and later says how many."""

    def __init__(self, records: SimpleQueue[logging.LogRecord], capacity: int) -> None:
        super().__init__(records)
        self._records = records
        self._capacity = capacity
        self._dropped = 0

    def prepare(self, record: logging.LogRecord) -> logging.LogRecord:
        """The record stays in this process, so formatting it can be left to the listener's thread."""
        return record

    def enqueue(self, record: logging.LogRecord) -> None:
        if self._records.qsize() >= self._capacity:
            self._dropped += 1
            return
        if self._dropped:
            notice = f"{self._dropped} lines were dropped, because the log was not being read."
            super().enqueue(_notice(notice))
            self._dropped = 0
        super().enqueue(record)


class DescriptorWriter(QueueListener):
    """Writes queued records to a file descriptor, in batches.

    It uses no StreamHandler, because a write that blocks would hold locks that Python takes as it exits.
    """

    def __init__(
        self, records: SimpleQueue[logging.LogRecord], descriptor: int, formatter: logging.Formatter
    ) -> None:
        super().__init__(records)
        self._records = records
        self._descriptor = descriptor
        self._formatter = formatter
        self._batch: list[logging.LogRecord] = []

    def handle(self, record: logging.LogRecord) -> None:
        self._batch.append(record)
        if self._records.empty():
            self._write_batch()
            time.sleep(BATCH_SECONDS)
        elif len(self._batch) >= MAX_BATCH_LINES:
            self._write_batch()

    def stop(self) -> None:
        super().stop()
        self._write_batch()

    def _write_batch(self) -> None:
        batch, self._batch = self._batch, []
        with suppress(OSError, MemoryError):  # A full disk or a closed pipe must not end the thread.
            data = "".join(map(self._line, batch)).encode(errors="backslashreplace")
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:  # Whoever shares the pipe has made it non-blocking, as Node.js does.
                    time.sleep(BATCH_SECONDS)

    def _line(self, record: logging.LogRecord) -> str:
        try:
            return f"{self._formatter.format(record)}\n"
        except Exception as error:  # Any library may log a message that does not fit its arguments.
            problem = f"A line from {record.name} could not be formatted: {type(error).__name__}."
            return f"{self._formatter.format(_notice(problem))}\n"


def _notice(message: str) -> logging.LogRecord:
    return logging.LogRecord(__name__, logging.WARNING, "", 0, message, None, None)


@contextmanager
def logging_to(
    descriptor: int, as_json: bool, logger: logging.Logger = logging.root, capacity: int = MAX_WAITING_LINES
) -> Iterator[None]:
    """Replace the logger's handlers by one that never blocks, for as long as the context lasts."""
    records: SimpleQueue[logging.LogRecord] = SimpleQueue()
    writer = DescriptorWriter(records, descriptor, JsonFormatter() if as_json else TextFormatter())
    writer.start()
    usual_handlers = logger.handlers
    logger.handlers = [DroppingQueueHandler(records, capacity)]
    try:
        yield
    finally:
        logger.handlers = usual_handlers
        # A listener's `stop` waits without a limit, which is for ever if nobody reads the log.
        stopping = threading.Thread(target=writer.stop, name="gptserve-log", daemon=True)
        stopping.start()
        stopping.join(FLUSH_SECONDS)

"""Turns what libraries write to standard error into log records, so that a JSON log holds only JSON."""

import io
import logging
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import TextIO, cast

log = logging.getLogger(__name__)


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
def logging_stray_output() -> Iterator[None]:
    """Send through the root logger all that Python code would write to standard error by itself."""
    with ExitStack() as undo:
        # Libraries such as torch give their loggers a handler of their own as they are imported.
        # One that is made from now on writes to the stand-in.
        for logger in list(logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger) and any(map(_is_on_stderr, logger.handlers)):
                undo.callback(setattr, logger, "handlers", logger.handlers)
                undo.callback(setattr, logger, "propagate", logger.propagate)
                logger.handlers = [handler for handler in logger.handlers if not _is_on_stderr(handler)]
                logger.propagate = True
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

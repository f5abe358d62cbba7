"""Runs a chat template within limits of time and memory.

A template is a program that came with the model. Jinja's sandbox keeps it from files, but not from looping or
filling the memory, and a thread cannot be stopped. So it runs in a process of its own.
"""

import json
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from gptserve_model.errors import ChatError

# Real templates take under a tenth of each limit for the largest request that the server reads.
RENDER_TIMEOUT_SECONDS = 3.0
MAX_MEMORY_BYTES = 1 << 30
MAX_EXTRA_CHARACTERS = 1 << 21  # A template may write this many more than twice its input.


class RefusedError(ChatError):
    """The template has raised an error, as it would again. Running into a limit is no refusal."""


class ChatTemplate:
    """Renders one conversation at a time, from any thread. Its process starts when it is first needed."""

    def __init__(self, source: str, today: date | None = None) -> None:
        self.source = source
        self._today = today
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, variables: dict[str, Any]) -> str:
        """The text that the template writes."""
        (result,) = self._results([variables])
        if "refusal" in result:
            raise RefusedError(f"the model's chat template refused them: {result['refusal']}")
        if "error" in result:
            raise ChatError(f"the model's chat template {result['error']}")
        return result["text"]

    def render_batch(self, batch: list[dict[str, Any]]) -> list[str | None]:
        """Many texts for one trip to the process. Where there is none, `render` says why or has more time."""
        return [result.get("text") for result in self._results(batch)]

    def _results(self, batch: list[dict[str, Any]]) -> list[dict[str, str]]:
        """A process that died or timed out is replaced."""
        with self._lock:
            if not (self._worker and self._worker.alive):
                self._worker = _Worker(self.source, self._today)
            # If Ctrl-C interrupts this, the worker is dropped, or its late text would go to the next chat.
            worker, self._worker = self._worker, None
            results = worker.render(batch)
            self._worker = worker
        return results


class _Worker:
    """The process that runs `worker.py` for one template, and the pipes to it."""

    def __init__(self, source: str, today: date | None) -> None:
        # With -P, our own modules cannot shadow the standard library's. A session of its own keeps Ctrl-C
        # from the worker, which is needed while the server drains. It ends when its input closes.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._end = weakref.finalize(self, _end, self._process)
        limits = {
            "seconds": RENDER_TIMEOUT_SECONDS,
            "memory_bytes": MAX_MEMORY_BYTES,
            "extra_characters": MAX_EXTRA_CHARACTERS,
        }
        self._send({"template": source, "today": today and today.isoformat()} | limits)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def render(self, batch: list[dict[str, Any]]) -> list[dict[str, str]]:
        """Send the variables of each rendering, and wait for its `text`, a `refusal` or an `error`."""
        assert self._process.stdout
        self._send(batch)
        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            self._end()
            return [{"error": f"did not finish within {RENDER_TIMEOUT_SECONDS:g} s"}] * len(batch)
        results: list[dict[str, str]] = json.loads(line)
        return results

    def _send(self, value: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # The worker has ended, which reading its answer will show.
            self._process.stdin.write(json.dumps(value).encode() + b"\n")
            self._process.stdin.flush()


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()

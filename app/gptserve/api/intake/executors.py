"""Thread pools with bounded queues, for the work that must not hold up the event loop."""

import asyncio
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from fastapi import Request

from gptserve.api.request_state import request_bytes
from gptserve.engine.errors import InvalidRequestError, QueueFullError
from gptserve.hosting.heap import trim_heap

# These sizes were set by hand. A prompt of a few hundred tokens is tokenized at once, since a thread would
# add more delay than it saves. One that is far beyond a small model's context counts as bulk.
INLINE_BYTES = 2000
BULK_BYTES = 64 << 10

# These were set by hand too, to bound the memory and the time that waiting jobs can take. The first is well
# over an engine's default batch and queue, and the last holds 16 bodies of the largest size.
MAX_PENDING_JOBS = 1024
MAX_PENDING_MAPS = 8
MAX_PENDING_BYTES = 64 << 20

Result = TypeVar("Result")


class BoundedExecutor:
    """A thread pool that refuses work once `load`, the cost of its unfinished jobs, reaches its capacity."""

    def __init__(
        self, description: str, threads: int, capacity: int, initializer: Callable[[], None] | None = None
    ) -> None:
        self.load = 0
        self._description = description
        self._capacity = capacity
        self._idle_threads = asyncio.Semaphore(threads)
        self._pool = ThreadPoolExecutor(threads, "gptserve-work", initializer)

    async def run(self, http: Request, job: Callable[[], Result], cost: int = 1) -> Result:
        """Jobs wait here and not in the pool, so that one whose client has left is never started."""
        if self.load >= self._capacity:
            raise QueueFullError(f"too many {self._description} are waiting; try again")
        self.load += cost
        try:
            async with self._idle_threads:
                if await http.is_disconnected():
                    raise InvalidRequestError(None, "the client has left")
                return await asyncio.get_running_loop().run_in_executor(self._pool, job)
        finally:
            self.load -= cost

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class Executors:
    """A bounded executor for each kind of work, so that no kind can starve another.

    Bulk requests go one at a time, so that they take one core at most and never delay ordinary ones.
    """

    def __init__(self) -> None:
        self.ordinary = BoundedExecutor("requests", 2, MAX_PENDING_JOBS)
        self.bulk = BoundedExecutor("large requests", 1, MAX_PENDING_BYTES)
        self.attention_maps = BoundedExecutor("attention maps", 1, MAX_PENDING_MAPS, _lower_priority)
        self._chats: dict[str, BoundedExecutor] = defaultdict(
            lambda: BoundedExecutor("chats", 2, MAX_PENDING_JOBS)
        )

    async def run_by_size(self, http: Request, job: Callable[[], Result], slow: bool = False) -> Result:
        """Run a job on a request's text. It runs on the event loop if the request is small and not `slow`."""
        size = request_bytes(http.scope)
        if size > BULK_BYTES:
            cost = min(size, MAX_PENDING_BYTES // 16)
            return await self.bulk.run(http, partial(_run_and_trim_heap, job), cost)
        if slow or size > INLINE_BYTES:
            return await self.ordinary.run(http, job)
        return job()

    async def run_chat(self, http: Request, model: str, job: Callable[[], Result]) -> Result:
        """Each model has its own executor, so that a template that hangs holds up only its own chats."""
        if request_bytes(http.scope) > BULK_BYTES:
            return await self.run_by_size(http, job)
        return await self._chats[model].run(http, job)

    def close(self) -> None:
        for executor in (self.ordinary, self.bulk, self.attention_maps, *self._chats.values()):
            executor.close()


def _run_and_trim_heap(job: Callable[[], Result]) -> Result:
    """Tokenizing takes over a hundred times a text's size in memory, which the allocator would keep."""
    try:
        return job()
    finally:
        trim_heap()


def _lower_priority() -> None:
    """Let this thread take only the time that generation leaves."""
    if sys.platform == "linux":  # Elsewhere, priority belongs to the whole process.
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)

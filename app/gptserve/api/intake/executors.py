"""Threads for the work that must not hold up the event loop, each with a bounded line."""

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

from gptserve.engine.errors import InvalidRequestError, QueueFullError
from gptserve.hosting.heap import trim_heap

SMALL_BYTES, BULK_BYTES = 2000, 64 << 10
MAX_WAITING, MAX_WAITING_MAPS, MAX_WAITING_BYTES = 1024, 8, 64 << 20

Result = TypeVar("Result")


class Workroom:
    def __init__(self, work: str, threads: int, room: int, prepare: Callable[[], None] | None = None) -> None:
        self._work, self._room, self._held = work, room, 0
        self._idle_threads = asyncio.Semaphore(threads)
        self.threads = ThreadPoolExecutor(threads, "gptserve-work", prepare)

    async def run(self, http: Request, job: Callable[[], Result], size: int = 1) -> Result:
        if self._held >= self._room:
            raise QueueFullError(f"too many {self._work} are waiting; try again")
        self._held += size
        try:
            async with self._idle_threads:
                if await http.is_disconnected():
                    raise InvalidRequestError(None, "the client has left")
                return await asyncio.get_running_loop().run_in_executor(self.threads, job)
        finally:
            self._held -= size


class Workrooms:
    """Huge requests go one at a time, so that they take one core at most and never delay ordinary ones."""

    def __init__(self) -> None:
        self._ordinary = Workroom("requests", 2, MAX_WAITING)
        self._bulk = Workroom("large requests", 1, MAX_WAITING_BYTES)
        self.maps = Workroom("attention maps", 1, MAX_WAITING_MAPS, _lower_priority)
        self._chats: defaultdict[str, Workroom] = defaultdict(lambda: Workroom("chats", 2, MAX_WAITING))

    async def by_size(self, http: Request, job: Callable[[], Result], slow: bool = False) -> Result:
        """Do a job on a request's text: at once if it is small and not `slow`."""
        size = size_of(http)
        if size > BULK_BYTES:
            return await self._bulk.run(http, partial(_tidily, job), min(size, MAX_WAITING_BYTES // 16))
        return await self._ordinary.run(http, job) if slow or size > SMALL_BYTES else job()

    async def for_chat(self, http: Request, model: str, job: Callable[[], Result]) -> Result:
        """Each model has its own line, so that a template that hangs holds up only its own chats."""
        if size_of(http) > BULK_BYTES:
            return await self.by_size(http, job)
        return await self._chats[model].run(http, job)

    def close(self) -> None:
        for room in (self._ordinary, self._bulk, self.maps, *self._chats.values()):
            room.threads.shutdown(wait=False, cancel_futures=True)


def size_of(http: Request) -> int:
    """Of the body once it has been read, or else of the query."""
    return int(getattr(http.state, "body_bytes", len(http.scope["query_string"])))


def _tidily(job: Callable[[], Result]) -> Result:
    """Tokenizing takes over a hundred times a text's size."""
    try:
        return job()
    finally:
        trim_heap()


def _lower_priority() -> None:
    """So that the thread takes only the time that generation leaves."""
    if sys.platform == "linux":  # elsewhere, priority belongs to the whole process
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)

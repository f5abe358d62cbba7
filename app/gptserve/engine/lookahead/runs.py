"""Runs: several tokens of each sequence in one step, for a model so small that Python would be most of it."""

from gptserve.backends.interface import Capacity, Chunk
from gptserve.engine.request import Request
from gptserve.engine.scheduling.scheduler import Scheduler

READING_ROWS = 8  # reading the weights once takes as long as computing this many rows
SHORTEST = 2


def add_runs(
    scheduler: Scheduler[Request], capacity: Capacity, requests: list[Request], chunks: list[Chunk]
) -> list[Chunk] | None:
    """The chunks with runs; or None if they would be short, or would leave a stream standing still."""
    length = capacity.run_rows // (READING_ROWS + len(chunks)) - 1
    if length < SHORTEST or any(request.sampler.steered for request in requests):
        return None
    if any(request.window_start for request in requests):
        context = requests[0].context
        if len(requests) < len(scheduler.running) or any(len(chunk.tokens) < context for chunk in chunks):
            return None
        length = capacity.run_rows // (context * len(chunks)) - 1
        lengths = [min(length, *(r.room_ahead if r.window_start else 0 for r in requests))] * len(chunks)
    else:
        lengths = [
            0 if request.gap else scheduler.lend(request, min(length, request.room_ahead))
            for request in requests
        ]
    if max(lengths) <= 0:
        return None
    return [
        Chunk(*chunk[:4], request.sampler.run(length))
        for request, chunk, length in zip(requests, chunks, lengths, strict=True)
    ]

"""Replays the table of operations on several threads, without the GIL.

Thread 0 publishes each operation as a range of tasks for each thread. A thread that finishes
its own range takes from the others', so a helper that is late or asleep delays nothing.
"""

from numba import types

from gptserve.backends.cpu.attention import attend, store_kv
from gptserve.backends.cpu.language import (
    I32,
    Builder,
    Record,
    atomic_add,
    atomic_load,
    atomic_store,
    call,
    ceil_div,
    emitter,
    floats,
    ints,
    kernel,
)
from gptserve.backends.cpu.linear import BAND_ROWS, run_linear
from gptserve.backends.cpu.quantizing import quantize_panel
from gptserve.backends.cpu.records import Kind, counts_at, op_at, span_at, state_at
from gptserve.backends.cpu.rowwise import run_row
from gptserve.backends.cpu.sampler import run_sampler

# Counters, in words. Each pair of cache lines has one writer at a time, or nearly.
SLOT = 32
PUBLISHED, CURRENT, STEPPING, DONE, RANGES = 0, 1, 2, SLOT, 2 * SLOT
LEFT, END = 0, 1  # within a thread's range

ROWS_IN_A_TASK = 8
SPINS_BEFORE_YIELD = 2000
YIELDS_BEFORE_SLEEP = 1000  # about a millisecond, which bridges the gap between two steps
YIELD_SYMBOL = "gptserve_yield"


@emitter(types.void)
def yield_core(builder: Builder) -> None:
    call(builder, YIELD_SYMBOL, I32)


def replay(address: int, thread: int) -> None:
    """Thread 0 runs one step. Any other helps, and returns when no step has come for a while."""
    state = state_at(address, 0)
    counters = ints(state.counters)
    index, seen, tasks = 0, -1, 0
    if thread == 0:
        atomic_store(counters + STEPPING, 1)
    while index < state.op_count:
        if thread == 0:
            tasks = _task_count(state, op_at(state.ops, index))
            threads = min(state.threads, tasks)
            _publish(state, index, tasks, threads)
            index += 1
        else:
            spins = 0
            while atomic_load(counters + PUBLISHED) == seen:
                spins += 1
                if spins > SPINS_BEFORE_YIELD:
                    yield_core()
                if spins > SPINS_BEFORE_YIELD + YIELDS_BEFORE_SLEEP and not atomic_load(counters + STEPPING):
                    return
            seen, threads = atomic_load(counters + PUBLISHED), state.threads

        # A claim that succeeds holds thread 0 at the current operation until it is counted as done.
        finished = 0
        for turn in range(threads):
            own = counters + (RANGES + (thread + turn) % threads * SLOT)
            while atomic_load(own + LEFT) > 0:
                left = atomic_add(own + LEFT, -1)
                if left > 0:
                    _run_task(state, op_at(state.ops, counters[CURRENT]), own[END] - left, thread)
                    finished += 1
        if finished:
            atomic_add(counters + DONE, finished)

        spins = 0
        while thread == 0 and atomic_load(counters + DONE) < tasks:
            spins += 1
            if spins > SPINS_BEFORE_YIELD:
                yield_core()
    atomic_store(counters + STEPPING, 0)


@kernel
def _publish(state: Record, index: int, tasks: int, threads: int) -> None:
    counters = ints(state.counters)
    counters[CURRENT], counters[DONE] = index, 0
    for thread in range(threads):
        own, end = counters + (RANGES + thread * SLOT), tasks * (thread + 1) // threads
        own[END] = end
        atomic_store(own + LEFT, end - tasks * thread // threads)
    if threads > 1:
        atomic_add(counters + PUBLISHED, 1)


@kernel
def _rows(state: Record, op: Record) -> int:
    counts = counts_at(state.counts, 0)
    return int(counts.draws if op.picked else counts.rows)


@kernel
def _task_count(state: Record, op: Record) -> int:
    counts, rows = counts_at(state.counts, 0), _rows(state, op)
    if op.kind <= Kind.NORM:
        return ceil_div(rows, ROWS_IN_A_TASK)
    if op.kind <= Kind.LINEAR_ACTIVATE:
        return int(ceil_div(rows, BAND_ROWS) * op.panels)
    if op.kind == Kind.QUANTIZE:
        return int(op.panels)
    if op.kind == Kind.STORE_KV and counts.spans == counts.chunks:
        return 0
    return rows if op.kind == Kind.SAMPLE else counts.spans * state.kv_heads


@kernel
def _run_task(state: Record, op: Record, task: int, thread: int) -> None:
    rows = _rows(state, op)
    scratch = floats(state.scratch) + thread * state.scratch_stride
    if op.kind <= Kind.NORM:
        for row in range(task * ROWS_IN_A_TASK, min(rows, (task + 1) * ROWS_IN_A_TASK)):
            run_row(state, op, row, scratch)
    elif op.kind <= Kind.LINEAR_ACTIVATE:
        run_linear(state, op, rows, task, scratch)
    elif op.kind == Kind.QUANTIZE:
        quantize_panel(op, task, scratch)
    elif op.kind == Kind.SAMPLE:
        run_sampler(state, op, task, scratch)
    else:
        # A sequence's last span is stored by the task that attends, while its block is in cache.
        span, head = span_at(state.spans, task // state.kv_heads), task % state.kv_heads
        if (op.kind == Kind.ATTEND) == (span.last == 1):
            store_kv(state, op, span, head, scratch)
        if op.kind == Kind.ATTEND:
            attend(state, op, span, head, scratch)

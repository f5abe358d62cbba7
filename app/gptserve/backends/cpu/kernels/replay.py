"""Replays the table of operations on several threads, without the GIL.

An operation is published as a range of tasks for each thread. A thread that finishes its own range
takes from the others', and whoever finishes the last task publishes the next operation. So a thread
that is late, asleep or lending its core to the event loop delays nothing.
"""

from numba import types

from gptserve.backends.cpu.kernels.attention import attend, store_kv
from gptserve.backends.cpu.kernels.linear import band_count, linear_task
from gptserve.backends.cpu.kernels.quantizing import quantize_panel
from gptserve.backends.cpu.kernels.records import Kind, counts_at, op_at, span_at, state_at
from gptserve.backends.cpu.kernels.rowwise import compute_row
from gptserve.backends.cpu.kernels.runs import continue_runs
from gptserve.backends.cpu.kernels.sampler import sample
from gptserve.backends.cpu.language.primitives import (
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

# Counters lie in slots of two cache lines, so that each slot has one writer at a time, or nearly.
SLOT_WORDS = 32
PUBLISHED = 0  # This counts the operations that were opened to several threads.
STEPPING = 1  # This is 1 from the start of a step to its end.
CURRENT = 2  # This is the index of the open operation.
UNFINISHED = SLOT_WORDS  # The open operation has this many tasks that are not done.
RANGES = 2 * SLOT_WORDS  # From here on, each thread has a slot for its range of tasks.
LEFT, END = 0, 1  # A range has this many unclaimed tasks, and ends before this one.

ROWS_IN_A_TASK = 8  # One row is too little work to be worth an atomic claim. The count is an estimate.
# Together these last about a millisecond, which bridges the gap between two steps.
SPINS_BEFORE_YIELD = 2000
YIELDS_BEFORE_SLEEP = 1000
YIELD_SYMBOL = "gptserve_yield"


@emitter(types.void)
def yield_core(builder: Builder) -> None:
    call(builder, YIELD_SYMBOL, I32)


def replay(address: int, thread: int) -> None:
    """Thread 0 starts a step and sees it end. Any other helps, and returns when none has come for a while."""
    state = state_at(address, 0)
    counters, seen, alone = ints(state.counters), -1, False
    if thread == 0:
        atomic_store(counters + STEPPING, 1)
        alone = _publish(state, 0, thread)
    lends = thread == 0 and state.threads > 1
    while True:
        if not alone:
            if lends:  # The last step's output has woken the event loop, which may be waiting for this core.
                yield_core()
                lends = False
            seen = _wait(state, thread, seen)
            if seen < 0:
                return

        # A claim that succeeds holds everyone at the current operation until it is counted as finished.
        finished, threads = 0, state.threads
        for turn in range(1 if alone else threads):
            own = counters + (RANGES + (thread if alone else (thread + turn) % threads) * SLOT_WORDS)
            while atomic_load(own + LEFT) > 0:
                left = atomic_add(own + LEFT, -1)
                if left > 0:
                    _do_task(state, op_at(state.ops, counters[CURRENT]), own[END] - left, thread)
                    finished += 1
        alone = False
        if finished and atomic_add(counters + UNFINISHED, -finished) == finished:
            alone = _publish(state, counters[CURRENT] + 1, thread)


@kernel
def _wait(state: Record, thread: int, seen: int) -> int:
    """Returns a count of publications other than `seen`, or -1 when the thread should return."""
    counters, spins = ints(state.counters), 0
    while True:
        published, stepping = atomic_load(counters + PUBLISHED) & 0x7FFFFFFF, atomic_load(counters + STEPPING)
        patience = SPINS_BEFORE_YIELD + YIELDS_BEFORE_SLEEP if thread else 0
        if thread >= state.threads or (spins >= patience and not stepping):
            return -1
        if published != seen:
            return int(published)
        spins += 1
        if spins > SPINS_BEFORE_YIELD:
            yield_core()


@kernel
def _publish(state: Record, index: int, thread: int) -> bool:
    """Open the next operation that has tasks. Returns whether it is for this thread alone."""
    counters, tasks = ints(state.counters), 0
    while not tasks:
        if index == state.op_count:
            if op_at(state.ops, index - 1).kind != Kind.SAMPLE or not continue_runs(state):
                atomic_store(counters + STEPPING, 0)
                return False
            index = 0
        counters[CURRENT], tasks = index, _task_count(state, op_at(state.ops, index))
        index += 1
    counters[UNFINISHED] = tasks
    threads = min(state.threads, tasks)
    for share in range(threads):
        own = counters + (RANGES + (share if threads > 1 else thread) * SLOT_WORDS)
        end = tasks * (share + 1) // threads
        own[END] = end
        atomic_store(own + LEFT, end - tasks * share // threads)
    if threads > 1:
        atomic_add(counters + PUBLISHED, 1)
    return bool(threads == 1)


@kernel
def _rows(state: Record, op: Record) -> int:
    counts = counts_at(state.counts, 0)
    return int(counts.specs if op.picked else counts.rows)


@kernel
def _is_rowwise(kind: int) -> bool:
    return kind == Kind.EMBED or kind == Kind.PICK or kind == Kind.COPY or kind == Kind.NORM


@kernel
def _is_linear(kind: int) -> bool:
    return kind == Kind.LINEAR or kind == Kind.LINEAR_ADD or kind == Kind.LINEAR_ACTIVATE


@kernel
def _task_count(state: Record, op: Record) -> int:
    counts, rows = counts_at(state.counts, 0), _rows(state, op)
    if _is_rowwise(op.kind):
        return ceil_div(rows, ROWS_IN_A_TASK)
    if _is_linear(op.kind):
        return int(band_count(state, op, rows) * op.panels)
    if op.kind == Kind.QUANTIZE:
        return int(op.panels)
    if op.kind == Kind.STORE_KV and counts.spans == counts.chunks:
        return 0  # Every span is the last of its chunk, so attention stores them all.
    return rows if op.kind == Kind.SAMPLE else counts.spans * state.kv_heads


@kernel
def _do_task(state: Record, op: Record, task: int, thread: int) -> None:
    rows = _rows(state, op)
    scratch = floats(state.scratch) + thread * state.scratch_stride
    if _is_rowwise(op.kind):
        for row in range(task * ROWS_IN_A_TASK, min(rows, (task + 1) * ROWS_IN_A_TASK)):
            compute_row(state, op, row, scratch)
    elif _is_linear(op.kind):
        linear_task(state, op, rows, task, scratch)
    elif op.kind == Kind.QUANTIZE:
        quantize_panel(op, task, scratch)
    elif op.kind == Kind.SAMPLE:
        sample(state, op, task, scratch)
    else:
        # A sequence's last span is stored by the task that attends, while its block is in cache.
        span, head = span_at(state.spans, task // state.kv_heads), task % state.kv_heads
        if (op.kind == Kind.ATTEND) == (span.last == 1):
            store_kv(state, op, span, head, scratch)
        if op.kind == Kind.ATTEND:
            attend(state, op, span, head, scratch)

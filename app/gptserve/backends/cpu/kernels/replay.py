"""Replays a table of entries on several threads, without the GIL.

An entry is published as a range of tasks for each thread. A thread that finishes its own range
takes from the others', and whoever finishes the last task publishes the next entry. So a thread
that is late, asleep or lending its core to the event loop delays nothing.
"""

from numba import types

from gptserve.backends.cpu.kernels.attention import store_kv
from gptserve.backends.cpu.kernels.attention_tasks import attention_task, plan_attention
from gptserve.backends.cpu.kernels.linear import band_count, group_by_expert, linear_task, tasks_per_band
from gptserve.backends.cpu.kernels.readers import (
    attention_at,
    counts_at,
    entry_at,
    matmul_at,
    quantizing_at,
    row_program_at,
    sampling_at,
    span_at,
    state_at,
)
from gptserve.backends.cpu.kernels.rounding import round_panel
from gptserve.backends.cpu.kernels.row_program import row_task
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
    fetch_line,
    floats,
    ints,
    kernel,
    longs,
    out_of_line,
)
from gptserve.backends.cpu.layout.records import Kind
from gptserve.backends.cpu.layout.sizes import (
    CURRENT,
    END,
    LEFT,
    LINE,
    PUBLISHED,
    RANGES,
    SHARES,
    SLOT_WORDS,
    STEPPING,
    UNFINISHED,
)
from gptserve.backends.cpu.layout.target import YIELD_SYMBOL

RECORD_WORDS = 128  # The records of two usual entries take about this many.
# Together these last about a millisecond, which bridges the gap between two steps.
SPINS_BEFORE_YIELD = 2000
YIELDS_BEFORE_SLEEP = 1000
# A thread stops looking for tasks after this many empty ranges in a row, since each look is a cache miss.
# It is an estimate.
EMPTY_RANGES_SEEN = 3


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

        finished, alone = _take_tasks(state, thread, alone), False
        if finished and atomic_add(counters + UNFINISHED, -finished) == finished:
            alone = _publish(state, counters[CURRENT] + 1, thread)


@kernel
def _take_tasks(state: Record, thread: int, alone: bool) -> int:
    """Do tasks from one range after another, and return how many.

    A claim that succeeds holds everyone at the current entry until it is counted as finished. No thread
    looks at every range, but none is left out: thread 0, which never sleeps, begins at the first, and whoever
    claims a range's last task goes on to the next.
    """
    counters, finished, empty = ints(state.counters), 0, 0
    share = thread
    if not alone and thread >= atomic_load(counters + SHARES):
        return 0  # An entry with few tasks would only be slowed by more threads that compete for them.
    while True:
        own = counters + (RANGES + share * SLOT_WORDS)
        empty += 1
        while atomic_load(own + LEFT) > 0:
            left = atomic_add(own + LEFT, -1)
            if left > 0:
                entry, task = entry_at(state.entries, counters[CURRENT]), own[END] - left
                if entry.kind == Kind.MICRO_BATCHES:
                    _replay_alone(state_at(longs(floats(entry.details))[1 + task], 0))
                else:
                    _do_task(state, entry, task, thread)
                finished, empty = finished + 1, 0
        shares = atomic_load(counters + SHARES)
        if alone or empty >= min(shares - 1, EMPTY_RANGES_SEEN):
            return finished
        share = (share + 1) % shares


@kernel
def _replay_alone(state: Record) -> None:
    """A whole step and its runs, on this thread."""
    out_of_line()
    while True:
        for index in range(state.entry_count):
            entry = entry_at(state.entries, index)
            for task in range(_prepare_tasks(state, entry)):
                _do_task(state, entry, task, 0)
        if not continue_runs(state):
            return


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
    """Open the next entry that has tasks. Returns whether it is for this thread alone."""
    counters, tasks = ints(state.counters), 0
    while not tasks:
        if index == state.entry_count:
            if entry_at(state.entries, index - 1).kind != Kind.SAMPLING or not continue_runs(state):
                atomic_store(counters + STEPPING, 0)
                return False
            index = 0
        counters[CURRENT], tasks = index, _prepare_tasks(state, entry_at(state.entries, index))
        index += 1
    counters[UNFINISHED], details = tasks, entry_at(state.entries, index - 1).details
    threads = min(state.threads, tasks)
    atomic_store(counters + SHARES, threads)
    # A late thread may claim tasks at once. In this order it finds every range after that one open too.
    for share in range(threads - 1, -1, -1):
        own = counters + (RANGES + (share if threads > 1 else thread) * SLOT_WORDS)
        end = tasks * (share + 1) // threads
        own[END] = end
        atomic_store(own + LEFT, end - tasks * share // threads)
    if threads > 1:
        atomic_add(counters + PUBLISHED, 1)
    # The next entry's records follow this one's, and a large model's weights have pushed them out of cache.
    for word in range(0, RECORD_WORDS, LINE):
        fetch_line(floats(details) + word)
    return bool(threads == 1)


@kernel
def _rows(state: Record, entry: Record) -> int:
    counts = counts_at(state.counts, 0)
    return int(counts.specs if entry.picked else counts.rows)


@kernel
def _prepare_tasks(state: Record, entry: Record) -> int:
    """Count an entry's tasks. For experts, that takes sorting the rows, which its tasks then rely on."""
    out_of_line()
    counts, rows = counts_at(state.counts, 0), _rows(state, entry)
    if entry.kind == Kind.ROW_PROGRAM:
        program = row_program_at(entry.details, 0)
        return int(ceil_div(rows, program.task_rows) * program.parts)
    if entry.kind == Kind.MATMUL:
        matmul = matmul_at(entry.details, 0)
        bands = group_by_expert(matmul, rows) if matmul.experts else band_count(state, matmul, rows)
        return int(bands * tasks_per_band(state, matmul, rows))
    if entry.kind == Kind.MICRO_BATCHES:
        return int(longs(floats(entry.details))[0])
    if entry.kind == Kind.QUANTIZING:
        return int(quantizing_at(entry.details, 0).panels)
    if entry.kind == Kind.ATTENTION:
        return plan_attention(state, attention_at(entry.details, 0), entry.picked)
    if entry.kind == Kind.STORE_KV and counts.spans == counts.chunks:
        return 0  # Every span is the last of its chunk, so attention stores them all.
    return rows if entry.kind == Kind.SAMPLING else counts.spans * attention_at(entry.details, 0).kv_heads


@kernel
def _do_task(state: Record, entry: Record, task: int, thread: int) -> None:
    out_of_line()
    rows = _rows(state, entry)
    scratch = floats(state.scratch) + thread * state.scratch_stride
    if entry.kind == Kind.ROW_PROGRAM:
        row_task(state, row_program_at(entry.details, 0), rows, entry.picked, task, thread, scratch)
    elif entry.kind == Kind.MATMUL:
        linear_task(state, matmul_at(entry.details, 0), rows, task, scratch)
    elif entry.kind == Kind.QUANTIZING:
        round_panel(quantizing_at(entry.details, 0), task, scratch)
    elif entry.kind == Kind.SAMPLING:
        sample(state, sampling_at(entry.details, 0), task, scratch)
    elif entry.kind == Kind.ATTENTION:
        attention_task(state, attention_at(entry.details, 0), entry.picked, task, scratch)
    else:
        layer = attention_at(entry.details, 0)
        span, head = span_at(state.spans, task // layer.kv_heads), task % layer.kv_heads
        if not span.last:
            store_kv(state, layer, span, head, scratch)

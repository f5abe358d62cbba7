"""Matmuls, with bias, activation and residual applied while a tile is still in L1.

With experts, a row of the matmul is a *choice*, which is numbered row * choice_count + its place in the row.
"""

from gptserve.backends.cpu.kernels.functions import activate
from gptserve.backends.cpu.kernels.indexing import as_index
from gptserve.backends.cpu.kernels.readers import band_at, matrix_at
from gptserve.backends.cpu.kernels.rowwise import copy
from gptserve.backends.cpu.kernels.tile import multiply, multiply_row, tile_rows
from gptserve.backends.cpu.language.primitives import (
    Pointer,
    Record,
    ceil_div,
    claim_line,
    floats,
    ints,
    kernel,
    out_of_line,
)
from gptserve.backends.cpu.language.vectors import load, store_at
from gptserve.backends.cpu.layout.records import Format
from gptserve.backends.cpu.layout.sizes import BAND_ROWS, LINE, STREAM_PREFETCH_WORDS, STREAMS
from gptserve.backends.cpu.layout.target import LANES, PANEL, TILE_ROWS

# These change the speed and no result. The distance was measured, and the size is an estimate.
PREFETCH_WORDS = 32 * PANEL  # A lone tile prefetches this far ahead of itself.
SMALL_LAYER_WORDS = 1 << 17  # Each core's own cache can hold a layer of 512 KiB.


@kernel
def band_count(state: Record, op: Record, rows: int) -> int:
    """For a small layer, a band for each thread: it costs less to share weights than to exchange rows."""
    small = op.panels * op.depth * PANEL <= SMALL_LAYER_WORDS and rows >= 8 * state.threads
    return max(ceil_div(rows, BAND_ROWS), state.threads if small else 0)


@kernel
def group_by_expert(op: Record, rows: int) -> int:
    """Sort the choices by their expert, cut them into bands of one expert each, and count those."""
    out_of_line()
    starts, order, choices = ints(op.expert_starts), ints(op.order), rows * op.choice_count
    for expert in range(op.experts):
        starts[expert] = 0
    for choice in range(choices):
        starts[_expert_of(op, choice)] += 1
    bands = first = 0
    for expert in range(op.experts):
        count, starts[expert] = starts[expert], first
        for at in range(0, count, BAND_ROWS):
            band = band_at(op.bands, bands)
            band.expert, band.first, band.rows = expert, first + at, min(BAND_ROWS, count - at)
            bands += 1
        first += count
    for choice in range(choices):
        expert = _expert_of(op, choice)
        order[starts[expert]] = choice
        starts[expert] += 1
    return bands


@kernel
def tasks_per_band(state: Record, op: Record, rows: int) -> int:
    """A task has one panel, or up to STREAMS if the rows are so few that memory is the limit."""
    if not _is_streamed(op, rows):
        return int(op.panels)
    shares = min(state.threads, op.panels)
    return int(shares * ceil_div(op.panels, shares * STREAMS))


@kernel
def linear_task(state: Record, op: Record, rows: int, task: int, scratch: Pointer) -> None:
    """Some panels times one band of rows. A gated panel has LANES gates, then what they multiply."""
    out_of_line()
    tasks = tasks_per_band(state, op, rows)
    band, index = divmod(task, tasks)
    if op.experts:
        chosen = band_at(op.bands, band)
        expert, first, band_rows = chosen.expert, chosen.first, chosen.rows
    else:
        bands = band_count(state, op, rows)
        expert, first = 0, rows * band // bands
        band_rows = rows * (band + 1) // bands - first
    matrix, end, step = matrix_at(op.matrices, expert), index + 1, 1
    if tasks < op.panels:
        # A thread's share is cut into streams. A task takes a panel from each, and the next task goes on.
        shares = min(state.threads, op.panels)
        step = tasks // shares
        share, place = divmod(index, step)
        index, end = op.panels * share // shares + place, op.panels * (share + 1) // shares
        if band_rows <= op.streamed_rows:
            _multiply_streams(op, matrix, first, band_rows, index, end, step, scratch)
            return
    for panel in range(index, end, step):
        _multiply_panel(op, matrix, first, band_rows, panel, step, scratch)


@kernel
def _is_streamed(op: Record, rows: int) -> bool:
    if op.experts:
        return bool(rows * op.choice_count <= op.streamed_rows * op.experts)
    return bool(rows <= op.streamed_rows)


@kernel
def _multiply_streams(
    op: Record, matrix: Record, first: int, rows: int, index: int, end: int, step: int, sums: Pointer
) -> None:
    """Take turns at the panels, a slice of depth at a time. Each sum keeps its order.

    The processor's prefetcher follows each stream, and so has more fetches under way than with one.
    """
    out_of_line()
    form, depth, streams, stream_sums = op.format, op.depth, ceil_div(end - index, step), rows * PANEL
    weights, biases = floats(matrix.weight) + index * depth * PANEL, floats(matrix.bias) + index * PANEL
    x, stride = _inputs(op, first, rows, sums + STREAMS * stream_sums)
    for panel in range(index, end, step):
        _claim_targets(op, panel, first, rows)
    together = rows == 1 and streams == STREAMS and form < Format.BYTES
    if together:
        multiply_row(depth, form, x, weights, biases, step, sums)
    for at in range(0, 0 if together else depth, op.slice_depth):
        for stream in range(streams):
            panel, out = weights + (stream * step * depth + at) * PANEL, sums + stream * stream_sums
            start, start_stride = (out, PANEL) if at else (biases + stream * step * PANEL, 0)
            multiply(
                rows, min(op.slice_depth, depth - at), form, x, stride, panel,
                start, start_stride, out, PANEL, panel + STREAM_PREFETCH_WORDS, PANEL,
            )  # fmt: skip
        x = x + op.slice_inputs
    for stream in range(streams):
        _write_results(op, index + stream * step, first, rows, sums + stream * stream_sums)


@kernel
def _multiply_panel(
    op: Record, matrix: Record, first: int, rows: int, index: int, step: int, scratch: Pointer
) -> None:
    """The panel that comes next is `step` further on."""
    panel, bias = floats(matrix.weight) + index * op.depth * PANEL, floats(matrix.bias) + index * PANEL
    whole = (index + 1) * PANEL <= op.size
    sums_are_results = whole and not (op.activation or op.residual or op.experts or op.narrow)

    # A lone tile prefetches just ahead of itself. Several tiles share the fetching of the next panel,
    # so that memory and arithmetic stay busy together.
    tiles = ceil_div(rows, tile_rows(op.format))
    ahead_step = ceil_div(PANEL, tiles)
    for tile in range(tiles):
        row = first + rows * tile // tiles
        count = first + rows * (tile + 1) // tiles - row
        ahead = panel + (PREFETCH_WORDS if tiles == 1 else op.depth * (step * PANEL + tile * ahead_step))
        x, stride = _inputs(op, row, count, scratch + TILE_ROWS * PANEL)
        _claim_targets(op, index, row, count)
        out, out_stride = scratch, PANEL
        if sums_are_results:
            out, out_stride = floats(op.target) + (row * op.target_stride + index * PANEL), op.target_stride
        multiply(count, op.depth, op.format, x, stride, panel, bias, 0, out, out_stride, ahead, ahead_step)
        if not sums_are_results:
            _write_results(op, index, row, count, scratch)


@kernel
def _inputs(op: Record, first: int, count: int, spare: Pointer) -> tuple[Pointer, int]:
    """Where the inputs of these rows are, and their stride."""
    if op.experts:
        stride = op.source_words + LINE
        return _gather_inputs(op, ints(op.order) + first, count, spare, stride), stride
    return floats(op.source) + first * op.source_stride, op.source_stride


@kernel
def _claim_targets(op: Record, panel: int, first: int, count: int) -> None:
    width = (LANES if op.gated else PANEL) // (2 if op.narrow else 1)  # It writes this many words of a row.
    for line in range(0, 0 if op.experts else width, LINE):
        for row in range(first, first + count):
            claim_line(floats(op.target) + (row * op.target_stride + panel * width + line))


@kernel
def _expert_of(op: Record, choice: int) -> int:
    row, place = choice // op.choice_count, choice % op.choice_count
    return as_index(floats(op.choices)[row * op.choices_stride + place], op.experts)


@kernel
def _gather_inputs(op: Record, choices: Pointer, count: int, spare: Pointer, stride: int) -> Pointer:
    """The inputs of these choices as rows that are `stride` apart."""
    for index in range(count):
        row, place = choices[index] // op.choice_count, choices[index] % op.choice_count
        source = floats(op.source) + (row * op.source_stride + place * op.choice_stride)
        if count == 1:
            return source
        copy(source, spare + index * stride, op.source_words, False)
    return spare


@kernel
def _write_results(op: Record, panel: int, first: int, count: int, sums: Pointer) -> None:
    size, activation, gated, narrow = op.size, op.activation, op.gated, op.narrow
    targets, target_stride, at = floats(op.target), op.target_stride, panel * (LANES if gated else PANEL)
    residuals, residual_stride, experts = op.residual, op.residual_stride, op.experts
    for done in range(count):
        row, begin = first + done, 0
        if experts:
            choice = ints(op.order)[row]
            row, begin = choice // op.choice_count, choice % op.choice_count * size
        low, high = load(sums + done * PANEL), load(sums + (done * PANEL + LANES))
        if activation:
            low = activate(low, activation)
            if gated:
                low = low * high
            else:
                high = activate(high, activation)
        elif residuals:
            residual = floats(residuals) + (row * residual_stride + at)
            low, high = low + load(residual), high + load(residual + LANES)
        store_at(targets + row * target_stride, begin + at, low, begin + size, narrow)
        if not gated:
            store_at(targets + row * target_stride, begin + at + LANES, high, begin + size, narrow)

"""Linear layers, with bias, activation and residual applied while a tile is still in L1."""

from gptserve.backends.cpu.kernels.records import Activation, Kind
from gptserve.backends.cpu.kernels.tile import LINE, multiply, tile_rows
from gptserve.backends.cpu.language.primitives import Pointer, Record, ceil_div, claim_line, floats, kernel
from gptserve.backends.cpu.language.target import LANES, PANEL
from gptserve.backends.cpu.language.vectors import Vector, exp, fma, load, maximum, store, store_at

# These three are estimates from the sizes of caches. Each changes the speed, and none changes a result.
BAND_ROWS = 192  # A task has at most this many rows, whose inputs stay in cache while the panels stream past.
PREFETCH_WORDS = 1024  # A lone tile prefetches 4 KiB ahead of itself.
SMALL_LAYER_WORDS = 1 << 17  # Each core's own cache can hold a layer of 512 KiB.


@kernel
def band_count(state: Record, op: Record, rows: int) -> int:
    """For a small layer, a band for each thread: it costs less to share weights than to exchange rows."""
    small = op.panels * op.depth * PANEL <= SMALL_LAYER_WORDS and rows >= 8 * state.threads
    return max(ceil_div(rows, BAND_ROWS), state.threads if small else 0)


@kernel
def linear_task(state: Record, op: Record, rows: int, task: int, scratch: Pointer) -> None:
    """One panel times one band of rows. A gated panel has LANES gates, then what they multiply."""
    bands, panels = band_count(state, op, rows), op.panels
    band, index = task // panels, task % panels
    first = rows * band // bands
    band_rows = rows * (band + 1) // bands - first
    panel = floats(op.weight) + index * op.depth * PANEL
    bias = floats(op.bias) + index * PANEL
    gated = op.kind == Kind.LINEAR_ACTIVATE and state.gated
    width = (LANES if gated else PANEL) // (2 if op.narrow else 1)  # It writes this many words of a row.

    # A lone tile is bound by memory, and prefetches just ahead of itself. Several tiles
    # share the fetching of the next panel, so that memory and arithmetic stay busy together.
    tiles = ceil_div(band_rows, tile_rows(op.format))
    ahead_step = ceil_div(PANEL, tiles)
    for tile in range(tiles):
        row = first + band_rows * tile // tiles
        count = first + band_rows * (tile + 1) // tiles - row
        ahead = panel + (PREFETCH_WORDS if tiles == 1 else op.depth * (PANEL + tile * ahead_step))
        for line in range(0, width, LINE):
            for written in range(row, row + count):
                claim_line(floats(op.target) + (written * op.target_stride + index * width + line))
        x = floats(op.source) + row * op.source_stride
        multiply(
            count,
            op.depth,
            op.format,
            x,
            op.source_stride,
            panel,
            bias,
            0,
            scratch,
            PANEL,
            ahead,
            ahead_step,
        )
        for done in range(count):
            sums, target = scratch + done * PANEL, floats(op.target) + (row + done) * op.target_stride
            if gated:
                value = _activate(load(sums), state.activation) * load(sums + LANES)
                store_at(target, index * LANES, value, op.size, op.narrow)
                continue
            for lane in range(0, PANEL, LANES):
                value, at = load(sums + lane), index * PANEL + lane
                if op.kind == Kind.LINEAR_ACTIVATE:
                    store_at(target, at, _activate(value, state.activation), op.size, op.narrow)
                else:
                    store(target + at, value + load(target + at) if op.kind == Kind.LINEAR_ADD else value)


@kernel
def _activate(x: Vector, activation: int) -> Vector:
    positive = maximum(0.0, x)
    if activation == Activation.RELU:
        return positive
    if activation == Activation.RELU2:
        return positive * positive
    if activation == Activation.GELU:
        # This is the normal tail, from Abramowitz and Stegun 26.2.17 (error below 1e-7).
        size = maximum(0.0 - x, x)
        t = 1.0 / fma(size, 0.2316419, 1.0)
        series = fma(
            fma(fma(fma(1.330274429, t, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.31938153
        )
        return positive - size * series * t * exp(x * x * -0.5) * 0.3989422804014327
    # SiLU and the tanh form of GELU are both x * sigmoid(u).
    u = x if activation == Activation.SILU else x * fma(x * x, 0.07135481627260025, 1.5957691216057308)
    return x / (1.0 + exp(0.0 - maximum(-87.0, u)))

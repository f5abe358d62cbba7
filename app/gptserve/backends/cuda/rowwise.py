"""Kernels that work on rows one by one: the embedding, a norm on its own, and picking rows."""

import triton.language as tl

from gptserve.backends.cuda.language import STRIP, Value, kernel, moments, normalized, word_of
from gptserve.backends.tables import SPEC, words_in

ROWS = tl.constexpr(16)
SPEC_WORDS, SPEC_ROW = tl.constexpr(words_in(SPEC)), word_of(SPEC, "row")


@kernel
def _tile(count: Value, width: Value) -> Value:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[None, :]
    live = rows < tl.load(count)
    return rows, columns, live, live & (columns < width)


@kernel
def embed(
    count: Value, tokens: Value, positions: Value, embedding: Value, position_table: Value,
    out: Value, width: Value, scale: Value,
) -> None:  # fmt: skip
    rows, columns, live, inside = _tile(count, width)
    token = tl.load(tokens + rows, live, 0).to(tl.int64)
    x = tl.load(embedding + token * width + columns, inside).to(tl.float32) * scale
    if position_table is not None:
        x += tl.load(position_table + tl.load(positions + rows, live, 0) * width + columns, inside)
    tl.store(out + rows * width + columns, x, inside)


@kernel
def pick(count: Value, specs: Value, x: Value, out: Value, width: Value) -> None:
    rows, columns, live, inside = _tile(count, width)
    source = tl.load(specs + rows * SPEC_WORDS + SPEC_ROW, live, 0)
    tl.store(out + rows * width + columns, tl.load(x + source * width + columns, inside), inside)


@kernel
def normalize(
    count: Value, x: Value, norm: Value, eps: Value, WIDTH: tl.constexpr, CENTRED: tl.constexpr
) -> None:
    """Normalise the rows in place."""
    rows, strip, live, _ = _tile(count, WIDTH)
    x += rows * WIDTH
    mean, scale = moments(x, live, eps, WIDTH, CENTRED)
    tl.debug_barrier()
    for start in range(0, WIDTH, STRIP):
        columns = start + strip
        inside = live & (columns < WIDTH)
        tl.store(
            x + columns, normalized(tl.load(x + columns, inside), mean, scale, norm, columns, WIDTH), inside
        )

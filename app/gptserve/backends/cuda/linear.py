"""Linear layers, with the norm before them and all that follows them fused in.

No sum is split between programs, and every tile shape walks the inputs in the same steps with the
same instruction. So a row's result does not depend on its bucket or on its neighbours.
"""

import triton.language as tl

from gptserve.backends.cuda.language import Value, kernel, moments, normalized


@kernel
def _product(
    x: Value, live: Value, weight: Value, bias: Value, columns: Value, present: Value,
    norm: Value, eps: Value, INPUTS: tl.constexpr, CENTRED: tl.constexpr, DEPTH: tl.constexpr,
) -> Value:  # fmt: skip
    """norm(x) @ weight.T + bias in float32, for [rows, 1] pointers `x` and [1, columns] indices."""
    if norm is not None:
        mean, scale = moments(x, live, eps, INPUTS, CENTRED)
    weight += columns.to(tl.int64) * INPUTS
    total = tl.zeros((x.shape[0], columns.shape[1]), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        left = tl.load(x + depth[None, :], live & (depth[None, :] < INPUTS), 0.0)
        if norm is not None:
            left = normalized(left, mean, scale, norm, depth[None, :], INPUTS)
        right = tl.load(weight + depth[:, None], present & (depth[:, None] < INPUTS), 0.0)
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
    return total + tl.load(bias + columns, present, 0.0)


@kernel
def _pairs(y: Value) -> Value:
    """The even columns and the odd ones."""
    return tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))


@kernel
def _activate(x: Value, ACTIVATION: tl.constexpr) -> Value:
    if ACTIVATION == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        y = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif ACTIVATION == "silu":
        y = x * tl.sigmoid(x)
    elif ACTIVATION == "relu":
        y = tl.where(x < 0, 0.0, x)
    else:
        tl.static_assert(ACTIVATION == "relu2")
        y = tl.where(x < 0, 0.0, x * x)
    return y


@kernel
def linear(
    count: Value, x: Value, weight: Value, bias: Value, outputs: Value, norm: Value, eps: Value, out: Value,
    INPUTS: tl.constexpr, CENTRED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    """With GATED, each gate row of the weight is followed by the row that it multiplies."""
    row_count = tl.load(count)
    if tl.program_id(0) * ROWS >= row_count:
        return
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = rows < row_count
    y = _product(
        x + rows * INPUTS, live, weight, bias, columns, columns < outputs, norm, eps, INPUTS, CENTRED, DEPTH
    )

    if GATED:
        gate, up = _pairs(y)
        y = _activate(gate, ACTIVATION) * up
        columns = tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        outputs = outputs // 2
    elif ACTIVATION is not None:
        y = _activate(y, ACTIVATION)
    out += rows.to(tl.int64) * outputs + columns
    inside = live & (columns < outputs)
    if ADD:
        y += tl.load(out, inside)
    tl.store(out, y, inside)


@kernel
def project_qkv(
    count: Value, x: Value, weight: Value, bias: Value, outputs: Value, norm: Value, eps: Value,
    queries: Value, keys: Value, values: Value, query_width: Value, kv_width: Value,
    positions: Value, row_blocks: Value, lists: Value, head_gain: Value, rotary: Value,
    INPUTS: tl.constexpr, CENTRED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes queries, and this layer's keys and values into the pool, normalised and rotated.

    The two elements that rotate together are neighbours. With QK norm, a tile is exactly one head.
    """
    row_count = tl.load(count)
    if tl.program_id(0) * ROWS >= row_count:
        return
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < row_count
    position = tl.load(positions + rows, live, 0)
    block = tl.load(lists + tl.load(row_blocks + rows, live, 0) + position // BLOCK_SIZE, live, 0)

    STEP: tl.constexpr = COLUMNS if head_gain is None else HEAD_SIZE
    first = tl.program_id(1) * STEP
    columns = first + tl.arange(0, COLUMNS)[None, :]
    present = columns < tl.minimum(first + STEP, outputs)
    x += rows * INPUTS
    y = _product(x, live, weight, bias, columns, present, norm, eps, INPUTS, CENTRED, DEPTH)

    first_value = query_width + kv_width
    if head_gain is not None:
        gain = tl.load(head_gain + columns, present & (columns < first_value), 0.0)
        scale = tl.rsqrt(tl.sum(y * y, axis=1, keep_dims=True) / HEAD_SIZE + eps)
        y = tl.where(columns < first_value, y * scale * gain, y)
    if rotary is not None:
        even = first + 2 * tl.arange(0, COLUMNS // 2)[None, :]
        angles = rotary + position * HEAD_SIZE + even % HEAD_SIZE // 2
        turns = live & (even < first_value)
        cos, sin = tl.load(angles, turns, 1.0), tl.load(angles + HEAD_SIZE // 2, turns, 0.0)
        a, b = _pairs(y)
        y = tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), (ROWS, COLUMNS))

    inside = live & present
    slot = (block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE) * kv_width
    tl.store(queries + rows * query_width + columns, y, inside & (columns < query_width))
    tl.store(
        keys + slot + (columns - query_width), y, inside & (columns >= query_width) & (columns < first_value)
    )
    tl.store(values + slot + (columns - first_value), y, inside & (columns >= first_value))

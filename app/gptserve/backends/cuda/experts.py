"""Mixtures of experts: choices are grouped by expert on the device, and each group is multiplied in tiles.

Choice `i` is the `i % CHOICES`th of row `i // CHOICES`. Every choice has a place, so no token is dropped, and
an expert that nobody chose gets no tile, so its weights are not read.
"""

import triton.language as tl

from gptserve.backends.cuda.functions import as_index
from gptserve.backends.cuda.language import Value, kernel, shared_kernel
from gptserve.backends.cuda.linear import product, store_activated

LANES = tl.constexpr(1024)


@kernel
def _chosen(chosen: Value, stride: Value, start: Value, total: Value, CHOICES: tl.constexpr) -> Value:
    """Some choices, and the expert of each. Those past the end get an expert that does not exist."""
    choice = start + tl.arange(0, LANES)
    named = tl.load(
        chosen + (choice // CHOICES).to(tl.int64) * stride + choice % CHOICES, choice < total, 0.0
    )
    return choice, tl.where(choice < total, as_index(named, tl.num_programs(0)), tl.num_programs(0))


@shared_kernel
def group_choices(
    count: Value, chosen: Value, stride: Value, order: Value, sizes: Value, CHOICES: tl.constexpr
) -> None:
    """Sort the choices by expert into `order`, and count them in `sizes`. Each expert has a program."""
    expert, total = tl.program_id(0), tl.load(count) * CHOICES
    first = tl.full((), 0, tl.int32)
    for start in range(0, total, LANES):
        first += tl.sum((_chosen(chosen, stride, start, total, CHOICES)[1] < expert).to(tl.int32))
    end = first
    for start in range(0, total, LANES):
        choice, experts = _chosen(chosen, stride, start, total, CHOICES)
        own = (experts == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own) - 1, choice, own == 1)
        end += tl.sum(own)
    tl.store(sizes + expert, end - first)


@kernel
def expert_linear(
    order: Value, sizes: Value, x: Value, weight: Value, bias: Value, outputs: Value, out: Value,
    INPUTS: tl.constexpr, STRIDE: tl.constexpr, TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    EXPERTS: tl.constexpr, CHOICES: tl.constexpr, CHOICE_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one expert's choices. `sizes` is padded with zeros to EXPERTS, a power of two."""
    experts, tile = tl.arange(0, EXPERTS), tl.program_id(0)
    size = tl.load(sizes + experts)
    tiles = (size + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles) <= tile  # These experts' tiles all come before this one.
    expert = tl.sum(earlier.to(tl.int32))
    if expert == EXPERTS:
        return
    members = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)[:, None]
    live = members < tl.load(sizes + expert)
    choice = tl.load(order + tl.sum(tl.where(earlier, size, 0)) + members, live, 0).to(tl.int64)

    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight += expert.to(tl.int64) * outputs * INPUTS
    if bias is not None:
        bias += expert.to(tl.int64) * outputs
    x += choice // CHOICES * STRIDE + choice % CHOICES * CHOICE_STRIDE
    y = product(
        x, live, weight, bias, outputs, columns, columns < outputs, None, None, None,
        INPUTS, False, TRANSPOSED, DEPTH,
    )  # fmt: skip
    store_activated(y, out, choice, live, outputs, None, ACTIVATION, GATED)

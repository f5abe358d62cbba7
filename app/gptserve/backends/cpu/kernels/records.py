"""The tables that Python fills and the kernels read. A pointer is held as its address."""

from enum import IntEnum

import numpy as np

from gptserve.backends.cpu.language.primitives import record_reader
from gptserve.backends.interface import ADJUSTMENT
from gptserve.backends.tables import COUNTS, DRAW, KEY, PICK, SPAN


class Kind(IntEnum):
    EMBED = 0
    PICK = 1
    COPY = 2  # to a matmul's input format
    NORM = 3
    LINEAR = 4
    LINEAR_ADD = 5
    LINEAR_ACTIVATE = 6
    STORE_KV = 7
    ATTEND = 8
    SAMPLE = 9
    QUANTIZE = 10  # a linear layer's weights, once, at load


class Format(IntEnum):
    """What a word of a panel holds, along the summed axis."""

    FLOATS = 0  # a float32
    PAIRS = 1  # two bfloat16
    BYTES = 2  # four int8; see `quantizing`


class Activation(IntEnum):
    GELU = 0
    GELU_TANH = 1
    RELU = 2
    RELU2 = 3
    SILU = 4


def _record(integers: str, floats: str = "", flags: str = "") -> np.dtype[np.void]:
    kinds = ((integers, np.int64), (floats, np.float32), (flags, np.bool_))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# One operation of the forward pass, from the rows at `source` to the rows at `target`.
OP = _record(
    "kind source source_stride target target_stride"
    " size"  # elements in a target row
    " panels depth format"  # of the weights: how many, the words down each, and what a word holds
    " weight bias"  # for attention, the weights of the query norm and of the key norm
    " smoothing"  # where the target is int8: see `quantizing`
    " layer",
    flags="picked"  # only the rows with a draw are wanted
    " narrow",  # the target is bfloat16
)

STATE = _record(
    "threads"  # that work on this step
    " counts tokens positions row_blocks spans draws keys lists picks"  # the step's tables
    " ops op_count counters scratch scratch_stride zeros"
    " context heads kv_heads head_size activation rotary"
    " pool block_stride"  # the pool is [block, layer, KV head], each a key panel and value panels
    " kv_format key_depth value_depth value_panels head_stride"
    " head_room score_stride",  # words for one head, and for one row of scores, in scratch
    "norm_eps score_scale embedding_scale",
    "gated centred"  # centred: a LayerNorm, not an RMSNorm
    " paired"  # KV is bfloat16
    " narrow",  # and so are the queries and the attention weights
)

counts_at = record_reader(COUNTS)
op_at = record_reader(OP)
span_at = record_reader(SPAN)
draw_at = record_reader(DRAW)
key_at = record_reader(np.dtype([("key", KEY)]))
pick_at = record_reader(PICK)
state_at = record_reader(STATE)
adjustment_at = record_reader(ADJUSTMENT)

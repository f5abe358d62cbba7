"""The tables that Python fills and the kernels read. A pointer is held as its address."""

from enum import IntEnum

import numpy as np

from gptserve.backends.cpu.language.primitives import record_reader
from gptserve.backends.interface import ADJUSTMENT
from gptserve.backends.tables import COUNTS, KEY, RESULT, SPAN, SPEC


class Kind(IntEnum):
    """What an operation does. The numbers mean nothing."""

    EMBED = 0
    PICK = 1  # This gathers the rows that are sampled from.
    COPY = 2  # This converts to a matmul's input format.
    NORM = 3
    LINEAR = 4
    LINEAR_ADD = 5
    LINEAR_ACTIVATE = 6
    STORE_KV = 7
    ATTEND = 8
    SAMPLE = 9
    QUANTIZE = 10  # This rounds a linear layer's weights, once, at load.


class Format(IntEnum):
    """What a word of a panel holds, along the summed axis."""

    FLOATS = 0  # a float32
    PAIRS = 1  # two bfloat16
    BYTES = 2  # four int8; see `quantizing`


class Activation(IntEnum):
    """The model's activations, as numbers that a kernel can branch on."""

    GELU = 0
    GELU_TANH = 1
    RELU = 2
    RELU2 = 3
    SILU = 4


def _record(integers: str, floats: str = "", flags: str = "") -> np.dtype[np.void]:
    kinds = ((integers, np.int64), (floats, np.float32), (flags, np.bool_))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# This is one operation of the forward pass, from the rows at `source` to the rows at `target`.
OP = _record(
    "kind source source_stride target target_stride"
    " size"  # A target row has this many elements.
    " panels depth format"  # The weights have this many panels, this many words deep, in this format.
    " weight bias"  # For attention, these are the weights of the query norm and of the key norm.
    " smoothing"  # This is set where the target is int8: see `quantizing`.
    " layer",
    flags="picked"  # Only the rows that are sampled from are wanted.
    " narrow",  # The target is bfloat16.
)

STATE = _record(
    "threads"  # This many work on the current step.
    " counts tokens positions row_blocks spans specs run_keys lists results"  # These are the step's tables.
    " ops op_count counters scratch scratch_stride zeros"
    " context heads kv_heads head_size activation rotary"
    " pool block_stride"  # The pool is [block, layer, KV head], and each has a key panel and value panels.
    " kv_format key_depth value_depth value_panels head_stride"
    " head_room score_stride",  # In scratch, a head and a row of scores take this many words.
    "norm_eps score_scale embedding_scale",
    "gated centred"  # A centred norm is a LayerNorm, and any other an RMSNorm.
    " paired"  # KV is bfloat16.
    " narrow",  # The queries and the attention weights are bfloat16 too.
)

counts_at = record_reader(COUNTS)
op_at = record_reader(OP)
span_at = record_reader(SPAN)
spec_at = record_reader(SPEC)
key_at = record_reader(np.dtype([("key", KEY)]))
result_at = record_reader(RESULT)
state_at = record_reader(STATE)
adjustment_at = record_reader(ADJUSTMENT)

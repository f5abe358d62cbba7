"""The tables that Python fills and the kernels read. A pointer is held as its address, and 0 is none."""

from enum import IntEnum, auto

import numpy as np


class Kind(IntEnum):
    """What an entry of the table does. Its details are a record of the same name."""

    ROW_PROGRAM = auto()
    MATMUL = auto()
    STORE_KV = auto()  # Its details are those of the attention that follows.
    ATTENTION = auto()
    SAMPLING = auto()
    QUANTIZING = auto()  # This rounds a matrix, once, at load.
    MICRO_BATCHES = auto()  # Its details are a count and that many addresses of states, each for one thread.


class StepKind(IntEnum):
    """What a step of a row program does."""

    COPY = auto()  # Only this and a norm of one group can write bfloat16.
    QUANTIZE = auto()
    NORM = auto()
    TOKEN = auto()
    POSITION = auto()
    LOOKUP = auto()
    INTEGER_PROGRAM = auto()
    SELECT = auto()
    ELEMENTWISE = auto()
    SUM = auto()
    MAX = auto()
    ROTARY = auto()
    ROUTE = auto()
    GATHER = auto()
    STORE_LAG = auto()
    LOAD_LAG = auto()


class Row(IntEnum):
    """Which row of its buffer an operand is."""

    OWN = 0
    TOKEN = 1  # A sample reads a buffer of tokens at its token's row.
    THREAD = 2  # A local buffer has a row for each thread.


class Format(IntEnum):
    """What a word of a panel holds, along the summed axis."""

    FLOATS = 0  # a float32
    PAIRS = 1  # two bfloat16
    HALVES = 2  # two float16 of neighbouring outputs, so that a row of words has two rows of depth
    BYTES = 3  # four int8; this and the next are the integer formats of `quantizing`
    NIBBLES = 4  # eight 4-bit levels


class Function(IntEnum):
    """The graph's elementwise functions, as numbers that a kernel can branch on. None of them is 0."""

    GELU = auto()
    GELU_TANH = auto()
    RELU = auto()
    RELU2 = auto()
    SILU = auto()
    ABS = auto()
    COS = auto()
    ERF = auto()
    EXP = auto()
    FLOOR = auto()
    LOG = auto()
    ROUND = auto()
    RSQRT = auto()
    SIGMOID = auto()
    SIN = auto()
    SQRT = auto()
    TANH = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    EQUAL = auto()
    LESS = auto()
    WHERE = auto()


class IntegerFunction(IntEnum):
    """The functions of an integer program."""

    CONSTANT = auto()  # It gives its `left` field.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    FLOOR_DIVIDE = auto()
    REMAINDER = auto()
    AND = auto()
    OR = auto()
    XOR = auto()


def _record(integers: str, floats: str = "", flags: str = "") -> np.dtype[np.void]:
    kinds = ((integers, np.int64), (floats, np.float32), (flags, np.bool_))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# A `picked` entry works only on the rows that are sampled from. A `narrow` target holds bfloat16.
ENTRY = _record("kind details", flags="picked")

# A task takes `task_rows` rows, and one of the `parts` in which their features are split.
ROW_PROGRAM = _record("steps step_count task_rows parts part_size")
STEP = _record(
    "kind operands"  # The operands are the target and then the inputs.
    " size"  # The target has this many features.
    " groups group"  # The first input has this many groups, of this many features each.
    " count"  # This counts a table's rows or records, a group's choices, turned features or lagged tokens.
    " function"
    " table stride"  # A stride is that of a table's rows, or of the pool's blocks.
    " panel"  # A table has this many rows side by side, so it is row-major with 1.
    " format smoothing"  # These are of a table, or of the layer that a row is quantized for.
    " gain gain_stride bias bias_stride",  # These strides are 0 if a norm's groups share the vector.
    "eps",
    "narrow centred interleaved",  # A centred norm is a LayerNorm.
)
# A `broadcast` operand is one feature. A `split` one is read from where the task's part begins.
OPERAND = _record("address stride row", flags="broadcast split")
# This is `repeats` spans of a select, each of which starts `advance` features after the one before.
SELECTION = _record("operand start count stride repeats advance")
INTEGER_STEP = _record("function left right")

MATMUL = _record(
    "source source_stride target target_stride residual residual_stride"
    " size"  # Each matrix gives this many results.
    " matrices panels depth format"  # Each has this many panels, this many words deep, in this format.
    " activation"
    " streamed_rows"  # With up to this many rows, several panels are read at once, a slice at a time.
    " slice_depth slice_inputs"  # A slice is this many words of a panel's depth, and of a row of inputs.
    " experts choices choices_stride choice_count"  # All these and the following are 0 without experts.
    " source_words choice_stride"  # A choice's input has this many words, and the next is this far on.
    " expert_starts order bands",  # This is where `group_by_expert` writes.
    flags="gated narrow",
)
MATRIX = _record("weight bias")
BAND = _record("expert first rows")  # These are places in `order`.

ATTENTION = _record(
    "queries keys"  # Each is a HEADS record.
    " values values_stride target target_stride key_size value_size window"
    " kv_heads group"  # Each KV head serves a group of this many query heads.
    " pool block_stride"  # The layer's part of a block has a key panel and value panels for each KV head.
    " key_depth value_panels head_stride"
    " distance_bias distances sinks",  # The emitter reverses the bias.
    "scale soft_cap",
    "sliding narrow",
)
HEADS = _record("source source_stride gain rotary turned", "eps", "norm_first")
# This is a span's splits from `first` to before `end`. It has no `partials` if the span is not cut.
PIECE = _record("span first end partials")

SAMPLING = _record("source source_stride size")
QUANTIZING = _record(
    "source panels depth format size"  # The source is float panels, with this many inputs.
    " target target_format bias"
    " smoothing"  # Each input has a centre, a spread and an importance.
)

STATE = _record(
    "threads"  # This many work on the current step.
    " counts tokens positions row_blocks spans specs lists results"  # These are the step's tables.
    " entries entry_count counters scratch scratch_stride zeros"
    " context kv_format value_depth lag_width"
    " pieces partials partial_words"  # `attention_tasks` shares these between threads.
    " head_room",  # A query, or its partial, takes this many words.
    flags="paired"  # KV is bfloat16.
    " narrow",  # The queries and the attention weights are bfloat16 too.
)

"""The sizes and offsets, in words, of the memory that Python sets aside for the kernels."""

from gptserve.backends.cpu.layout.records import Format
from gptserve.backends.cpu.layout.target import LANES, PANEL, TILE_ROWS
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.graph.check import MAX_INTEGER_STEPS

LINE = 16  # A cache line has this many words.
# A matmul's task has at most this many rows, whose inputs stay in cache while the panels stream past.
# It is an estimate from the sizes of caches, and changes no result.
BAND_ROWS = 192
# With few rows, a task reads this many panels at once. On a Zen 3, one core then reads a quarter faster,
# and eight streams are no better.
STREAMS = 4
STREAM_PREFETCH_WORDS = 192  # Streams share the fetches that can be under way. It was measured there too.

# Attention takes its keys in splits that begin at multiples of this, which decides the order of its sums.
# A tile's scores then fit in L1, and a split's keys and values in L2.
SPLIT_KEYS = 256
SCORE_STRIDE = SPLIT_KEYS + LINE
BLOCK_LIST_WORDS = round_up(2 * (SPLIT_KEYS // PANEL + 1), LINE)  # These are addresses, of two words each.
# These two are estimates, and change no result. With a few tasks each, threads end at about the same time.
PIECES_PER_THREAD = 4
PARTIAL_WORDS_PER_THREAD = 1 << 20

# `kernels/quantizing.py` describes the integer formats.
GROUP = 64
GROUP_WORDS = GROUP // 4
INPUT_SCALE, INPUT_START, INPUT_SUM = range(GROUP_WORDS, GROUP_WORDS + 3)  # These follow a group's bytes.
INPUT_STEP = GROUP_WORDS + 3  # A group of inputs takes this many words.

# Counters lie in slots of two cache lines, so that each slot has one writer at a time, or nearly.
SLOT_WORDS = 32
PUBLISHED = 0  # This counts the entries that were opened to several threads.
STEPPING = 1  # This is 1 from the start of a step to its end.
CURRENT = 2  # This is the index of the open entry.
PIECES = 3  # The open attention has listed this many pieces, or none if it has cut no span.
SHARES = 4  # The open entry's tasks are in this many ranges.
UNFINISHED = SLOT_WORDS  # The open entry has this many tasks that are not done.
RANGES = 2 * SLOT_WORDS  # From here on, each thread has a slot for its range of tasks.
LEFT, END = 0, 1  # A range has this many unclaimed tasks, and ends before this one.


def scratch_words(head_room: int, group: int, vocabulary: int, inputs: int) -> int:
    """A thread's scratch memory, which holds what one task needs. `inputs` is the widest of any matmul."""
    return max(
        # Attention has a span's partials and queries, a split's blocks, and a tile's scores and partials.
        2 * PANEL * group * head_room + BLOCK_LIST_WORDS + TILE_ROWS * (SCORE_STRIDE + head_room),
        # The sampler has the adjusted logits, the candidates' values, their ids, and a spare row.
        4 * (vocabulary + 2 * LANES),
        # A matmul has a tile's sums for each stream, and its inputs if they have to be gathered.
        TILE_ROWS * (STREAMS * PANEL + inputs + LINE),
        # An integer program has a 64-bit value for each of its steps.
        2 * MAX_INTEGER_STEPS,
        # Quantizing has a group of weights, or a row of inputs.
        GROUP * LANES + inputs,
    )


def level_words(form: int) -> int:
    """The rows of words that a group's levels take in an integer format. One more row follows them."""
    return GROUP_WORDS if form == Format.BYTES else GROUP_WORDS // 2


def depth_of(inputs: int, paired: bool) -> int:
    """The words that `inputs` values take."""
    return ceil_div(inputs, 2) if paired else inputs

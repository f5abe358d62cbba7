"""Tile shapes and launch options: the one place to tune the kernels. So far they are reasoned, not timed."""

from collections.abc import Iterable
from typing import NamedTuple

from triton import next_power_of_2

from gptserve_model.arithmetic import ceil_div

BLOCK_SIZE = 64  # A KV block has this many tokens, which is a multiple of every key tile.
KEY_TILE_BYTES = 16 << 10  # The tiles of keys and values must fit in Turing's 64 KiB of shared memory.
LARGEST_HEAD = 256  # A tile holds this much of a head, which is the whole of every usual one.
MOST_HEADS = 32  # One program attends for this many query heads, whose sums must fit in its registers.
ROW_TILE = 2048  # A row program works on this many features at a time, which is 8 for each thread.


class Chip(NamedTuple):
    """What the choice of tiles needs to know of a GPU."""

    processors: int
    generation: int  # This is the major compute capability.


def linear_tile(rows: int, outputs: int, itemsize: int, chip: Chip, head_size: int = 0) -> dict[str, int]:
    """Narrow tiles when that is what keeps every processor reading weights. `head_size` asks for a head.

    Results are the same for every bucket only while DEPTH depends on nothing but weights and chip,
    and ROWS stays under 64, from where Hopper multiplies with another instruction.
    """
    tile_rows = 16 if rows <= 16 else 32
    columns = 64 if ceil_div(rows, tile_rows) * ceil_div(outputs, 64) >= chip.processors else 16
    # Triton uses tensor cores from Ampere on, for 16 bits. Without them a deep tile spills registers.
    depth = 128 if itemsize == 2 and chip.generation >= 8 else 32
    if head_size:  # Every bucket gets one shape, because the order of the head's norm follows the shape.
        tile_rows, columns = 16, max(16, next_power_of_2(head_size))
        depth = max(16, min(depth, 64 * depth // columns))
    return {
        "ROWS": tile_rows,
        "COLUMNS": columns,
        "DEPTH": depth,
        "num_warps": 4,
        "num_stages": 5 if tile_rows == columns == 16 else 3,
        "enable_fp_fusion": False,  # With fusion, the compiler could round differently for each shape.
    }


def attention_tile(group: int, key_size: int, value_size: int, itemsize: int) -> dict[str, int]:
    heads = min(group, MOST_HEADS)
    key_lanes, value_lanes = (max(16, next_power_of_2(size)) for size in (key_size, value_size))
    keys = min(BLOCK_SIZE, max(16, KEY_TILE_BYTES // (max(key_lanes, value_lanes) * itemsize)))
    if max(key_lanes, value_lanes) > LARGEST_HEAD:  # Two parts of the head are in shared memory at once.
        key_lanes, value_lanes = min(key_lanes, LARGEST_HEAD // 2), min(value_lanes, LARGEST_HEAD // 2)
    return {
        "HEADS": heads,
        "QUERIES": max(16, next_power_of_2(heads)),
        "KEYS": keys,
        "KEY_LANES": key_lanes,
        "VALUE_LANES": value_lanes,
        "num_warps": 4,
        # A tile's address is itself loaded, so with fewer stages no tile is loaded while another is used.
        "num_stages": 5 if key_size <= key_lanes else 1,
    }


def span_rows(groups: Iterable[int]) -> int:
    """The rows that one program of attention can take in every layer, given their query heads to a KV head.

    It divides a block: a row that overflows spoils its span, which must not reach into a shared block.
    """
    return max(1, 16 // next_power_of_2(max(groups, default=1)))


class RowTile(NamedTuple):
    """The part of its rows that a row program works on at a time. It is the same for every bucket."""

    rows: int
    columns: int
    warps: int = 8


def row_tile(widest: int) -> RowTile:
    columns = min(ROW_TILE // 2, max(64, next_power_of_2(widest)))
    return RowTile(ROW_TILE // columns, columns)

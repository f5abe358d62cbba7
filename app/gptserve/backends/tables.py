"""A step's chunks as flat tables in one block of memory, and its picks read back. Kernels use these."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.interface import ADJUSTMENT, Capacity, Chunk, SampledToken
from gptserve.backends.settings import MAX_LOGPROBS
from gptserve_model.config import ModelConfig

WORD, KEY = np.dtype(np.int32), np.dtype(np.int64)
COUNTS = np.dtype([("rows", WORD), ("chunks", WORD), ("spans", WORD), ("draws", WORD)])

# Consecutive rows of one sequence, whose positions do not cross a multiple of `span_rows`.
SPAN = np.dtype(
    [
        ("row", WORD),
        ("rows", WORD),
        ("position", WORD),
        ("blocks", WORD),  # where the sequence's blocks are listed in `lists`
        ("wanted", WORD),  # how many of its last rows have a draw
        ("last", WORD),  # 1 if no later span of this step reads its KV
    ]
)
DRAW = np.dtype(
    [
        ("noise_key", np.int64),
        ("row", WORD),
        ("top_k", WORD),
        ("logprobs", WORD),
        ("adjustments", WORD),  # where they are listed in `lists`
        ("adjustment_count", WORD),
        ("allowed", WORD),  # where its mask is in `lists`, or -1
        ("forced", WORD),
        ("inverse_temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("pick", WORD),  # where its answer goes; those of its run follow
        ("run", WORD),  # tokens still to come
    ]
)
PICK = np.dtype(
    [
        ("token", WORD),
        ("logprob", np.float32),
        ("top_count", WORD),
        ("top_tokens", WORD, MAX_LOGPROBS),
        ("top_logprobs", np.float32, MAX_LOGPROBS),
    ]
)


def words_in(dtype: np.dtype[Any]) -> int:
    return dtype.itemsize // WORD.itemsize


class Layout(NamedTuple):
    """Where each table lies, in words, for steps of up to `rows` tokens."""

    rows: int
    span_rows: int
    max_spans: int
    max_draws: int
    sections: dict[str, slice]
    words: int

    @classmethod
    def plan(cls, config: ModelConfig, capacity: Capacity, rows: int, span_rows: int) -> "Layout":
        sequences, draws = min(rows, capacity.sequences), min(rows, capacity.samples)
        spans = min(rows, 2 * sequences + rows // span_rows)
        listed = -(-config.context // capacity.block_size) + config.vocab_size * words_in(ADJUSTMENT)
        listed += -(-config.vocab_size // 32)
        sizes = {
            "counts": words_in(COUNTS),
            "tokens": rows,
            "positions": rows,
            "row_blocks": rows,  # the `blocks` of each row's span
            "spans": spans * words_in(SPAN),
            "draws": draws * words_in(DRAW),
            "keys": (draws + capacity.run_rows) * words_in(KEY),  # of the runs, by the pick before
            "lists": draws * listed,  # last, because little of it is ever used
        }
        sections, start = {}, 0
        for name, size in sizes.items():
            sections[name] = slice(start, start + size)
            start += -(-size // 4) * 4  # 16-byte aligned
        return cls(rows, span_rows, spans, draws, sections, start)


class StepTables:
    def __init__(self, layout: Layout, memory: NDArray[np.int32]) -> None:
        self.layout = layout
        kinds = {"counts": COUNTS, "spans": SPAN, "draws": DRAW, "keys": KEY}
        self.views = {
            name: memory[where].view(kinds.get(name, WORD)) for name, where in layout.sections.items()
        }
        self.row_count = self.draw_count = 0
        self._scored: list[bool] = []

    def fill(self, chunks: Sequence[Chunk]) -> int:
        """Returns how many words of the memory are in use. Raises if the step is over capacity."""
        views, span_rows = self.views, self.layout.span_rows
        tokens: list[int] = []
        positions: list[int] = []
        row_blocks: list[int] = []
        blocks: list[int] = []
        spans, draws = [], []
        scored: list[bool] = []  # for each pick
        listed = sum(len(chunk.blocks) for chunk in chunks)  # adjustments and masks follow the blocks
        for chunk_tokens, position, chunk_blocks, chunk_draws, run in chunks:
            row, end = len(tokens), position + len(chunk_tokens)
            tokens += chunk_tokens
            positions += range(position, end)
            row_blocks += [len(blocks)] * len(chunk_tokens)
            while position < end:
                stop = min(end, position - position % span_rows + span_rows)
                wanted = min(stop - position, max(0, len(chunk_draws) - (end - stop)))
                spans.append((row, stop - position, position, len(blocks), wanted, stop == end))
                row, position = row + stop - position, stop
            blocks += chunk_blocks
            for row, draw in enumerate(chunk_draws, len(tokens) - len(chunk_draws)):
                inverse_temperature, top_k, top_p, min_p, key, logprobs, changes, allowed, forced = draw
                changes_at, count, allowed_at = listed, 0, -1
                if changes is not None:
                    count, listed = len(changes), listed + len(changes) * words_in(ADJUSTMENT)
                    views["lists"][changes_at:listed] = changes.view(WORD)
                if allowed is not None:
                    allowed_at, listed = listed, listed + len(allowed)
                    views["lists"][allowed_at:listed] = allowed
                lists, later = (changes_at, count, allowed_at), len(run) if row == len(tokens) - 1 else 0
                draws.append(
                    (
                        key,
                        row,
                        top_k,
                        logprobs,
                        *lists,
                        forced,
                        inverse_temperature,
                        top_p,
                        min_p,
                        len(scored),
                        later,
                    )
                )
                if later:
                    views["keys"][len(scored) : len(scored) + later] = run
                scored += [logprobs >= 0] * (1 + later)

        views["counts"][0] = (len(tokens), len(chunks), len(spans), len(draws))
        views["tokens"][: len(tokens)] = tokens
        views["positions"][: len(tokens)] = positions
        views["row_blocks"][: len(tokens)] = row_blocks
        views["spans"][: len(spans)] = spans
        views["draws"][: len(draws)] = draws
        views["lists"][: len(blocks)] = blocks
        self.row_count, self.draw_count, self._scored = len(tokens), len(draws), scored
        return int(self.layout.sections["lists"].start) + listed

    def read(self, picks: NDArray[np.void]) -> list[SampledToken]:
        """The answers to the draws that were last filled in, from a table of PICK."""
        tokens = picks["token"][: len(self._scored)].tolist()
        return [
            _scored(picks[row].item()) if self._scored[row] else SampledToken(token)
            for row, token in enumerate(tokens)
        ]


def _scored(pick: Any) -> SampledToken:
    token, logprob, count, tokens, logprobs = pick
    return SampledToken(
        token, logprob, list(zip(tokens[:count].tolist(), logprobs[:count].tolist(), strict=True))
    )

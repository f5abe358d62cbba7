"""A step as the kernels see it: its chunks as flat tables in one block of memory, and a table of results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.interface import ADJUSTMENT, Capacity, Chunk, SampledToken
from gptserve.backends.settings import MAX_LOGPROBS
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.graph.graph import Graph

WORD, KEY = np.dtype(np.int32), np.dtype(np.int64)
COUNTS = np.dtype([("rows", WORD), ("chunks", WORD), ("spans", WORD), ("specs", WORD)])

# A span is consecutive rows of one chunk, whose positions do not cross a multiple of `span_rows`.
SPAN = np.dtype(
    [
        ("row", WORD),
        ("rows", WORD),
        ("position", WORD),
        # The chunk's block i is at `blocks + i` in `lists`, and its sliding block i at `blocks - 1 - i`.
        ("blocks", WORD),
        ("wanted", WORD),  # This many of its last rows have a spec.
        ("last", WORD),  # This is 1 if no later span of this step reads its KV.
    ]
)
# This is a SampleSpec, with the row that it samples from.
SPEC = np.dtype(
    [
        ("noise_key", np.int64),
        ("row", WORD),
        ("top_k", WORD),
        ("logprobs", WORD),
        ("adjustments", WORD),  # They begin here in `lists`.
        ("adjustment_count", WORD),
        ("allowed", WORD),  # Its mask begins here in `lists`, and -1 is no mask.
        ("forced", WORD),
        ("inverse_temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("result", WORD),  # Its result has this index, and those of its run follow.
        ("run_left", WORD),  # Its run has this many tokens still to sample.
    ]
)
# This is a SampledToken.
RESULT = np.dtype(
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
    max_specs: int
    sections: dict[str, slice]
    words: int

    @classmethod
    def plan(cls, graph: Graph, capacity: Capacity, rows: int, span_rows: int) -> "Layout":
        sequences, specs = min(rows, capacity.sequences), min(rows, capacity.samples)
        spans = min(rows, 2 * sequences + rows // span_rows)
        # At worst, each spec brings a whole block table, an adjustment for every token, and a mask.
        listed = capacity.blocks_for(graph.context) * (2 if capacity.sliding else 1)
        listed += graph.vocab_size * words_in(ADJUSTMENT) + ceil_div(graph.vocab_size, 32)
        sizes = {
            "counts": words_in(COUNTS),
            "tokens": rows,
            "positions": rows,
            "row_blocks": rows,  # Each row has the `blocks` of its span.
            "spans": spans * words_in(SPAN),
            "specs": specs * words_in(SPEC),
            # The noise key for a run's next token has the index of the result before that token.
            "run_keys": (specs + capacity.run_rows) * words_in(KEY),
            "lists": specs * listed,  # This comes last, so that its unused end need not be copied.
        }
        sections, start = {}, 0
        for name, size in sizes.items():
            sections[name] = slice(start, start + size)
            start += round_up(size, 4)  # Each table is aligned to 16 bytes.
        return cls(rows, span_rows, spans, specs, sections, start)


class StepTables:
    """Writes steps into the memory that the kernels read, and reads their results back."""

    def __init__(self, layout: Layout, memory: NDArray[np.int32]) -> None:
        self.layout = layout
        kinds = {"counts": COUNTS, "spans": SPAN, "specs": SPEC, "run_keys": KEY}
        self.views = {
            name: memory[where].view(kinds.get(name, WORD)) for name, where in layout.sections.items()
        }
        self.row_count = self.spec_count = 0
        self._scored: list[bool] = []

    def fill(self, chunks: Sequence[Chunk]) -> int:
        """Write a step, and return how many words of the memory it uses. Raises if it is over capacity.

        Records are built as plain tuples in their table's field order, which is what NumPy converts fastest.
        """
        views, span_rows = self.views, self.layout.span_rows
        tokens: list[int] = []
        positions: list[int] = []
        row_blocks: list[int] = []
        blocks: list[int] = []
        spans, specs = [], []
        scored: list[bool] = []  # This says of each result whether it has log-probabilities.
        # Adjustments and masks follow the block tables.
        listed = sum([len(chunk.blocks) + len(chunk.sliding_blocks) for chunk in chunks])
        for chunk in chunks:
            if chunk.sliding_blocks:
                blocks += reversed(chunk.sliding_blocks)
            row, position, blocks_at = len(tokens), chunk.position, len(blocks)
            end, spec_count = position + len(chunk.tokens), len(chunk.specs)
            tokens += chunk.tokens
            positions += range(position, end)
            row_blocks += [blocks_at] * (end - position)
            blocks += chunk.blocks
            while position < end:
                stop = min(end, position - position % span_rows + span_rows)
                wanted = min(stop - position, max(0, spec_count - (end - stop)))
                spans.append((row, stop - position, position, blocks_at, wanted, stop == end))
                row, position = row + stop - position, stop
            for row, spec in enumerate(chunk.specs, len(tokens) - spec_count):
                adjustments_at, adjustment_count, allowed_at = listed, 0, -1
                if spec.adjustments is not None:
                    adjustment_count = len(spec.adjustments)
                    listed += adjustment_count * words_in(ADJUSTMENT)
                    views["lists"][adjustments_at:listed] = spec.adjustments.view(WORD)
                if spec.allowed is not None:
                    allowed_at, listed = listed, listed + len(spec.allowed)
                    views["lists"][allowed_at:listed] = spec.allowed
                result = len(scored)
                run_left = len(chunk.run_keys) if row == len(tokens) - 1 else 0
                specs.append((
                    spec.noise_key, row, spec.top_k, spec.logprobs,
                    adjustments_at, adjustment_count, allowed_at, spec.forced,
                    spec.inverse_temperature, spec.top_p, spec.min_p, result, run_left,
                ))  # fmt: skip
                if run_left:
                    views["run_keys"][result : result + run_left] = chunk.run_keys
                scored += [spec.logprobs >= 0] * (1 + run_left)

        views["counts"][0] = (len(tokens), len(chunks), len(spans), len(specs))
        views["tokens"][: len(tokens)] = tokens
        views["positions"][: len(tokens)] = positions
        views["row_blocks"][: len(tokens)] = row_blocks
        views["spans"][: len(spans)] = spans
        views["specs"][: len(specs)] = specs
        views["lists"][: len(blocks)] = blocks
        self.row_count, self.spec_count, self._scored = len(tokens), len(specs), scored
        return int(self.layout.sections["lists"].start) + listed

    def read(self, results: NDArray[np.void]) -> list[SampledToken]:
        """The tokens that were sampled for the step that was last filled in, from a table of RESULT."""
        count = len(self._scored)
        tokens = results["token"][:count].tolist()
        if not any(self._scored):
            return [SampledToken(token) for token in tokens]
        logprobs, top_counts = results["logprob"][:count].tolist(), results["top_count"][:count].tolist()
        top_tokens, top_logprobs = results["top_tokens"], results["top_logprobs"]

        def with_logprobs(row: int) -> SampledToken:
            kept = top_counts[row]
            top = zip(top_tokens[row, :kept].tolist(), top_logprobs[row, :kept].tolist(), strict=True)
            return SampledToken(tokens[row], logprobs[row], list(top))

        return [
            with_logprobs(row) if scored else SampledToken(tokens[row])
            for row, scored in enumerate(self._scored)
        ]

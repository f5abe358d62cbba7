"""Turns a step's tables into the next step's, for chunks that have a run, without going back to Python."""

from gptserve.backends.cpu.kernels.records import counts_at, draw_at, key_at, pick_at, span_at
from gptserve.backends.cpu.language.primitives import Record, ints, kernel
from gptserve.backends.tables import DRAW, words_in

DRAW_WORDS = words_in(DRAW)


@kernel
def continue_runs(state: Record) -> bool:
    """Feed each run its last pick, and drop everything else. Returns whether any run is left."""
    counts, kept = counts_at(state.counts, 0), 0
    tokens, positions, blocks = ints(state.tokens), ints(state.positions), ints(state.row_blocks)
    sliding = False
    for index in range(counts.draws):
        draw = draw_at(state.draws, index)
        if draw.run == 0:
            continue
        token, row = max(0, pick_at(state.picks, draw.pick).token), draw.row
        draw.noise_key, draw.pick, draw.run = key_at(state.keys, draw.pick).key, draw.pick + 1, draw.run - 1
        sliding = positions[row] + 1 == state.context
        if sliding:  # then every chunk is, and only the tokens move
            for at in range(row + 1 - state.context, row):
                tokens[at] = tokens[at + 1]
            tokens[row] = token
        else:
            tokens[kept], positions[kept], blocks[kept], draw.row = (
                token,
                positions[row] + 1,
                blocks[row],
                kept,
            )
            span = span_at(state.spans, kept)
            span.row, span.position, span.blocks = kept, positions[kept], blocks[kept]
            span.rows = span.wanted = span.last = 1
            for word in range(DRAW_WORDS):
                ints(state.draws)[kept * DRAW_WORDS + word] = ints(state.draws)[index * DRAW_WORDS + word]
        kept += 1
    if kept and not sliding:
        counts.rows = counts.chunks = counts.spans = counts.draws = kept
    return kept > 0

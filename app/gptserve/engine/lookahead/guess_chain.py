"""One request's guesses for one step."""

import sys
from collections.abc import Sequence

from gptserve.backends.interface import Chunk, Pick
from gptserve.engine.lookahead.speculation_policy import HitRate
from gptserve.engine.request import Request

LONGEST_MATCH = 8
SEARCHED = 4096  # tokens
MASK_SECONDS = 0.005  # on one request's guesses, for which every stream waits; most masks take 0.0001


def spelled(tokens: Sequence[int]) -> str:
    """A character for each token, so that `str.rfind` does the searching."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


class Lookahead:
    """The request itself is not changed: each guess has its own copy of the penalties and the grammar."""

    def __init__(self, request: Request, chunk: Chunk, history: str, room: int) -> None:
        self.room = room
        self._chunk, self._history = chunk, history
        self._samplers, self._draws = [request.sampler], list(chunk.draws)
        self._rates: list[HitRate] = []
        self.guesses: list[int] = []

    def chunk(self, first: int = 0) -> Chunk:
        """The last known token and then the guesses, from the `first` of these on."""
        tokens, position, blocks, *_ = self._chunk
        return Chunk([*tokens, *self.guesses][first:], position + first, blocks, self._draws[first:])

    def repeat(self) -> tuple[int, int]:
        """The token that followed the longest, latest match of the last few; and the match's length.

        Length 0 is no match. A token that the grammar forces counts as the longest match.
        """
        constraint = self._samplers[-1].constraint
        if constraint and (forced := constraint.forced()) is not None:
            return forced, LONGEST_MATCH
        text, token, length = self._history + spelled(self.guesses), 0, 0
        while length < LONGEST_MATCH and (at := text.rfind(text[-length - 1 :], 0, -1)) >= 0:
            length += 1
            token = ord(text[at + length])
        return token, length

    def push(self, token: int, rate: HitRate) -> bool:
        """Add a guess, if there is room and the answer could go on from it."""
        if len(self.guesses) >= self.room or token < 0 or self._mask_seconds() > MASK_SECONDS:
            return False
        if not (sampler := self._samplers[-1].after(token)):
            return False
        self.guesses.append(token)
        self._rates.append(rate)
        self._samplers.append(sampler)
        self._draws.append(sampler.draw())
        return True

    def check(self, picks: Sequence[Pick], first: int = 0) -> int:
        """Count the hits and the first miss, from guess `first` on. Returns how many guesses stand."""
        for index, pick in zip(range(first, len(self.guesses)), picks, strict=False):
            hit = pick.token == self.guesses[index]
            self._rates[index].count(hit)
            if not hit:
                return index
        return len(self.guesses)

    def revise(self, picks: Sequence[Pick], first: int, rate: HitRate) -> bool:
        """Replace the guesses from `first` on by what the draft picked for them. False if that is the end."""
        kept = self.check(picks, first)
        del self.guesses[kept:], self._samplers[kept + 1 :], self._draws[kept + 1 :]
        self._rates[first:] = [rate] * (kept - first)
        return self.push(picks[kept - first].token, rate)

    def _mask_seconds(self) -> float:
        if not self._samplers[0].constraint:
            return 0.0
        return sum(sampler.constraint.seconds for sampler in self._samplers if sampler.constraint)

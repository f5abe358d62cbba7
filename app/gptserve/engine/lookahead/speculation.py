"""Chooses how far to guess, from what steps and guesses have been measured to cost and to give.

Guesses come from repeats in a request's own text, which cost only a row, and from a draft: a
cheaper copy of the model, which itself checks repeats to get ahead faster.
"""

import time
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from gptserve.backends.interface import Chunk, Pick, Runner, Step, split
from gptserve.engine.lookahead.guess_chain import LONGEST_MATCH, SEARCHED, Lookahead, spelled
from gptserve.engine.lookahead.speculation_policy import HitRate, StepCost
from gptserve.engine.request import Request
from gptserve.engine.scheduling.scheduler import Scheduler

MOST_GUESSES = 23
STEP_SECONDS = 0.07  # that drafting and checking may take together, unless a plain step takes half of it
MARGIN = 1.15  # by which drafting must be expected to win, since repeats speed plain steps up too
HIGHEST_PRICE = 0.7  # over this, so few guesses would pay that looking for them does not
BEST_DRAFT = 0.3  # of the model's cost


class Speculator:
    def __init__(self, runner: Runner, scheduler: Scheduler[Request], hurry: Callable[[], bool]) -> None:
        """`hurry` says that something has arrived, which drafting must not hold up."""
        self.guessed = self.accepted = 0
        self._runner, self._draft, self._scheduler, self._hurry = runner, runner.drafter(), scheduler, hurry
        self._cost, self._draft_cost = StepCost(), StepCost()
        self._draft_rate = HitRate(0.95)
        self._repeat_rates = [HitRate(length / (length + 3)) for length in range(LONGEST_MATCH + 1)]
        self._histories: WeakKeyDictionary[Request, tuple[int, str]] = WeakKeyDictionary()

    def step(self, requests: Sequence[Request], chunks: list[Chunk]) -> tuple[list[Chunk], list[Pick]]:
        """Run a step in which each request decodes one token. Returns the chunks as they were run."""
        count = len(chunks)
        room = min(MOST_GUESSES, self._runner.capacity.draws // count - 1)
        (length, speed), price = self._draft_length(count, room), self._cost.price_of_a_guess(count)
        if not (length or (room and price < HIGHEST_PRICE)):
            return chunks, _timed(self._runner.step, self._cost, chunks)

        lookaheads = [self._look_ahead(*pair, room) for pair in zip(requests, chunks, strict=True)]
        if length:
            self._run_draft(lookaheads, length, speed)
        for lookahead in lookaheads:
            self._add_repeats(lookahead, price, self._draft_rate.chance ** len(lookahead.guesses))
        chunks = [lookahead.chunk() for lookahead in lookaheads]
        picks = _timed(self._runner.step, self._cost, chunks)
        for lookahead, own in zip(lookaheads, split(picks, chunks), strict=True):
            self.guessed += len(lookahead.guesses)
            self.accepted += lookahead.check(own)
        for rate in self._repeat_rates:
            rate.fade(0.998)
        return chunks, picks

    def _look_ahead(self, request: Request, chunk: Chunk, room: int) -> Lookahead:
        known, history = self._histories.get(request, (0, ""))
        history = (history + spelled(request.tokens[known:]))[-SEARCHED:]
        self._histories[request] = len(request.tokens), history
        room = self._scheduler.lend(request, min(room, request.room_ahead))
        return Lookahead(request, chunk, history, room)

    def _add_repeats(self, lookahead: Lookahead, price: float, chance: float = 1.0) -> None:
        while len(lookahead.guesses) < lookahead.room:
            token, length = lookahead.repeat()
            rate = self._repeat_rates[length]
            chance *= rate.chance
            if chance < price or not lookahead.push(token, rate):
                return

    def _draft_length(self, sequences: int, room: int) -> tuple[int, float]:
        """The draft length that is expected to give the most tokens a second, and that rate."""
        if not (self._draft and self._cost.seen):
            return 0, 0.0
        cost, draft_cost, chance = self._cost, self._draft_cost, self._draft_rate.chance
        if not draft_cost.seen:
            draft_cost.floor, draft_cost.per_row = BEST_DRAFT * cost.floor, BEST_DRAFT * cost.per_row
        each, budget = draft_cost(sequences), self._budget(sequences)
        best, best_rate, tokens = 0, MARGIN / cost(sequences), 1.0
        for length in range(1, room + 1):
            tokens += chance**length
            seconds = length * each + cost(sequences, length * sequences)
            if seconds > budget:
                break
            if tokens / seconds > best_rate:
                best, best_rate = length, tokens / seconds
        if not best:  # grow slowly more hopeful, so that one bad spell does not end drafting for good
            self._draft_rate.fade(0.998)
            draft_cost.floor = max(0.999 * draft_cost.floor, BEST_DRAFT * cost.floor)
            draft_cost.per_row = max(0.999 * draft_cost.per_row, BEST_DRAFT * cost.per_row)
        return best, sequences * best_rate

    def _budget(self, sequences: int) -> float:
        return max(STEP_SECONDS, 2 * self._cost(sequences))

    def _worth_drafting(
        self, some: list[Lookahead], batch: list[Lookahead], speed: float, left: float
    ) -> bool:
        """Whether one more guess for `some` fits in the seconds `left`, and repays the others' wait."""
        drafting = self._draft_cost(len(some))
        if drafting + self._cost(len(batch), sum(len(one.guesses) for one in batch) + len(some)) > left:
            return False
        gain = sum(self._draft_rate.chance ** (len(one.guesses) + 1) for one in some)
        return len(some) == len(batch) or gain >= speed * (drafting + len(some) * self._cost.per_row)

    def _run_draft(self, batch: list[Lookahead], length: int, speed: float) -> None:
        """The draft writes KV past the computed tokens, and the model's own step then writes over it."""
        assert self._draft
        lookaheads, deadline = batch, time.perf_counter() + self._budget(len(batch))
        while not self._hurry() and (
            lookaheads := [one for one in lookaheads if len(one.guesses) < min(length, one.room)]
        ):
            if not self._worth_drafting(lookaheads, batch, speed, deadline - time.perf_counter()):
                return
            firsts, price = (
                [len(one.guesses) for one in lookaheads],
                self._draft_cost.price_of_a_guess(len(lookaheads)),
            )
            for lookahead in lookaheads:
                self._add_repeats(lookahead, price)
            chunks = [one.chunk(first) for one, first in zip(lookaheads, firsts, strict=True)]
            picks = split(_timed(self._draft, self._draft_cost, chunks), chunks)
            lookaheads = [
                one
                for one, own, first in zip(lookaheads, picks, firsts, strict=True)
                if one.revise(own, first, self._draft_rate)
            ]


def _timed(step: Step, cost: StepCost, chunks: list[Chunk]) -> list[Pick]:
    started = time.perf_counter()
    picks = step(chunks)
    cost.observe(len(chunks), len(picks) - len(chunks), time.perf_counter() - started)
    return picks

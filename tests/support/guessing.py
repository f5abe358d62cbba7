"""Speculation as far as there is room, whatever the model's size and whatever the clock says."""

from gptserve.engine.lookahead.speculation import Speculation
from gptserve.engine.lookahead.speculation_policy import SpeculationPolicy, StepChoice


class AlwaysGuess(SpeculationPolicy):
    def choose(self, requests, room, has_draft):
        return StepChoice(min_chance=0.001, draft_length=min(room, 4) if has_draft else 0)

    def min_chance(self, cost, requests):
        return 0.001

    def worth_drafting(self, *_):
        return True


def always_guess(runner, draft=None):
    """Give this as `open_engine`'s `lookaheads`."""
    return [Speculation(runner.capacity, draft or runner.make_draft(), AlwaysGuess())]

"""Tests by loss the answers that an import is about to serve, whatever gave them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from gptserve_model.importing.inferring.assembly import Answers, assemble, predictor, questions, relevant
from gptserve_model.importing.inferring.roles import Roles
from gptserve_model.importing.verifying.losses import (
    LONG_WINDOW_TOKENS,
    Predict,
    Scorer,
    Verdict,
    allowance,
    clearly_worse,
)

# Only an epsilon that is far off shows in the loss, so the many near the usual one are not worth a run.
EPSILONS = [1e-5, 1e-12, 1e-3]
PIECE_TOKENS = 32  # a context that any model has been trained on
TOO_LONG = 0.15  # in nats; within the length that it was trained at, more context only helps a model


def judge_answers(roles: Roles, answers: Answers, names: Iterable[str], scorer: Scorer) -> dict[str, Verdict]:
    """For each of `names` that has other candidates, what the text says when only that answer changes."""
    candidates, verdicts = questions(roles) | {"norm_eps": EPSILONS}, {}

    length = min(scorer.context, LONG_WINDOW_TOKENS)
    in_use = predictor(roles, answers, length)

    def build(name: str, value: Any) -> Predict:
        return in_use if value == answers[name] else predictor(roles, answers | {name: value}, length)

    for name in (name for name in names if name in relevant(answers)):
        values = dict.fromkeys([answers[name], *candidates[name]])
        possible = [value for value in values if _is_possible(roles, answers | {name: value})]
        if len(possible) > 1:
            verdicts[name] = scorer.judge(name, possible, partial(build, name))
    return verdicts


def _is_possible(roles: Roles, answers: Answers) -> bool:
    try:
        assemble(roles, answers, context=1)
    except ValueError:  # such as rotation with an odd head size
        return False
    return True


def failing_length(predictor_for: Callable[[int], Predict], scorer: Scorer) -> int | None:
    """A length by which the model does clearly worse with all of its context than with a few tokens of it."""
    windows = scorer.windows(scorer.budget // 4, LONG_WINDOW_TOKENS)
    length = (windows.shape[1] - 1) // PIECE_TOKENS * PIECE_TOKENS
    if length <= PIECE_TOKENS:
        return None
    predict = predictor_for(length)
    pieces = windows.unfold(1, PIECE_TOKENS + 1, PIECE_TOKENS).flatten(0, 1)
    short, calibrated = scorer.losses(predict, pieces)
    if not scorer.explains(calibrated, pieces):
        return None
    long, _ = scorer.losses(predict, windows[:, : length + 1])
    position = torch.arange(length).repeat(len(windows))
    has_context = position % PIECE_TOKENS >= PIECE_TOKENS // 2
    start = PIECE_TOKENS
    while start < length:
        chosen = has_context & (start <= position) & (position < 2 * start)
        if clearly_worse(long[chosen], short[chosen], TOO_LONG + allowance(short, calibrated)):
            return min(2 * start, length)
        start *= 2
    return None

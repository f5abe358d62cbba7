"""Lets the loss on a text choose among candidates for a value, but only where one clearly wins."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Predict = Callable[[Tensor], Tensor]  # from [rows, tokens] ids to [rows, tokens, vocabulary] logits
Build = Callable[[Any], Predict]  # the model that a candidate value gives

WINDOW_TOKENS = 64
LONG_WINDOW_TOKENS = 1024  # for what shows only late: a rotary base, an attention window, too long a context
# The nats by which a value must lose, on the user's text and on the English sample. In five briefly trained
# models, a wrong head count or activation gained at most 0.001, a wrong base 0.01 and a wrong scale 0.04.
MARGINS = {"heads": (0.005, 0.02), "activation": (0.005, 0.03), "rotary_base": (0.02, 0.03)}
OTHER_MARGINS = (0.05, 0.08)
LOSS_WORK = 5 * 10**10  # parameters times tokens for each candidate, which is a few seconds on a laptop
FEWEST_TOKENS, MOST_TOKENS = 512, 32_768
# Both set by hand. Matrix products are slow on a few rows, so a forward pass may make 128 MB of logits.
BATCH_LOGITS, BATCH_TOKENS = 2**25, 2048
SOFTMAX_LOGITS = 2**19  # Set by hand: 2 MB stays in the processor's cache through all the temperatures.
# Set by hand. A large model's budget is small, and would otherwise go from one window straight to all.
SECOND_STAGE_TOKENS = 3 * WINDOW_TOKENS
STANDARD_ERRORS = 5  # so many that hundreds of comparisons give no false win
# A wrong value blurs a model's predictions, which helps on text that surprises it. So each candidate is
# scored at its best temperature, and cannot win merely by being less sure.
TEMPERATURES = (1.0, 0.8, 1.25, 1.6, 2.5)
# An overfitted model still gains from blurred attention. In trials that was at most a seventh of what the
# temperature gained, so this share of the latter is added to the margin.
OVERCONFIDENCE_SHARE = 0.2


@dataclass(frozen=True)
class Sample:
    """A text as token ids."""

    ids: list[int]
    own: bool  # the user's, and not the English that ships with gptserve

    @property
    def name(self) -> str:
        return "your text" if self.own else "a sample of English"


@dataclass(frozen=True)
class Verdict:
    """What a text says about the candidates for one value."""

    contenders: list[Any]  # those that it does not rule out, with the best first
    losses: dict[Any, float]  # empty if no candidate predicts the text, which then says nothing
    is_contested: bool = False  # the best on long windows loses on short ones

    @property
    def table(self) -> str:
        return ", ".join(f"{value}: {loss:.3f}" for value, loss in list(self.losses.items())[:4])


class Scorer:
    """Measures models of one size on one text, within a fixed amount of work."""

    def __init__(self, sample: Sample, vocab_size: int, parameters: int, context: int) -> None:
        self.sample, self.vocab_size, self.context = sample, vocab_size, context
        self._ids = torch.tensor(sample.ids)
        cost = parameters + 100 * vocab_size  # the softmaxes cost about as much as 100 weights for each logit
        self.budget = min(max(FEWEST_TOKENS, LOSS_WORK // cost), MOST_TOKENS, len(sample.ids) - 1)
        # Each token is left out of its own count, or a short text in a large vocabulary would look easy.
        counts = self._ids.bincount(minlength=vocab_size)
        distinct = int(counts.count_nonzero())
        others = (counts - 1).clamp(min=0) + distinct / vocab_size
        self._unigram_losses = -(others / (len(sample.ids) - 1 + distinct)).log()
        # The model in use is a candidate in every test, and is run only once.
        self._scored: WeakKeyDictionary[Predict, dict[torch.Size, tuple[Tensor, Tensor]]] = (
            WeakKeyDictionary()
        )

    def windows(self, tokens: int, length: int = WINDOW_TOKENS) -> Tensor:
        """[rows, length + 1] ids, about `tokens` in all, from all through the text and with no overlap."""
        length = min(length, self.context, len(self._ids) - 1)
        rows = max(1, min(max(tokens, WINDOW_TOKENS), len(self._ids) - 1) // length)
        starts = torch.linspace(0, len(self._ids) - length - 1, rows).long()
        return self._ids[starts[:, None] + torch.arange(length + 1)]

    def predictions(self, predict: Predict, windows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """[tokens, vocabulary] logits and the [tokens] ids that followed, a few at a time."""
        tokens = max(1, min(BATCH_TOKENS, BATCH_LOGITS // self.vocab_size))
        piece = max(1, SOFTMAX_LOGITS // self.vocab_size)
        for rows in windows.split(max(1, tokens // windows.shape[1])):
            logits = predict(rows[:, :-1].contiguous()).flatten(0, 1).float()
            yield from zip(logits.split(piece), rows[:, 1:].flatten().split(piece), strict=True)

    def losses(self, predict: Predict, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss: as it is, and at the temperature that suits this model on this text."""
        parts = [
            torch.stack([(logits / t).log_softmax(-1).gather(1, targets[:, None]) for t in TEMPERATURES])
            for logits, targets in self.predictions(predict, windows)
        ]
        # A model that overflows must lose, and not spread NaN through the comparisons.
        losses = (-torch.cat(parts, dim=1)[..., 0]).nan_to_num(1e4, 1e4)
        return losses[0], losses[losses.mean(1).argmin()]

    def unigram_losses(self, windows: Tensor) -> Tensor:
        """Each token's loss for a model that knows only how common it is in this text."""
        return self._unigram_losses[windows[:, 1:].flatten()]

    def explains(self, losses: Tensor, windows: Tensor) -> bool:
        """Whether a model with these losses reads the text: it does clearly better than counting tokens."""
        return clearly_worse(self.unigram_losses(windows), losses, 0.0)

    def judge(
        self, quantity: str | None, candidates: list[Any], build: Build, length: int = WINDOW_TOKENS
    ) -> Verdict:
        """Rules out the candidates for `quantity` that are clearly worse. The first is the value in use."""
        own_margin, english_margin = MARGINS.get(quantity or "", OTHER_MARGINS)
        margin = own_margin if self.sample.own else english_margin
        if quantity != "rotary_base":
            return self._eliminate(candidates, build, margin, length)
        # On short windows a small base can beat the right one. So can a large base on windows longer than
        # training's, and that is why a winner must hold its own on short ones too.
        verdict = self._eliminate(candidates, build, margin, LONG_WINDOW_TOKENS)
        if candidates[0] in verdict.contenders:
            return verdict
        short = self._eliminate([candidates[0], verdict.contenders[0]], build, 0.0, WINDOW_TOKENS)
        return replace(verdict, is_contested=short.contenders == candidates[:1])

    def _eliminate(self, candidates: list[Any], build: Build, margin: float, length: int) -> Verdict:
        """A little text rules out most candidates. The first gets all of the text before it is ruled out."""
        left, table, explained = candidates, {}, False
        second = min(max(self.budget // 8, SECOND_STAGE_TOKENS), self.budget)
        stages = (self.windows(tokens, length) for tokens in (self.budget // 64, second, self.budget))
        for windows in {windows.shape: windows for windows in stages}.values():
            scored = {
                value: self._score(build(value), windows) for value in dict.fromkeys([candidates[0], *left])
            }
            losses = {value: calibrated for value, (_, calibrated) in scored.items()}
            ranked = sorted(losses, key=lambda value: float(losses[value].mean()))
            best, table = losses[ranked[0]], {value: float(losses[value].mean()) for value in ranked}
            if clearly_worse(best, self.unigram_losses(windows), 0.0):
                return Verdict(candidates, {})
            explained, needed = self.explains(best, windows), margin + allowance(*scored[ranked[0]])
            left = [value for value in ranked if not clearly_worse(losses[value], best, needed)]
            tied = all(_gap(losses[value], best)[1] < needed for value in left)
            if explained and tied and candidates[0] in left:
                break
        return Verdict(left, table) if explained else Verdict(candidates, {})

    def _score(self, predict: Predict, windows: Tensor) -> tuple[Tensor, Tensor]:
        by_shape = self._scored.setdefault(predict, {})
        if windows.shape not in by_shape:
            by_shape[windows.shape] = self.losses(predict, windows)
        return by_shape[windows.shape]


def allowance(losses: Tensor, calibrated: Tensor) -> float:
    """What a margin grows by, for a model that is too sure of itself on this text."""
    return OVERCONFIDENCE_SHARE * float((losses - calibrated).mean())


def clearly_worse(losses: Tensor, others: Tensor, margin: float) -> bool:
    """Whether, on the same tokens, `losses` exceed `others` by `margin` nats and by more than chance."""
    return _gap(losses, others)[0] > 0 and float((losses - others).mean()) > margin


def _gap(losses: Tensor, others: Tensor) -> tuple[float, float]:
    """The least and the most by which the mean of `losses` may exceed that of `others`."""
    differences = losses - others
    if len(differences) < 2:
        return -math.inf, math.inf
    noise = STANDARD_ERRORS * float(differences.std()) / math.sqrt(len(differences))
    return float(differences.mean()) - noise, float(differences.mean()) + noise

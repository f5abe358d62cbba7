"""Answers a checkpoint's open questions by finding the model that gives the author's own logits."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.errors import ModelError
from gptserve_model.graph.attention import AttentionLayer
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.importing.inferring.assembly import (
    Answers,
    Questions,
    as_flags,
    assemble,
    predictor,
    relevant,
)
from gptserve_model.importing.inferring.roles import Roles
from gptserve_model.importing.settings import flag
from gptserve_model.importing.verifying.comparing import Comparison, Reference, centred, compare, logit_chunks
from gptserve_model.weights import with_derived

SEARCH_ROWS, SEARCH_TOKENS = 4, 16
SEARCH_WORK = 10**10  # parameters times trials: thousands of trials if tiny, a hundred for GPT-2
DIAGNOSIS_TOKENS = 1024  # a model that is not causal must be searched on the whole reference
CLOSE = 1e-3  # a relative error below which only options of small effect can be wrong
SMALL_EFFECT_OPTIONS = ("norm_eps",)
SCORES_ONLY = ("attention_scale", "rotary_base")
RESTARTS = 100
OTHER_PLACEMENTS_SEARCHED = 3  # of those that beat the likeliest in a quick search
HEAD_START_TRIALS = 600  # names are mostly right, and ranking the other placements costs thousands
LATE = 4  # positions that must match before a mismatch is blamed on the length and not on an option

Placement = tuple[Roles, Questions]


@dataclass(frozen=True)
class Match:
    """The architecture that gives the author's logits."""

    roles: Roles
    answers: Answers
    difference: float  # the largest that is left, in any logit


class LooksAhead(Interpreter):
    """Attention with no causal mask, which is tried so that this mistake can be named."""

    fault = "is not causal: each token also attends to later ones, so it cannot generate text"

    def attend(self, index: int, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, scale=layer.node.scale, enable_gqa=True)


class MixesRows(LooksAhead):
    """Attention along the batch's axis, which is tried so that this mistake can be named."""

    fault = (
        "attends across the rows of a batch and not along the text, as nn.MultiheadAttention and "
        "nn.TransformerEncoderLayer do without batch_first=True"
    )

    def attend(self, index: int, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return super().attend(index, layer, *(x.transpose(0, 2) for x in (q, k, v))).transpose(0, 2)


def match(placements: Iterable[Placement], reference: Reference) -> Match:
    """Search on the start of the reference, then compare over all of it. Raises unless certain."""
    search, answers = _closest(placements, reference)
    answers = search.settle_ties(answers)
    comparison = search.check(answers)
    if comparison.first_mismatch is None:
        if unsettled := search.unsettled(answers, comparison.tolerance):
            flags = ", ".join(map(flag, unsettled))
            raise ModelError(
                f"the reference does not show {flags}; give that, or use longer and more varied input"
            )
        return Match(search.roles, answers, comparison.difference)

    closest = (
        f"The closest is off by {comparison.difference:.2g}, where rounding explains "
        f"{comparison.tolerance:.2g}: {as_flags(relevant(answers))}."
    )
    if search.roles.scalars:
        closest += f" It makes no use of {', '.join(list(search.roles.scalars)[:4])}."
    position = comparison.first_mismatch
    if position >= LATE:
        raise ModelError(
            f"gptserve finds no architecture that gives these logits over all {reference.length:,} "
            f"tokens: they match for the first {position:,}, and differ from position {position:,} on. "
            f"{closest} Look for a sliding window, rotary scaling or a branch on the length, "
            "which need --source. An unusual epsilon or base can be given by its flag"
        )
    for faulty in (LooksAhead, MixesRows) if reference.ids.numel() <= DIAGNOSIS_TOKENS else ():
        diagnosis = Search(search.roles, search.questions, reference, faulty)
        if diagnosis.error(diagnosis.run(), diagnosis.ids) < CLOSE:
            raise ModelError(f"its logits are those of a model that {faulty.fault}; it must be trained again")
    raise ModelError(
        f"gptserve finds no architecture that gives these logits: they differ from position {position} on. "
        f"{closest} The model has a feature that needs --source, or the logits are not from these "
        "weights in eval mode and without TF32 or autocast. "
        "An unusual scale, epsilon or base can be given by its flag"
    )


def _closest(placements: Iterable[Placement], reference: Reference) -> tuple["Search", Answers]:
    """The placement of the tensors that comes closest. The first is searched unless another matches."""
    others = (Search(roles, questions, reference, Interpreter) for roles, questions in placements)
    searches = [likeliest := next(others)]
    if likeliest.first_token_error(HEAD_START_TRIALS) > CLOSE:
        searches = sorted([likeliest, *others], key=Search.first_token_error)
    found = []
    for search in [*searches[: min(searches.index(likeliest), OTHER_PLACEMENTS_SEARCHED)], likeliest]:
        found.append((search, search.run()))
        if search.is_close(found[-1][1]):
            break
    return min(found, key=lambda pair: pair[0].error(pair[1], pair[0].ids))


class Search:
    """Changes one answer at a time while that helps, then two at a time, and then starts afresh."""

    def __init__(
        self, roles: Roles, questions: Questions, reference: Reference, interpreter: type[Interpreter]
    ) -> None:
        self.roles, self.questions, self._reference = roles, questions, reference
        self._interpreter = interpreter
        self._causal = interpreter is Interpreter
        self.ids = self._reference.ids[:SEARCH_ROWS, :SEARCH_TOKENS] if self._causal else self._reference.ids
        self._usual = {name: candidates[0] for name, candidates in questions.items()}
        self._errors: dict[tuple[Any, ...], float] = {}
        self._checks: dict[tuple[Any, ...], Comparison] = {}
        layer = roles.layers[0]
        size = sum(part.weight.numel() for part in [*layer.qkv, *layer.mlp_in, layer.mlp_out])
        self._trials = min(3000, SEARCH_WORK // (size * len(roles.layers))) // (1 if self._causal else 8)
        self._close = max(CLOSE, 4 * torch.finfo(self._reference.precision).eps)

    def run(self) -> Answers:
        answers = self._usual
        if self._causal:  # a first token attends only to itself, so it shows all but the attention scores
            names = [name for name in answers if name not in SCORES_ONLY]
            answers = self._explore(answers, names, self.ids[:, :1], self._trials)
        return self._explore(answers, list(answers), self.ids, self._trials)

    def first_token_error(self, trials: int = 0) -> float:
        """What one descent and a few more `trials` reach, which is enough to rank placements."""
        names, ids = (
            [name for name in self._usual if name not in (*SCORES_ONLY, *SMALL_EFFECT_OPTIONS)],
            self.ids[:, :1],
        )
        return self.error(self._explore(self._usual, names, ids, min(trials, self._trials)), ids)

    def is_close(self, answers: Answers) -> bool:
        return self.error(answers, self.ids) < self._close

    def error(self, answers: Answers, ids: Tensor) -> float:
        """The RMS difference from the reference on a corner of its input, relative to its logits."""
        key = (ids.shape, *relevant(answers).items())
        if key not in self._errors:
            wanted = centred(self._reference.logits[: ids.shape[0], : ids.shape[1]])
            try:
                difference = self._logits(answers, ids) - wanted
                self._errors[key] = float((difference.norm() / wanted.norm()).nan_to_num(math.inf))
            except ValueError:  # such as rotation with an odd head size
                self._errors[key] = math.inf
        return self._errors[key]

    def check(self, answers: Answers) -> Comparison:
        """The comparison over the whole of the reference."""
        key = tuple(answers.items())
        if key not in self._checks:
            if self.error(answers, self.ids) == math.inf:
                raise ModelError("the options that were given do not fit these tensors")
            self._checks[key] = compare(
                *assemble(self.roles, answers, self._reference.length), self._reference
            )
        return self._checks[key]

    def settle_ties(self, answers: Answers) -> Answers:
        """Among the answers that the short search cannot tell apart, those that are best at full length."""
        if not self.is_close(answers):
            return answers
        while self.check(answers).first_mismatch is not None:
            best = min([answers, *(rival for _, rival in self._ties(answers))], key=self._full_error)
            if best == answers:
                break
            answers = best
        return answers

    def unsettled(self, answers: Answers, tolerance: float) -> list[str]:
        """The questions with another answer that fits the reference as well, yet differs on other input."""
        generator = torch.Generator().manual_seed(0)
        other = torch.randint(len(self.roles.embedding), self.ids.shape, generator=generator)
        ours = self._logits(answers, other)
        names = [
            name
            for name, rival in self._ties(answers)
            if (self._logits(rival, other) - ours).abs().max() > 4 * tolerance
            and self.check(rival).first_mismatch is None
        ]
        return list(dict.fromkeys(names))

    def _ties(self, answers: Answers) -> Iterator[tuple[str, Answers]]:
        """Each change of one answer that does about as well in the short search."""
        limit = 2 * self.error(answers, self.ids) + 1e-7
        for name in relevant(answers):
            for value in self.questions[name]:
                if value != answers[name] and self.error(answers | {name: value}, self.ids) <= limit:
                    yield name, answers | {name: value}

    @torch.inference_mode()
    def _full_error(self, answers: Answers) -> float:
        """The sum of squared differences from the whole reference."""
        reference = self._reference
        key = ("full", *relevant(answers).items())
        if key not in self._errors:
            config, weights = assemble(self.roles, answers, reference.length)
            chunks = logit_chunks(config, with_derived(config, weights), torch.float32, reference)
            self._errors[key] = sum(
                float((ours - centred(reference.logits[rows, span])).square().sum().nan_to_num(math.inf))
                for rows, span, ours in chunks
            )
        return self._errors[key]

    def _explore(self, answers: Answers, names: list[str], ids: Tensor, trials: int) -> Answers:
        """Descend from `answers`, and then from random ones until something is close."""
        rng, last_trial = random.Random(0), len(self._errors) + trials
        best = self._descend(answers, names, ids, last_trial)
        for _ in range(RESTARTS):
            if self.error(best, ids) < self._close or len(self._errors) > last_trial:
                break
            start = best | {
                name: rng.choice(self.questions[name]) for name in names if name not in SMALL_EFFECT_OPTIONS
            }
            best = min(best, self._descend(start, names, ids, 0), key=lambda found: self.error(found, ids))
        return best

    def _descend(self, answers: Answers, names: list[str], ids: Tensor, last_trial: int) -> Answers:
        pairs = list(itertools.combinations([name for name in names if name not in SMALL_EFFECT_OPTIONS], 2))
        while True:
            start = answers
            for name in names:
                answers = self._best(answers, (name,), ids)
            for pair in pairs if answers == start else ():
                if self.error(answers, ids) >= self._close and len(self._errors) <= last_trial:
                    answers = self._best(answers, pair, ids)
            if answers == start:
                return answers

    def _best(self, answers: Answers, names: tuple[str, ...], ids: Tensor) -> Answers:
        """The best answers to `names`. A gain that rounding could explain does not count."""
        values = itertools.product(*(self.questions[name] for name in names))
        best = min(
            (answers | dict(zip(names, v, strict=True)) for v in values), key=lambda a: self.error(a, ids)
        )
        before = self.error(answers, ids)
        return best if self.error(best, ids) < before * (0.999 if before > CLOSE / 100 else 0.7) else answers

    def _logits(self, answers: Answers, ids: Tensor) -> Tensor:
        return centred(predictor(self.roles, answers, ids.shape[1], self._interpreter)(ids))

"""Answers a checkpoint's open questions by finding the model that gives the author's own logits."""

import itertools
import math
import random
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.checkpoint import read_safetensors
from gptserve_model.errors import ModelError
from gptserve_model.importing.assembly import Answers, assemble, relevant
from gptserve_model.importing.roles import Roles
from gptserve_model.importing.settings import flag
from gptserve_model.torch_ops import TorchOps
from gptserve_model.transformer import forward
from gptserve_model.weights import Converted, with_derived

SEARCH_ROWS, SEARCH_TOKENS, CHECK_TOKENS = 4, 16, 1024
SEARCH_WORK = 10**10  # parameters times trials: thousands of trials if tiny, a hundred for GPT-2
CLOSE = 1e-3  # a relative error below which only the fine options can be wrong
FINE = ("norm_eps",)
SCORES_ONLY = ("attention_scale", "rotary_base")
RESTARTS = 100
ROUNDINGS = 8  # the tolerance, in multiples of the model's own rounding error


@dataclass(frozen=True)
class Reference:
    ids: Tensor  # [rows, tokens]
    logits: Tensor  # [rows, tokens, vocabulary]

    @classmethod
    def read(cls, path: Path, vocab_size: int) -> "Reference":
        tensors, _ = read_safetensors(path)
        if not tensors.keys() >= {"input_ids", "logits"}:
            raise ModelError(f"{path.name} must hold tensors named input_ids and logits")
        ids, logits = tensors["input_ids"].long(), tensors["logits"]
        if ids.ndim != 2 or logits.shape != (*ids.shape, vocab_size) or ids.shape[1] < 4 or not len(ids):
            raise ModelError(
                f"{path.name} has input_ids {list(ids.shape)} and logits {list(logits.shape)}; "
                f"they must be [B, T] and [B, T, {vocab_size}], with T at least 4"
            )
        if ids.min() < 0 or ids.max() >= vocab_size or not logits.isfinite().all():
            raise ModelError(f"{path.name} holds an id outside the vocabulary, or a logit that is not finite")
        return cls(ids, logits)

    @cached_property
    def precision(self) -> torch.dtype:
        """What the logits were rounded to, even if they were widened before they were saved."""
        exact = (
            d
            for d in (torch.bfloat16, torch.float16)
            if torch.equal(self.logits.to(d).double(), self.logits.double())
        )
        return next(exact, torch.float32)


class LooksAhead(TorchOps):
    fault = "is not causal: each token also attends to later ones, so it cannot generate text"

    def mix(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, scale=self.config.score_scale, enable_gqa=True)


class MixesRows(LooksAhead):
    fault = (
        "attends across the rows of a batch and not along the text, as nn.MultiheadAttention and "
        "nn.TransformerEncoderLayer do without batch_first=True"
    )

    def mix(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        return super().mix(q.transpose(0, 2), k.transpose(0, 2), v.transpose(0, 2), layer).transpose(0, 2)


def match(roles: Roles, questions: dict[str, list[Any]], reference: Reference) -> tuple[Answers, float]:
    """The answers, and the largest difference in logits that is left. Raises unless they are certain."""
    search = Search(roles, questions, reference, TorchOps)
    answers = search.run()
    difference, tolerance = search.check(answers)
    if difference <= tolerance:
        if unsettled := search.unsettled(answers, tolerance):
            flags = ", ".join(map(flag, unsettled))
            raise ModelError(
                f"the reference does not show {flags}; give that, or use longer and more varied input"
            )
        return answers, difference

    for faulty in (LooksAhead, MixesRows) if reference.ids.numel() <= CHECK_TOKENS else ():
        search = Search(roles, questions, reference, faulty)
        if search.error(search.run(), search.ids) < CLOSE:
            raise ModelError(f"its logits are those of a model that {faulty.fault}; it must be trained again")
    closest = " ".join(f"{flag(name)} {value}" for name, value in relevant(answers).items())
    raise ModelError(
        f"gptserve finds no architecture that gives these logits. The closest is off by {difference:.2g}, "
        f"where rounding explains {tolerance:.2g}: {closest}. The logits must come from these weights, "
        "in eval mode and without TF32 or autocast. "
        "An unusual scale, epsilon or base can be given by its flag"
    )


class Search:
    """Changes one answer at a time while that helps, then two at a time, and then starts afresh."""

    def __init__(
        self, roles: Roles, questions: dict[str, list[Any]], reference: Reference, ops: type[TorchOps]
    ):
        self._roles, self._questions, self._reference, self._ops = roles, questions, reference, ops
        self._causal = ops is TorchOps
        self.ids = reference.ids[:SEARCH_ROWS, :SEARCH_TOKENS] if self._causal else reference.ids
        self._errors: dict[tuple[Any, ...], float] = {}
        self._checks: dict[tuple[Any, ...], tuple[float, float]] = {}
        layer = roles.layers[0]
        size = sum(part.weight.numel() for part in [*layer.qkv, *layer.mlp_in, layer.mlp_out]) * len(
            roles.layers
        )
        self._trials = min(3000, SEARCH_WORK // size) // (1 if self._causal else 8)
        self._close = max(CLOSE, 4 * torch.finfo(reference.precision).eps)

    def run(self) -> Answers:
        answers = {name: candidates[0] for name, candidates in self._questions.items()}
        if self._causal:  # a first token attends only to itself, so it shows all but the attention scores
            answers = self._explore(answers, [n for n in answers if n not in SCORES_ONLY], self.ids[:, :1])
        answers = self._explore(answers, list(answers), self.ids)
        if self._causal and self.error(answers, self.ids) < CLOSE:
            difference, tolerance = self.check(answers)
            if difference > tolerance:  # a wrong epsilon may show only on longer input
                rivals = (answers | {"norm_eps": eps} for eps in self._questions["norm_eps"])
                return min(rivals, key=lambda rival: self.check(rival)[0])
        return answers

    def error(self, answers: Answers, ids: Tensor) -> float:
        """The RMS difference from the reference on a corner of its input, relative to its logits."""
        key = (ids.shape, *relevant(answers).items())
        if key not in self._errors:
            try:
                difference, wanted = self._difference(answers, ids, torch.float32)
                self._errors[key] = float((difference.norm() / wanted.norm()).nan_to_num(math.inf))
            except ValueError:  # such as rotation with an odd head size
                self._errors[key] = math.inf
        return self._errors[key]

    def check(self, answers: Answers) -> tuple[float, float]:
        """The largest difference on whole rows, and how much of one the model's own rounding explains."""
        key = tuple(answers.items())
        if key not in self._checks:
            self._checks[key] = self._check(answers)
        return self._checks[key]

    def _check(self, answers: Answers) -> tuple[float, float]:
        ids = self._reference.ids[:, :CHECK_TOKENS]
        ids = ids[: CHECK_TOKENS // ids.shape[1]]
        if self.error(answers, self.ids) == math.inf:
            raise ModelError("the options that were given do not fit these tensors")
        exact, wanted = self._difference(answers, ids, torch.float64)
        rounded, _ = self._difference(answers, ids, self._reference.precision)
        rounding = float((rounded - exact).abs().max().nan_to_num(0.0))
        return float(exact.abs().max()), min(ROUNDINGS * rounding, float(wanted.std()) / 2)

    def unsettled(self, answers: Answers, tolerance: float) -> list[str]:
        """The questions with another answer that fits the reference as well, yet differs on other input."""
        best, names = self.error(answers, self.ids), []
        other = torch.randint(
            len(self._roles.embedding), self.ids.shape, generator=torch.Generator().manual_seed(0)
        )
        ours = self._logits(answers, other, torch.float32)
        for name in relevant(answers):
            for rival in (
                answers | {name: value} for value in self._questions[name] if value != answers[name]
            ):
                fits = self.error(rival, self.ids) <= 2 * best + 1e-7
                if fits and (self._logits(rival, other, torch.float32) - ours).abs().max() > 4 * tolerance:
                    names.append(name)
        return list(dict.fromkeys(names))

    def _explore(self, answers: Answers, names: list[str], ids: Tensor) -> Answers:
        """Descend from `answers`, and then from random ones until something is close."""
        rng, last_trial = random.Random(0), len(self._errors) + self._trials
        best = self._descend(answers, names, ids, last_trial)
        for _ in range(RESTARTS):
            if self.error(best, ids) < self._close or len(self._errors) > last_trial:
                break
            start = best | {name: rng.choice(self._questions[name]) for name in names if name not in FINE}
            best = min(best, self._descend(start, names, ids, 0), key=lambda found: self.error(found, ids))
        return best

    def _descend(self, answers: Answers, names: list[str], ids: Tensor, last_trial: int) -> Answers:
        pairs = list(itertools.combinations([name for name in names if name not in FINE], 2))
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
        values = itertools.product(*(self._questions[name] for name in names))
        best = min(
            (answers | dict(zip(names, v, strict=True)) for v in values), key=lambda a: self.error(a, ids)
        )
        before = self.error(answers, ids)
        return best if self.error(best, ids) < before * (0.999 if before > CLOSE / 100 else 0.7) else answers

    def _difference(self, answers: Answers, ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Ours minus theirs, and theirs. Rows are centred, since some classes return log-probabilities."""
        wanted = _centred(self._reference.logits[: ids.shape[0], : ids.shape[1]])
        return self._logits(answers, ids, dtype) - wanted, wanted

    @torch.inference_mode()
    def _logits(self, answers: Answers, ids: Tensor, dtype: torch.dtype) -> Tensor:
        config, weights = assemble(self._roles, answers, context=ids.shape[1])
        converted = Converted(with_derived(config, weights), dtype)
        return _centred(forward(config, self._ops(config, converted, ids, torch.arange(ids.shape[1]))))


def _centred(logits: Tensor) -> Tensor:
    logits = logits.double()
    return logits - logits.mean(-1, keepdim=True)

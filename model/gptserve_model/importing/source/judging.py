"""Settles the doubts about a class's settings by loss, and collects the questions that remain."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gptserve_model.errors import ModelError
from gptserve_model.importing.modules.calling import Caller
from gptserve_model.importing.modules.conventions import Found, random_ids
from gptserve_model.importing.modules.faults import differs, lookahead_of
from gptserve_model.importing.settings import flag
from gptserve_model.importing.source.building import Build, Builder
from gptserve_model.importing.source.doubts import Doubt, find_doubts
from gptserve_model.importing.source.sizing import with_heads
from gptserve_model.importing.source.values import UNSET, Trial
from gptserve_model.importing.verifying.evidence import Evidence
from gptserve_model.importing.verifying.losses import LONG_WINDOW_TOKENS, Predict, Scorer, Verdict

NEIGHBOUR = 1.5  # The usual rotary bases are at least twice apart, so this finds one that lies between.
MOST_CORRECTIONS = 8
MOST_COMBINATIONS = 128  # Set by hand: ten head counts, each with a dozen values of other settings.
LONG_PROBE_WORK = 2**31  # In parameters times tokens, this is a twentieth of a second for each candidate.
COMPARED_LOGITS = 256
SHORT_PROBE_TOKENS = 8
# In a briefly trained Llama, a wrong switch for parallel residuals cost 0.03 on English, within the margin.
SUSPICIOUS_NATS = 0.02
FIRST: Any = object()  # In a change, it stands for the value that the first build had.


@dataclass
class Questions:
    """All that has to be asked, so that it is asked at once."""

    flags: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # These are what the loss ruled out.
    vocabulary: str | None = None


class Judge:
    """A class with a wrong setting still loads its checkpoint, so each setting needs evidence of its own."""

    def __init__(self, builder: Builder, build: Build, found: Found, evidence: Evidence) -> None:
        self._builder, self._build, self._found, self._evidence = builder, build, found, evidence
        self._trials: dict[str, Trial] = {}  # Each holds a correction, with the sizes that follow.
        self._by_heads: dict[int, Trial] = {}
        self._in_use: tuple[Trial, Predict] | None = None

    @property
    def trial(self) -> Trial:
        return self._trial_with({})

    def settle(self, scorer: Scorer | None, context: int, questions: Questions) -> None:
        parameters = sum(parameter.numel() for parameter in self._found.caller.module.parameters())
        affordable = 0 if self._found.caller.convention.reading == "last" else LONG_PROBE_WORK // parameters
        ids = random_ids(self._found.vocab_size, 1, min(context, LONG_WINDOW_TOKENS))
        idle = {doubt.key: doubt for doubt in find_doubts(self._builder, self._build, context)}
        open_: dict[str, Doubt] = {}
        verdicts: dict[str, Verdict] = {}
        while True:
            narrowed = [
                self._narrowed(doubt, ids[:, : max(doubt.tokens, affordable)]) for doubt in idle.values()
            ]
            if not any(narrowed):
                break
            open_ |= {doubt.key: doubt for doubt in narrowed if doubt}
            idle = {key: doubt for key, doubt in idle.items() if key not in open_}
            trial, verdicts = self.trial, self._judge_all(list(open_.values()), scorer)
            if self.trial == trial:
                break
            # A correction may switch on a part of the class, whose settings did nothing or were never read.
            later = self._doubts_after_corrections(context, ids[:, :SHORT_PROBE_TOKENS])
            idle = {doubt.key: doubt for doubt in later if doubt.key not in open_} | idle
        for doubt in open_.values():
            self._conclude(doubt, verdicts[doubt.key], questions)
        if questions.flags:  # An unknown value may do nothing only because another one is wrong.
            guessed = [
                doubt for doubt in idle.values() if doubt.setting.origin == "guess" and self._is_free(doubt)
            ]
            questions.flags += [_question(doubt, doubt.candidates) for doubt in guessed]

    def _doubts_after_corrections(self, context: int, ids: Tensor) -> list[Doubt]:
        build = self._builder.load(self.trial)
        assert build.module is not None
        Caller(build.module, self._found.caller.convention)(ids)  # A forward pass may read more settings.
        return find_doubts(self._builder, build, context)

    def _narrowed(self, doubt: Doubt, ids: Tensor) -> Doubt | None:
        """With the candidates that load, can generate and differ. None if there is nothing to doubt."""
        logits: list[tuple[Any, Tensor]] = []
        ran, tokens = 0, doubt.tokens
        for value in doubt.candidates:
            if (new := self._logits(self._change(doubt, value), ids)) is not None:
                ran += 1
                if all(differs(other, new) for _, other in logits):
                    if logits and not differs(logits[0][1][:, : doubt.tokens], new[:, : doubt.tokens]):
                        tokens = ids.shape[1]
                    logits.append((value, new))
        if len(logits) > 1:
            # The first token attends only to itself, so the pattern of attention cannot change its logits.
            in_attention = not any(differs(logits[0][1][:, :1], other[:, :1]) for _, other in logits[1:])
            candidates = [value for value, _ in logits]
            return replace(doubt, candidates=candidates, tokens=tokens, shapes_attention=in_attention)
        # No rival of a pattern or a dict may come to mind, which does not make it right.
        is_untested = ran == 1 and not doubt.exhaustive and isinstance(doubt.setting.value, str | dict)
        is_untested = is_untested and bool(doubt.setting.value) and doubt.key not in self._build.trial
        return replace(doubt, candidates=doubt.candidates[:1]) if is_untested else None

    def _is_free(self, doubt: Doubt) -> bool:
        """Whether the tensors allow it another value."""
        return any(self._fits(self._change(doubt, value)) for value in doubt.candidates[1:])

    def _fits(self, change: Trial) -> bool:
        return self._builder.build(self._trial_with(change)).misfit.cost <= self._build.misfit.cost

    def _logits(self, change: Trial, ids: Tensor) -> Tensor | None:
        try:
            if not self._is_in_use(change) and not self._fits(change):
                return None
            predict, short = self._predictor(change), ids[:, :SHORT_PROBE_TOKENS]
            cuts = [short.shape[1] // 2]
            if lookahead_of(predict, short, predict(short).clone(), self._found.vocab_size, cuts):
                return None  # A model that looks ahead would win any loss.
            logits = predict(ids)[..., :COMPARED_LOGITS].clone()
        except Exception:  # The class itself rules this value out.
            return None
        return None if logits.isnan().any() else logits

    def _judge_all(self, doubts: list[Doubt], scorer: Scorer | None) -> dict[str, Verdict]:
        """One wrong value distorts the test of another, so each correction has the rest tested again."""
        verdicts = {doubt.key: Verdict(doubt.candidates, {}) for doubt in doubts}
        doubts, corrected = [doubt for doubt in doubts if len(doubt.candidates) > 1], None
        for _ in range(MOST_CORRECTIONS if scorer else 0):
            assert scorer
            verdicts |= {doubt.key: self._judge(doubt, scorer) for doubt in doubts if doubt is not corrected}
            wrong = [
                doubt
                for doubt in doubts
                if not (doubt.is_vouched_for or verdicts[doubt.key].is_contested)
                if self._value(doubt) not in verdicts[doubt.key].contenders
            ]
            if wrong:
                corrected = min(wrong, key=lambda doubt: min(verdicts[doubt.key].losses.values()))
                self._trials[corrected.key] = self._change(corrected, verdicts[corrected.key].contenders[0])
            elif corrections := self._joint_corrections(doubts, scorer):
                self._trials |= corrections
                corrected = None
            else:
                break
        return verdicts

    def _joint_corrections(self, doubts: list[Doubt], scorer: Scorer) -> dict[str, Trial]:
        """Attention helps only if all of its settings are right, so two wrong ones hide each other."""
        linked = [doubt for doubt in doubts if doubt.is_linked_to_heads]
        combinations = [{}, *itertools.islice(self._combinations(linked), MOST_COMBINATIONS)]
        if len(combinations) == 1:
            return {}

        def predictor(index: int) -> Predict:
            changes = combinations[index].values()
            return self._rival({key: value for change in changes for key, value in change.items()})

        contenders = scorer.judge(None, list(range(len(combinations))), predictor).contenders
        return {} if 0 in contenders else combinations[contenders[0]]

    def _combinations(self, doubts: list[Doubt]) -> Iterator[dict[str, Trial]]:
        """Changes to two or more settings, by their keys. The smallest come first."""
        changes = {
            doubt.key: [
                self._change(doubt, value) for value in doubt.candidates if value != self._value(doubt)
            ]
            for doubt in sorted(doubts, key=lambda doubt: doubt.key != "heads")
        }
        for size in range(2, len(changes) + 1):
            for keys in itertools.combinations(changes, size):
                for chosen in itertools.product(*(changes[key] for key in keys)):
                    yield dict(zip(keys, chosen, strict=True))

    def _judge(self, doubt: Doubt, scorer: Scorer) -> Verdict:
        quantity, in_use = doubt.setting.quantity, self._value(doubt)
        candidates = [in_use, *(value for value in doubt.candidates if value != in_use)]

        def predictor(value: Any) -> Predict:
            return self._rival(self._change(doubt, value))

        verdict = scorer.judge(quantity, candidates, predictor, doubt.tokens)
        if quantity == "rotary_base" and len(verdict.contenders) == 1:
            winner = verdict.contenders[0]
            nearby = scorer.judge(quantity, [winner, winner * NEIGHBOUR, winner / NEIGHBOUR], predictor)
            if winner not in nearby.contenders:  # The base is an unusual one, which loss cannot pin down.
                return Verdict(nearby.contenders, nearby.losses, is_contested=True)
        return verdict

    def _conclude(self, doubt: Doubt, verdict: Verdict, questions: Questions) -> None:
        evidence, written, value = self._evidence, doubt.candidates[0], self._value(doubt)
        name, text = "heads" if doubt.key == "heads" else doubt.setting.name, evidence.sample_name
        if doubt.is_vouched_for:
            if written not in verdict.contenders and not verdict.is_contested:
                finding = f"the loss on {text} speaks against {name} = {written!r} ({verdict.table})"
                evidence.report(logging.WARNING, f"Check {flag(doubt.setting.quantity or '')}: {finding}.")
        elif doubt.exhaustive and verdict.contenders == [value]:
            stale = (
                f", and not {written!r} as {doubt.origin} says" if doubt.origin and value != written else ""
            )
            evidence.report(
                logging.INFO, f"The loss on {text} shows that {name} is {value!r}{stale} ({verdict.table})."
            )
        elif doubt.origin and written in verdict.contenders and not _is_suspicious(doubt, verdict):
            self._trials[doubt.key] = {}
            evidence.unproven.append(f"{name} = {written!r} ({doubt.origin})")
        else:
            questions.flags.append(_question(doubt, verdict.contenders))
            if doubt.origin and written in verdict.contenders:
                questions.findings.append(
                    f"the loss on {text} speaks against {name} = {written!r} ({verdict.table})"
                )
            elif doubt.origin:
                questions.findings.append(
                    f"the loss on {text} rules out {name} = {written!r} ({verdict.table}), but cannot pin "
                    "down the right value; too long a context, or a mistake elsewhere in the class, can look "
                    "the same"
                )

    def _value(self, doubt: Doubt) -> Any:
        value = self._trials.get(doubt.key, {}).get(doubt.key, FIRST)
        return doubt.candidates[0] if value is FIRST else value

    def _change(self, doubt: Doubt, value: Any) -> Trial:
        """What a value changes in the first build. A head count takes other sizes with it."""
        if repr(value) == repr(doubt.candidates[0]):
            return {doubt.key: FIRST}
        if doubt.key != "heads":
            return {doubt.key: value}
        if value not in self._by_heads:
            self._by_heads[value] = with_heads(self._builder, self._build, value).trial
        return {k: v for k, v in self._by_heads[value].items() if v != self._build.trial.get(k, FIRST)}

    def _trial_with(self, change: Trial) -> Trial:
        trial = dict(self._build.trial)
        for part in [*(part for key, part in self._trials.items() if key not in change), change]:
            trial |= {key: value for key, value in part.items() if value is not FIRST}
        return trial

    def _is_in_use(self, change: Trial) -> bool:
        return self._trial_with(change) == self.trial

    def _rival(self, change: Trial) -> Predict:
        """A value that ran by itself may fail beside a correction. It then gives NaN, which loses."""
        if self._is_in_use(change):
            return self._predictor(change)
        predict = None
        with suppress(ModelError):
            predict = self._predictor(change)

        def predict_or_lose(ids: Tensor) -> Tensor:
            if predict:
                with suppress(Exception):  # The author's code can raise anything.
                    return predict(ids)
            return torch.full((*ids.shape, self._found.vocab_size), torch.nan)

        return predict_or_lose

    def _predictor(self, change: Trial) -> Predict:
        """The model in use is a candidate in every test, and is built only once."""
        trial = self._trial_with(change)
        if self._in_use and self._in_use[0] == trial:
            return self._in_use[1]
        module = self._builder.load(trial).module
        assert module is not None
        predict = Caller(module, self._found.caller.convention)
        if self._is_in_use(change):
            self._in_use = trial, predict
        return predict


def _is_suspicious(doubt: Doubt, verdict: Verdict) -> bool:
    """Whether a switch or a choice loses by too much to be used, though by too little to be replaced."""
    if not (doubt.exhaustive and doubt.setting.quantity is None and verdict.losses):
        return False
    return verdict.losses[doubt.candidates[0]] - min(verdict.losses.values()) > SUSPICIOUS_NATS


def _question(doubt: Doubt, contenders: list[Any]) -> str:
    question = "--heads N" if doubt.key == "heads" else f"--set {doubt.setting.name}=VALUE"
    if doubt.setting.value is UNSET:
        return f"{question} (None if it had none)"
    if doubt.exhaustive and len(contenders) > 1:
        return f"{question} (one of {', '.join(map(str, sorted(contenders)))})"
    return question

"""The process that runs the author's class: reads a job in its working folder, and writes the outcome."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from gptserve_model.errors import GptserveError, ModelError
from gptserve_model.formats.torch_files import read_saved
from gptserve_model.importing.inferring.names import WINDOW, meaning
from gptserve_model.importing.source.building import UNKNOWN_CONTEXT, Builder, Built, find
from gptserve_model.importing.source.doubts import Doubt, find_doubts
from gptserve_model.importing.source.job import JOB_FILE, OUTCOME_FILE, REFERENCE_FILE, Job, Outcome
from gptserve_model.importing.source.running import (
    Convention,
    convention_of,
    differs,
    fault_of,
    gives_all_positions,
    length_limit,
    logits_of,
    long_reference,
)
from gptserve_model.importing.verifying.comparing import LONGEST_COMPARISON, Reference
from gptserve_model.importing.verifying.losses import Predict, Scorer, Verdict

PROBE_TOKENS = 64
NEIGHBOUR = 1.5  # the usual rotary bases are at least twice apart, so this finds one that lies between
MOST_CORRECTIONS = 8


class Investigation:
    """A class with a wrong argument still loads its checkpoint, so each argument needs its own evidence."""

    def __init__(self, job: Job) -> None:
        self._job, self._saved = job, read_saved(job.checkpoint)
        self._vocab_size = job.known["vocab_size"]
        self._convention = Convention(self._vocab_size)
        self._outcome = Outcome()
        self._settled: dict[str, Any] = {}

    def run(self) -> Outcome:
        job, builder = self._job, Builder(self._job, self._saved)
        built = builder.build()
        self._settled = builder.trial
        if unused := [name for name in job.given if name.lower() not in map(str.lower, builder.used)]:
            raise ModelError(f"--set {unused[0]}: {job.source.name} has no such argument or constant")
        self._outcome.context = self._context(built)
        context = self._outcome.context or UNKNOWN_CONTEXT
        shape = (2, min(context, LONGEST_COMPARISON))
        ids = torch.randint(self._vocab_size, shape, generator=torch.Generator().manual_seed(0))
        probe = ids[:, :PROBE_TOKENS].contiguous()
        self._convention = convention_of(built.model, probe, self._vocab_size)
        if fault := fault_of(built.model, probe, self._convention):
            raise ModelError(f"{type(built.model).__name__} {fault}")

        work = sum(parameter.numel() for parameter in built.model.parameters())
        if not gives_all_positions(built.model, probe, self._convention):  # so it runs once for each token
            context, work = min(context, PROBE_TOKENS), work * PROBE_TOKENS // 2
        doubts = find_doubts(job, built, self._saved.settings(), context)
        self._outcome.heads_are_constant = any(doubt.name == "heads" and doubt.origin for doubt in doubts)
        doubts = [replace(doubt, candidates=self._distinct(doubt, ids)) for doubt in doubts]
        doubts = [doubt for doubt in doubts if doubt.candidates]
        scorer = Scorer(job.sample, self._vocab_size, work, context) if job.sample else None
        self._conclude(doubts, self._judge_all(doubts, scorer))
        self._save_references(self._build({}) if doubts else built.model, probe, ids[:1])
        return self._outcome

    def _context(self, built: Built) -> int | None:
        job = self._job
        for source in (job.known, job.given, built.constants):
            if type(value := find(source, "context", "context")) is int:
                self._outcome.context_is_constant = source is built.constants
                return min(value, job.longest_context or value)
        return job.longest_context

    def _distinct(self, doubt: Doubt, ids: Tensor) -> list[Any]:
        """The candidates that load, can generate and differ in their logits; none if the value is idle."""
        ids, short = ids[:1, : doubt.tokens].contiguous(), ids[:, :16].contiguous()
        distinct: dict[Any, Tensor] = {}
        for value in doubt.candidates:
            try:
                model = self._build({doubt.name: value})
                if fault_of(model, short, self._convention):  # a model that looks ahead would win any loss
                    continue
                logits = logits_of(model, ids, self._convention)[..., :256].clone()
            except Exception:  # the class itself rules this value out
                continue
            if logits.isfinite().all() and all(differs(other, logits) for other in distinct.values()):
                distinct[value] = logits
        return [] if list(distinct) == doubt.candidates[:1] else list(distinct)

    def _judge_all(self, doubts: list[Doubt], scorer: Scorer | None) -> dict[str, Verdict]:
        """One wrong value distorts the test of another, so each correction has the rest tested again."""
        self._settled |= {doubt.name: doubt.candidates[0] for doubt in doubts if doubt.name == "heads"}
        verdicts = {doubt.name: Verdict(doubt.candidates, {}) for doubt in doubts}
        if not scorer:
            return verdicts
        corrected = None
        for _ in range(MOST_CORRECTIONS):
            verdicts |= {doubt.name: self._judge(doubt, scorer) for doubt in doubts if doubt is not corrected}
            wrong = [
                doubt
                for doubt in doubts
                if doubt.exhaustive and not verdicts[doubt.name].is_contested
                if self._value(doubt) not in verdicts[doubt.name].contenders
            ]
            if not wrong:
                break
            corrected = min(wrong, key=lambda doubt: min(verdicts[doubt.name].losses.values()))
            self._settled[corrected.name] = verdicts[corrected.name].contenders[0]
        return verdicts

    def _judge(self, doubt: Doubt, scorer: Scorer) -> Verdict:
        quantity, build = meaning(doubt.name), partial(self._predictor, doubt.name)
        candidates = list(dict.fromkeys([self._value(doubt), *doubt.candidates]))
        verdict = scorer.judge(quantity, candidates, build, doubt.tokens)
        if quantity == "rotary_base" and len(verdict.contenders) == 1:
            winner = verdict.contenders[0]
            nearby = scorer.judge(quantity, [winner, winner * NEIGHBOUR, winner / NEIGHBOUR], build)
            if winner not in nearby.contenders:  # the base is an unusual one, which loss cannot pin down
                return Verdict(nearby.contenders, nearby.losses, is_contested=True)
        return verdict

    def _conclude(self, doubts: list[Doubt], verdicts: dict[str, Verdict]) -> None:
        """Notes what is shown and what stays unproven, and asks at once for all that is unknown."""
        outcome, sample = self._outcome, self._job.sample
        wanted = [] if outcome.context else ["--context N"]
        refuted: dict[str, str] = {}
        for doubt in doubts:
            name, written, verdict = doubt.name, doubt.candidates[0], verdicts[doubt.name]
            outcome.tested.append(meaning(name) or name)
            value = self._value(doubt)
            if doubt.exhaustive and verdict.contenders == [value]:
                if sample and verdict.losses:
                    stale = doubt.origin and value != written
                    outcome.notes.append(
                        f"The loss on {sample.name} shows that {name} is {value}"
                        f"{f', and not {written} as {doubt.origin} says' if stale else ''} ({verdict.table})."
                    )
            elif doubt.origin and written in verdict.contenders:
                self._settled |= {name: written} if value != written else {}
                outcome.unproven.append(f"{name} = {written!r} ({doubt.origin})")
            else:
                if written not in verdict.contenders and (doubt.origin or name != "heads"):
                    refuted[name] = f"{name} = {written!r} ({verdict.table})"
                if name == "heads":
                    wanted.append(f"--heads N (one of {sorted(verdict.contenders)})")
                else:
                    wanted.append(f"--set {name}={'VALUE' if name in refuted else repr(written)}")
        if wanted:
            why = self._why_unknown(refuted, verdicts)
            raise ModelError(f"{why}. Give the values that you trained with:\n  {' '.join(wanted)}")

    def _why_unknown(self, refuted: dict[str, str], verdicts: dict[str, Verdict]) -> str:
        sample = self._job.sample
        if sample and refuted:
            values = " and ".join(refuted.values())
            why = f"the loss on {sample.name} rules out {values}, but shows no clear winner"
            # Past the length of training, a window or a larger base helps a model that had neither.
            if any(
                v.is_contested or WINDOW.fullmatch(name) for name, v in verdicts.items() if name in refuted
            ):
                return f"{why}; a context that is too long can look the same (see --context)"
            return f"{why}; a mistake elsewhere in the class can look the same"
        why = "there is no --text to try values on"
        if sample and sample.own:
            why = "no value clearly wins on your text"
            if verdicts and not any(verdict.losses for verdict in verdicts.values()):
                why += ", which the model does not predict with this vocabulary"
        return f"the checkpoint does not store these, a constructor's default proves nothing, and {why}"

    def _save_references(self, model: nn.Module, probe: Tensor, whole: Tensor) -> None:
        """Two short rows to search on, and one that fills the context."""
        logits = logits_of(model, probe, self._convention)
        references = [Reference(probe, logits, torch.arange(probe.shape[1]), torch.arange(self._vocab_size))]
        if whole.shape[1] > probe.shape[1]:
            try:
                references.append(long_reference(model, whole, self._convention))
            except Exception as error:  # the user's code can raise anything
                raise ModelError(
                    f"{type(model).__name__} cannot run the {whole.shape[1]:,} tokens of its context "
                    f"({type(error).__name__}: {error}); give the length that you trained with as --context"
                ) from None
            self._outcome.length_limit = length_limit(model, references[-1], self._convention)
        for index, reference in enumerate(references):
            tensors = {name: tensor.contiguous() for name, tensor in vars(reference).items()}
            save_file(tensors, REFERENCE_FILE.format(index))
        self._outcome.references = len(references)

    def _value(self, doubt: Doubt) -> Any:
        return self._settled.get(doubt.name, doubt.candidates[0])

    def _predictor(self, name: str, value: Any) -> Predict:
        return partial(logits_of, self._build({name: value}), convention=self._convention)

    def _build(self, trial: dict[str, Any]) -> nn.Module:
        return Builder(self._job, self._saved, self._settled | trial).build().model


def main() -> None:
    job = Job.model_validate_json(Path(JOB_FILE).read_bytes())
    outcome_file = Path(OUTCOME_FILE).resolve()
    try:
        outcome = Investigation(job).run()
    except GptserveError as error:
        outcome = Outcome(error=str(error))
    except Exception as error:  # from the user's forward
        outcome = Outcome(error=f"the model in {job.source.name} raised {type(error).__name__}: {error}")
    outcome_file.write_text(outcome.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    main()

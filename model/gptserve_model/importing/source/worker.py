"""The process that runs the author's class: reads a job in its working folder, and writes the outcome."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from gptserve_model.errors import GptserveError, ModelError
from gptserve_model.importing.names import meaning
from gptserve_model.importing.reading import read_saved
from gptserve_model.importing.source import filtering
from gptserve_model.importing.source.building import (
    ACTIVATIONS,
    UNKNOWN_CONTEXT,
    Builder,
    Built,
    find,
    spelling,
)
from gptserve_model.importing.source.job import JOB_FILE, OUTCOME_FILE, REFERENCE_FILE, Job, Outcome
from gptserve_model.importing.source.loader import MISSING
from gptserve_model.importing.source.running import (
    Convention,
    convention_of,
    differs,
    fault_of,
    logits_of,
    window_losses,
)

PROBE_TOKENS = 64
LOSS_WORK = 5 * 10**10  # parameters times tokens, for each candidate
MARGIN, STANDARD_ERRORS = 0.002, 5  # a clear win, in nats and in the noise between windows


class Investigation:
    """A class with a wrong argument still loads its checkpoint, so each argument needs its own evidence."""

    def __init__(self, job: Job) -> None:
        self._job, self._saved = job, read_saved(job.checkpoint)
        self._vocab_size = job.known["vocab_size"]
        self._convention = Convention(self._vocab_size)
        self._notes: list[str] = []
        self._settled: dict[str, Any] = {}

    def run(self) -> Outcome:
        job, builder = self._job, Builder(self._job, self._saved)
        built = builder.build()
        self._settled = builder.trial
        if unused := [name for name in job.given if name.lower() not in map(str.lower, builder.used)]:
            raise ModelError(f"--set {unused[0]}: {job.source.name} has no such argument or constant")
        context = self._context(built)
        length = min(PROBE_TOKENS, context or UNKNOWN_CONTEXT)
        ids = torch.randint(self._vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
        self._convention = convention_of(built.model, ids, self._vocab_size)
        if fault := fault_of(built.model, ids, self._convention):
            raise ModelError(f"{type(built.model).__name__} {fault}")

        unknown = [] if context else ["--context N"]
        for name, candidates, trusted in self._doubts(built):
            rivals = self._rivals(built.model, name, candidates, ids)
            if not rivals:
                continue
            left = rivals if isinstance(candidates[0], float) else self._contenders(name, rivals, length)
            if len(left) == 1:
                self._settled[name] = left[0]
                built = self._build()
            elif trusted in left:
                self._notes.append(
                    f"Your constants say that {name} is {trusted}, and nothing contradicts them."
                )
            elif name == "heads":
                unknown.append(f"--heads N (one of {sorted(left)})")
            else:
                unknown.append(f"--set {name}={spelling(built.defaults[name])!r}")
        if unknown:
            how = (
                "no value clearly wins on your text"
                if job.text_ids
                else "there is no --text to try values on"
            )
            raise ModelError(
                f"the checkpoint does not store these, a constructor's default proves nothing, and {how}. "
                f"Give the values that you trained with:\n  {' '.join(unknown)}"
            )
        save_file({"input_ids": ids, "logits": self._precise_logits(built.model, ids)}, REFERENCE_FILE)
        return Outcome(context=context, notes=self._notes)

    def _context(self, built: Built) -> int | None:
        job = self._job
        for source in (job.known, job.given, built.constants):
            if type(value := find(source, "context", "context")) is int:
                return min(value, job.longest_context or value)
        return job.longest_context

    def _doubts(self, built: Built) -> list[tuple[str, list[Any], Any]]:
        """Each doubtful argument, its candidates, and the user's own constant for it if there is one."""
        job, doubts = self._job, []
        if all(find(s, "heads", "heads") is MISSING for s in (job.known, job.given, self._saved.settings())):
            # Constants that disagree with the tensors were written for another run.
            sizes = {quantity: find(built.constants, quantity, quantity) for quantity in ("width", "layers")}
            current = all(size in (MISSING, job.known[quantity]) for quantity, size in sizes.items())
            doubts.append(
                ("heads", job.head_counts, find(built.constants, "heads", "heads") if current else MISSING)
            )
        for name, default in built.defaults.items():
            candidates: list[Any] = []
            if isinstance(default, bool):
                candidates = [default, not default]
            elif isinstance(default, float) or (meaning(name) == "rotary_base" and default):
                candidates = [float(default), default * 100.0]
            elif meaning(name) == "activation" and (isinstance(default, str) or callable(default)):
                candidates = list(dict.fromkeys([spelling(default), *ACTIVATIONS]))
            elif isinstance(default, str):
                candidates = filtering.choices(built.statements, name, default)
                if len(candidates) == 1:  # the code may still have an `else`
                    candidates.append("other")
            if candidates:
                doubts.append((name, candidates, MISSING))
        return doubts

    def _rivals(self, model: nn.Module, name: str, candidates: list[Any], ids: Tensor) -> list[Any]:
        """The candidates that load and can generate; none if they all give the same logits."""
        ids = ids[:, :16].contiguous()
        usual, usable, matters = logits_of(model, ids, self._convention), [], False
        for value in candidates:
            try:
                rival = self._build({name: value}).model
                if not (isinstance(value, bool | str) and fault_of(rival, ids, self._convention)):
                    matters |= differs(usual, logits_of(rival, ids, self._convention))
                    usable.append(value)
            except Exception:  # the class itself rules this value out
                continue
        return usable if matters else []

    def _contenders(self, name: str, candidates: list[Any], length: int) -> list[Any]:
        """The candidates that the loss on the user's text does not clearly rule out."""
        text = torch.tensor(self._job.text_ids, dtype=torch.int64)
        size = sum(tensor.numel() for tensor in self._saved.tensors.values())
        most = min(max(16, LOSS_WORK // size // length), 2048, len(text) // (length + 1))
        for count in (max(8, most // 16), most) if most >= 8 else ():  # a little text rules out most
            starts = torch.linspace(0, len(text) - length - 1, count).long()
            windows = text[starts[:, None] + torch.arange(length + 1)]
            losses = {
                v: window_losses(self._build({name: v}).model, windows, self._convention) for v in candidates
            }
            ranked = sorted(losses, key=lambda value: float(losses[value].mean()))
            best = losses[ranked[0]]
            if not best.mean() < math.log(self._vocab_size):
                break  # it has learned nothing about this text
            noise = {value: float((losses[value] - best).std()) / count**0.5 for value in ranked}
            candidates = [
                v for v in ranked if (losses[v] - best).mean() <= max(MARGIN, STANDARD_ERRORS * noise[v])
            ]
            if len(candidates) == 1:
                table = ", ".join(f"{value}: {losses[value].mean():.3f}" for value in ranked[:4])
                self._notes.append(f"The loss on your text shows that {name} is {ranked[0]} ({table}).")
                break
        return candidates

    def _build(self, trial: dict[str, Any] | None = None) -> Built:
        return Builder(self._job, self._saved, self._settled | (trial or {})).build()

    def _precise_logits(self, model: nn.Module, ids: Tensor) -> Tensor:
        try:
            return logits_of(model.double(), ids, self._convention).contiguous()
        except RuntimeError:  # it makes float32 tensors of its own
            return logits_of(model.float(), ids, self._convention).contiguous()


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

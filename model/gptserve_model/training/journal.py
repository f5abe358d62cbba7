"""A run's record: a JSON Lines log, and a picture of its losses."""

import io
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from gptserve_model.files import write_atomically
from gptserve_model.training.texts import LOG_SUFFIX

LINES = 1000  # over a whole run, besides the evaluations


@dataclass(frozen=True)
class Report:
    step: int
    progress: float  # 0 to 1
    seconds: float
    tokens: int
    loss: float
    validation_loss: float | None = None  # the rest come only with an evaluation
    sample: str | None = None
    saved: bool | None = None


class Journal:
    def __init__(self, out: Path, step: int) -> None:
        """Keeps what an earlier process logged up to `step`; the rest is about to happen again."""
        self._log, self._picture = out.with_suffix(LOG_SUFFIX), out.with_suffix(".loss.png")
        lines = self._log.read_bytes().split(b"\n")[:-1] if step and self._log.exists() else []
        kept = [line for line in lines if json.loads(line)["step"] <= step]
        write_atomically(self._log, b"".join(line + b"\n" for line in kept))
        self._reports = [Report(**json.loads(line)) for line in kept]

    def add(self, report: Report) -> None:
        if (
            report.validation_loss is None
            and self._reports
            and report.progress - self._reports[-1].progress < 1 / LINES
        ):
            return
        self._reports.append(report)
        with self._log.open("a", encoding="ascii", newline="\n") as file:
            print(
                json.dumps({name: value for name, value in asdict(report).items() if value is not None}),
                file=file,
            )

    def draw(self) -> None:
        from matplotlib.figure import Figure  # slow to import

        figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
        axes, reports = figure.add_subplot(), self._reports
        evaluations = [(r.step, r.validation_loss) for r in reports if r.validation_loss is not None]
        axes.plot(
            [r.step for r in reports], [r.loss for r in reports], label="training", linewidth=0.8, alpha=0.6
        )
        axes.plot(
            [step for step, _ in evaluations], [loss for _, loss in evaluations], "o-", label="validation"
        )
        if later := [r.loss for r in reports[len(reports) // 30 :]] + [loss for _, loss in evaluations]:
            axes.set_ylim(
                0.95 * min(later), 1.05 * max(later) + 1e-6
            )  # the first steps would flatten the rest
        axes.set(xlabel="step", ylabel="loss, nats per token")
        axes.grid(alpha=0.3)
        axes.legend()
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
        write_atomically(self._picture, picture.getvalue())

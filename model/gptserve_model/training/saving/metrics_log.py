"""A run's record: a JSON Lines log, and a picture of its losses. Trouble with either never ends a run."""

import io
import json
import logging
import struct
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from gptserve_model.storage.files import WriteError, write_atomically, writing
from gptserve_model.training.data.file_kinds import LOG_SUFFIX

log = logging.getLogger(__name__)

LOG_LINES = 1000  # Set by hand: a run logs about this many steps, which is more than the picture can show.
PICTURE_INCHES, PICTURE_DPI = (7, 4), 120  # `is_picture` knows our pictures by this size.
LOG_PROBE_BYTES = 1 << 20  # A whole log is about a tenth of this.


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
@dataclass(frozen=True)
class Report:
    """One step, as a line of the log. Only an evaluation fills in the last three fields."""

    step: int
    progress: float  # This is the share of the budget that is spent.
    seconds: float
    tokens: int
    loss: float
    validation_loss: float | None = None
    sample: str | None = None
    saved: bool | None = None


class MetricsLog:
    """Writes the log and the picture beside a checkpoint."""

    def __init__(self, out: Path, step: int) -> None:
        """Keep what an earlier process logged up to `step`. Later steps are about to be taken again."""
        self._log, self._picture = log_path(out), picture_path(out)
        logged = _reports_in(self._log.read_bytes()) if step and self._log.exists() else []
        self._reports = [report for report in logged if report.step <= step]
        self._log_is_current = False
        self._write_log()

    def add(self, report: Report) -> None:
        """Log every evaluation, and enough other steps to make about LOG_LINES in a run."""
        if (
            report.validation_loss is None
            and self._reports
            and report.progress - self._reports[-1].progress < 1 / LOG_LINES
        ):
            return
        self._reports.append(report)
        if self._log_is_current or report.validation_loss is not None:
            self._write_log()

    def _write_log(self) -> None:
        """Append the last report; or, at the start and after a failure, write them all."""
        try:
            if self._log_is_current:
                with writing(self._log), self._log.open("ab") as file:
                    file.write(_line(self._reports[-1]))
            else:
                write_atomically(self._log, b"".join(map(_line, self._reports)))
            self._log_is_current = True
        except WriteError as error:
            log.warning("The log is behind until the next evaluation: %s.", error)
            self._log_is_current = False

    def draw(self) -> None:
        """Write the picture, and bring the log up to date if it is behind."""
        if not self._log_is_current:
            self._write_log()
        try:
            write_atomically(self._picture, plot_losses(self._reports))
        except WriteError as error:
            log.warning("The picture is out of date: %s.", error)


def plot_losses(reports: list[Report]) -> bytes:
    """The curves of training and validation loss, as a PNG."""
    from matplotlib.figure import Figure  # It is slow to import.

    losses = [report.loss for report in reports]
    evaluations = {r.step: r.validation_loss for r in reports if r.validation_loss is not None}
    figure = Figure(figsize=PICTURE_INCHES, dpi=PICTURE_DPI, layout="constrained")
    axes = figure.add_subplot()
    axes.plot([report.step for report in reports], losses, label="training", linewidth=0.8, alpha=0.6)
    axes.plot(list(evaluations), list(evaluations.values()), "o-", label="validation")
    # The first steps are left out of the range, because they would flatten the rest.
    if later := [*losses[len(losses) // 30 :], *evaluations.values()]:
        axes.set_ylim(0.95 * min(later), 1.05 * max(later) + 1e-6)
    axes.set(xlabel="step", ylabel="loss, nats per token")
    axes.grid(alpha=0.3)
    axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def log_path(out: Path) -> Path:
    """Where the log of the checkpoint `out` goes."""
    return out.parent / f"{out.stem}{LOG_SUFFIX}"


def picture_path(out: Path) -> Path:
    """Where the picture of the losses of the checkpoint `out` goes."""
    return out.parent / f"{out.stem}.loss.png"


def is_log(path: Path) -> bool:
    """Whether a run wrote this file. It may be damaged, or still empty."""
    with path.open("rb") as file:
        start = file.read(LOG_PROBE_BYTES)
    return not start or bool(_reports_in(start))


def is_picture(path: Path) -> bool:
    """Whether this is a PNG that Matplotlib drew at the size of ours."""
    with path.open("rb") as file:
        start = file.read(256)
    size = struct.pack(">II", *(inches * PICTURE_DPI for inches in PICTURE_INCHES))
    return b"IHDR" + size in start and b"Matplotlib" in start


def _line(report: Report) -> bytes:
    fields = {name: value for name, value in asdict(report).items() if value is not None}
    return json.dumps(fields).encode() + b"\n"


def _reports_in(content: bytes) -> list[Report]:
    """The reports in a log, without its damaged lines."""
    parser = TypeAdapter(Report)
    reports = []
    for line in content.splitlines():
        with suppress(ValidationError):
            reports.append(parser.validate_json(line))
    return reports

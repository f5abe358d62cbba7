"""Shows the progress of training on a terminal."""

from datetime import timedelta
from textwrap import indent
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

from gptserve.cli.terminal import without_control_characters
from gptserve_model.training.saving.metrics_log import Report

# A budget that stands for "no limit" would overflow a timedelta.
MAX_SHOWN_SECONDS = timedelta(days=99_999).total_seconds()


class TrainingDisplay:
    """Shows a progress bar on standard error, and a line and a sample at each evaluation."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bar = Progress(
            BarColumn(), TaskProgressColumn(), "{task.description}",
            console=self._console, transient=True, refresh_per_second=4,
        )  # fmt: skip
        self._task = self._bar.add_task("", total=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def show(self, report: Report) -> None:
        self._bar.start()  # It starts only now, so that it does not cross the lines logged at start-up.
        seconds_left = report.seconds * (1 / report.progress - 1)
        left = timedelta(seconds=round(min(seconds_left, MAX_SHOWN_SECONDS)))
        speed = f"{report.tokens / report.seconds:,.0f} tokens/s"
        status = f"step {report.step}, loss {report.loss:.3f}, {speed}, {left} left"
        self._bar.update(self._task, completed=report.progress, description=status)
        if report.validation_loss is not None:
            saved = ", saved" if report.saved else ""
            self._console.print(f"{status}; validation {report.validation_loss:.4f}{saved}", soft_wrap=True)
            self._console.print(indent(without_control_characters(report.sample or ""), "    "), style="dim")

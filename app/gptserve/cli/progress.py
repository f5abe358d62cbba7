"""What `gptserve train` shows: a progress bar, and a line and a sample at each evaluation."""

from datetime import timedelta
from textwrap import indent
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

from gptserve.cli.terminal import harmless
from gptserve_model.training.saving.journal import Report

LONGEST_SHOWN = timedelta(days=99_999)  # A budget that stands for "no limit" would overflow a timedelta.


class TrainingDisplay:
    """Shows each report on standard error."""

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
        self._bar.start()  # only now, so that it does not cross the start-up's lines
        seconds_left = report.seconds * (1 / report.progress - 1)
        left = timedelta(seconds=round(min(seconds_left, LONGEST_SHOWN.total_seconds())))
        speed = f"{report.tokens / report.seconds:,.0f} tokens/s"
        status = f"step {report.step}, loss {report.loss:.3f}, {speed}, {left} left"
        self._bar.update(self._task, completed=report.progress, description=status)
        if report.validation_loss is not None:
            saved = ", saved" if report.saved else ""
            self._console.print(f"{status}; validation {report.validation_loss:.4f}{saved}", soft_wrap=True)
            self._console.print(indent(harmless(report.sample or ""), "    "), style="dim")

"""Progress bars for slow starts. It imports rich only once there is such work, so a quick start stays so."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from gptserve.cli.terminal import without_control_characters
from gptserve_model.progress import Advance

if TYPE_CHECKING:
    from rich.progress import Progress


class ProgressBars:
    """A `Display` on standard error, with a line for each piece of work. The lines vanish as they end."""

    def __init__(self) -> None:
        self._bars: Progress | None = None

    @contextmanager
    def __call__(self, description: str, steps: int | None) -> Iterator[Advance]:
        with ExitStack() as stack:
            bars = self._bars or stack.enter_context(self._shown())
            task = bars.add_task(without_control_characters(description), total=steps)
            stack.callback(bars.remove_task, task)
            yield lambda: bars.advance(task)

    @contextmanager
    def _shown(self) -> Iterator["Progress"]:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        self._bars = Progress(
            TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(),
            TimeElapsedColumn(), console=Console(file=sys.stderr, soft_wrap=True), transient=True,
            redirect_stdout=False, refresh_per_second=4,
        )  # fmt: skip
        handlers = logging.root.handlers
        try:
            with self._bars:
                # rich has replaced standard error by a stream whose lines appear above the bars.
                logging.root.handlers = [logging.StreamHandler(sys.stderr)]
                yield self._bars
        finally:
            self._bars, logging.root.handlers = None, handlers

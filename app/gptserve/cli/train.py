"""`gptserve train`."""

from pathlib import Path
from typing import Annotated

import typer

from gptserve.cli.flags import flags
from gptserve.cli.output import Out, Overwrite, check_output
from gptserve_model.training.settings import TrainSettings


@flags("settings", TrainSettings)
def run(
    texts: Annotated[list[Path], typer.Argument(help="UTF-8 text files, or folders of .txt and .md files.")],
    out: Out,
    overwrite: Overwrite = False,
    *,
    settings: TrainSettings,
) -> None:
    """Train a character-level model on your text, keeping the best by validation loss."""
    check_output(out, overwrite)

    from rich.console import Console
    from rich.progress import Progress

    from gptserve_model.training.loop import train

    console = Console(stderr=True, markup=False, highlight=False)
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task("reading", total=1)
        for report in train(texts, out, settings):
            status = f"step {report.step}, loss {report.loss:.3f}"
            bar.update(task, completed=report.progress, description=status)
            if report.validation_loss is not None:
                saved = ", saved" if report.saved else ""
                console.print(f"{status}, validation loss {report.validation_loss:.4f}{saved}")
    console.print(f"The best model is in {out}", soft_wrap=True)

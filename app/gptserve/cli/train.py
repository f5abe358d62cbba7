"""`gptserve train`."""

import gc
import logging
import signal
import sys
import threading
from pathlib import Path
from typing import Annotated

import typer

from gptserve.cli.flags import Out, Overwrite, flags
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@flags("settings", TrainSettings)
def run(
    texts: Annotated[list[Path], typer.Argument(help="Files or folders of text, code or JSON Lines.")],
    out: Out,
    overwrite: Overwrite = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run that wrote --out.")] = False,
    *,
    settings: TrainSettings,
) -> None:
    """Train a model on your text. Options that are left out are chosen for your machine and text."""
    gc.disable()  # Collections over torch's objects would take half a second, while importing and at exit.
    from gptserve.cli.training_display import TrainingDisplay
    from gptserve_model.training.loop import train

    gc.freeze()
    gc.enable()

    stop = threading.Event()
    received = []

    def ask_to_stop(number: int, _: object) -> None:
        received.append(number)
        stop.set()

    def catch_signals() -> None:
        """Before the first step there is nothing to save, so until then a signal ends the process."""
        for number in STOP_SIGNALS:
            signal.signal(number, ask_to_stop)

    with TrainingDisplay() as display:
        result = train(texts, out, settings, resume, display.show, stop, catch_signals, overwrite)
    if result and result.validation_loss is not None:
        log.info("The best model is in %s, with a validation loss of %.4f.", out, result.validation_loss)
    elif received:
        if result:
            log.info("Stopped and saved after step %d. To go on, add --resume.", result.step)
        sys.exit(128 + received[0])

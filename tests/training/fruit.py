"""A corpus whose entropy is known: a word carries log 4 over 6.75 characters, or 0.21 each."""

import random
import threading
import time

from gptserve_model.training.loop import train
from gptserve_model.training.settings import TrainSettings

WORDS = ["apple", "banana", "cherry", "damson"]
TEXT = "\n".join(random.Random(0).choices(WORDS, k=2000))
SMALL = {"layers": 1, "width": 32, "heads": 2, "context": 16, "batch": 16, "device": "cpu"}


def run(
    text_file,
    name="fruit",
    stop_after=None,
    resume=False,
    shape=SMALL,
    overwrite=False,
    clock=time.monotonic,
    **options,
):
    """The checkpoint's path, the result and the reports."""
    out, stop, reports = text_file.with_name(f"{name}.safetensors"), threading.Event(), []

    def on_report(report):
        reports.append(report)
        if report.step + 1 == stop_after:
            stop.set()

    settings = TrainSettings(**shape | options)
    result = train([text_file], out, settings, resume, on_report, stop, overwrite=overwrite, clock=clock)
    return out, result, reports


def as_flags(options):
    return [str(word) for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]

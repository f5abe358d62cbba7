"""A corpus whose entropy is known: a word carries log 4 over 6.75 characters, or 0.21 each."""

import os
import random
import socket
import subprocess
import sys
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


def train_in_two_processes(text_file, options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    out = text_file.with_name("two.safetensors")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launcher += ["--master-addr", "127.0.0.1", "--master-port", str(port), "--local-addr", "127.0.0.1"]
    result = subprocess.run(
        [*launcher, "-m", "gptserve", "train", text_file, "--out", out, *as_flags(options)],
        env=os.environ
        | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stderr.count("The best model") == 1
    return out

import logging
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from gptserve.cli import main
from gptserve.cli.train import STOP_SIGNALS


@pytest.fixture
def call(monkeypatch, capsys, caplog):
    """Runs a command in this process, which saves importing torch again. Its log counts as standard error."""

    def run(*arguments):
        caplog.clear()
        monkeypatch.setattr(sys, "argv", ["gptserve", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        stdout, stderr = capsys.readouterr()
        lines, status = [*stderr.splitlines(), *caplog.messages], ended.value.code or 0
        if isinstance(status, str):  # Python would print this, and exit with 1.
            lines, status = [*lines, status], 1
        return SimpleNamespace(returncode=status, stdout=stdout, stderr="\n".join(lines))

    # A command changes these for the whole process, so they are put back afterwards.
    threads = torch.get_num_threads()
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    for package in ("gptserve", "gptserve_model"):
        caplog.set_level(logging.INFO, package)
    yield run
    torch.set_num_threads(threads)
    for number, handler in handlers.items():
        signal.signal(number, handler)

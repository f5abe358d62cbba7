import logging

import pytest
import torch

from gptserve_model.importing.source import launch, worker


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """These models are so small that more threads only wait for each other."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.fixture
def real_worker():
    """A test that asks for this has the author's class run in a process of its own, as users do."""


@pytest.fixture(autouse=True)
def worker_in_this_process(request, monkeypatch):
    """Starting Python and torch takes far longer than the job itself."""
    if "real_worker" not in request.fixturenames:
        monkeypatch.setattr(launch, "run_worker", lambda folder, _: worker.do_job(folder))


@pytest.fixture
def said(caplog):
    """The log, with the messages in which an import says what it found."""
    caplog.set_level(logging.INFO, "gptserve_model")
    return caplog

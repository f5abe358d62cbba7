import logging

import pytest


@pytest.fixture
def said(caplog):
    """The log, with the messages in which an import says what it found."""
    caplog.set_level(logging.INFO, "gptserve_model")
    return caplog

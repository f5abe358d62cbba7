"""Runs transformers and peft without their output, and turns what they raise into our errors."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from gptserve_model.errors import GptserveError, ModelError

# transformers' verbosity, and torch's default dtype while it builds a model, belong to the whole process.
_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def running_transformers() -> Iterator[None]:
    """In silence, as its reports would break a log, and with the caller's random numbers left alone."""
    output: Any = transformers.logging  # It has no annotations.
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]), torch.no_grad():
        verbosity, had_bars = output.get_verbosity(), output.is_progress_bar_enabled()
        output.set_verbosity(logging.CRITICAL)
        output.disable_progress_bar()
        try:
            yield
        finally:
            output.set_verbosity(verbosity)
            if had_bars:
                output.enable_progress_bar()


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Files that the libraries do not expect can make them raise anything, and seldom say where."""
    try:
        yield
    except GptserveError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"{problem}: {type(error).__name__}: {reason:.400}") from None

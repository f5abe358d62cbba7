"""Finds the line of the author's code that raised an error, or that lets one token see another."""

import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

import gptserve_model
from gptserve_model.importing.modules.calling import Caller, NoLogits
from gptserve_model.importing.modules.faults import Fault

NOT_THE_AUTHORS = tuple(Path(str(package.__file__)).parent for package in (torch, gptserve_model))


def authors_line(frames: Iterable[traceback.FrameSummary]) -> str | None:
    """The innermost frame below our call that is neither torch's nor ours, as `file:line (code)`."""
    for frame in reversed(list(frames)):
        if frame.filename == Caller.last.__code__.co_filename and frame.name == "_forward":
            break
        if not any(Path(frame.filename).is_relative_to(folder) for folder in NOT_THE_AUTHORS):
            return f"{frame.filename}:{frame.lineno}" + (f" (`{frame.line}`)" if frame.line else "")
    return None


def described(error: BaseException) -> str:
    """An error of the author's forward as one line, with the place that raised it."""
    if isinstance(error, NoLogits):
        return str(error)
    line = authors_line(traceback.extract_tb(error.__traceback__))
    message = str(error).strip().partition("\n")[0]
    return f"it raised {type(error).__name__}{f': {message}' * bool(message)}{f', at {line}' * bool(line)}"


def explained(caller: Caller, fault: Fault) -> str:
    """The fault's cause, with the operation that brings it about if that can be found."""
    return f"{fault.cause}; {fault.advice}"

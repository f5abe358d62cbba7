"""What passes between the importer and the process that runs the author's class."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gptserve_model.importing.verifying.losses import Sample

JOB_FILE, OUTCOME_FILE, REFERENCE_FILE = "job.json", "outcome.json", "reference{}.safetensors"


class Job(BaseModel):
    """Which class to build, and what is known about its arguments."""

    checkpoint: Path
    source: Path
    class_name: str | None
    roots: list[Path]  # where the user's other modules may be
    given: dict[str, Any]  # by --set, under the author's names
    known: dict[str, int]  # from the tensors and flags, by meaning
    head_counts: list[int]
    attention_sizes: tuple[int, int]  # of all query heads, and of all key heads
    longest_context: int | None
    sample: Sample | None  # to test doubtful values on


class Outcome(BaseModel):
    """What building and running the class showed."""

    error: str | None = None
    context: int | None = None
    context_is_constant: bool = False  # only the user's constants say so
    heads_are_constant: bool = False  # likewise; the class may still build with no other count
    notes: list[str] = []
    unproven: list[str] = []  # values in use that the loss neither confirms nor rules out
    tested: list[str] = []  # the meanings of the values that were in doubt
    references: int = 0  # how many files of logits were written
    length_limit: int | None = None  # a longer input changes the logits of earlier tokens too

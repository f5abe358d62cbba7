"""What passes between the importer and the process that runs the author's class."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

JOB_FILE, OUTCOME_FILE, REFERENCE_FILE = "job.json", "outcome.json", "reference.safetensors"


class Job(BaseModel):
    checkpoint: Path
    source: Path
    class_name: str | None
    roots: list[Path]  # where the user's other modules may be
    given: dict[str, Any]  # by --set, under the author's names
    known: dict[str, int]  # from the tensors and flags, by meaning
    head_counts: list[int]
    attention_sizes: tuple[int, int]  # of all query heads, and of all key heads
    longest_context: int | None
    text_ids: list[int]


class Outcome(BaseModel):
    error: str | None = None
    context: int | None = None
    notes: list[str] = []

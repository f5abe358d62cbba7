"""Finds a run's input files, in the way that it first did if it is being resumed."""

from collections.abc import Sequence
from pathlib import Path

from gptserve_model.training.data.sources import Sources, find_sources
from gptserve_model.training.saving.run_files import without_own_files
from gptserve_model.training.saving.state import read_settings, state_path
from gptserve_model.training.settings import TrainSettings


def find_inputs(texts: Sequence[Path], out: Path, settings: TrainSettings, resume: bool) -> Sources:
    """On resuming, the validation files may be left out, or named where they are now."""
    if not resume:
        return find_sources(texts, settings)
    saved = read_settings(state_path(out)) or settings
    if saved.validation_file and settings.validation_file:
        saved = saved.model_copy(update={"validation_file": settings.validation_file})
    return find_sources(without_own_files(texts, out), saved)

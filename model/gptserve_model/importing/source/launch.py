"""The importer's side: starts the worker, and makes a model of what it found."""

import json
import logging
import os
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

import gptserve_model
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import load_checkpoint, text_parts_from
from gptserve_model.formats.torch_files import Saved, read_saved
from gptserve_model.importing.modules.adopting import language_module
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.importing.source.building import Builder
from gptserve_model.importing.source.functions import call_function
from gptserve_model.importing.source.job import JOB_FILE, MODEL_FILE, OUTCOME_FILE, Job, Outcome, Recipe
from gptserve_model.importing.source.loader import Project
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel
from gptserve_model.storage.files import read_when_whole

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 1800  # A model of a billion parameters takes minutes over a long context.
ASK_FOR_PATH = "import json, sys; print(json.dumps(sys.path))"


def import_by_source(checkpoint: Path, settings: ImportSettings, record: bool) -> Model | ModuleModel:
    """The author's code runs in this process only if no graph stands for it."""
    file, colon, name = (settings.source or "").rpartition(":")
    if not (colon and name.isidentifier()):  # There is no name, though perhaps a drive letter.
        file, name = settings.source or "", ""
    source = Path(file).expanduser().resolve()
    if not source.is_file():
        raise ModelError(f"--source {file}: there is no such file")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary)
        job = Job(
            checkpoint=checkpoint.absolute(), source=source, name=name or None, record=record,
            settings=_with_text_in_a_file(settings, folder), packages=_packages_of(settings.python),
        )  # fmt: skip
        (folder / JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
        outcome = run_worker(folder, source.name)
        for level, message in outcome.messages:
            log.log(level, "%s", message)
        if outcome.error:
            raise ModelError(outcome.error)
        if outcome.recipe:
            return _build_here(job, outcome.recipe)
        return replace(load_checkpoint(folder / MODEL_FILE), name=checkpoint.stem)


def run_worker(folder: Path, source_name: str) -> Outcome:
    """In a process of its own, the author's code may crash, print or change torch's state."""
    search_path = [str(Path(gptserve_model.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHDYNAMO_DISABLE": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
    }
    try:
        process = subprocess.run(
            [sys.executable, "-B", "-P", "-m", f"{__package__}.worker", folder], env=environment,
            stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise ModelError(f"the code in {source_name} did not finish in {TIMEOUT_SECONDS} s") from None
    if not (folder / OUTCOME_FILE).exists():
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(f"running {source_name} ended with status {process.returncode}: {last_line}")
    return Outcome.model_validate_json((folder / OUTCOME_FILE).read_bytes())


def _build_here(job: Job, recipe: Recipe) -> ModuleModel:
    job.add_packages()
    project = Project(job.source)
    with redirect_stdout(sys.stderr):  # What a constructor prints must not get into generated text.
        if recipe.class_name:
            builder = Builder(project, job.known(read_saved(job.checkpoint)))
            builder.choose(recipe.class_name)
            module = builder.load(recipe.trial).module
        else:
            name, given = job.name or "", job.known(Saved({}, {})).given
            module = read_when_whole(job.checkpoint, lambda path: call_function(project, name, path, given))
        assert module is not None
        lm = language_module(module, recipe.context)
    return ModuleModel(job.checkpoint.stem, lm, *text_parts_from(recipe.text_metadata), recipe.reason)


def _with_text_in_a_file(settings: ImportSettings, folder: Path) -> ImportSettings:
    """The worker cannot read a pipe that this process was given."""
    text = settings.text
    if not text or not (text.is_fifo() or str(text).startswith("/dev/")):
        return settings
    (folder / text.name).write_bytes(text.read_bytes())
    return settings.model_copy(update={"text": folder / text.name})


def _packages_of(python: Path | None) -> list[str]:
    """The folders in which another Python finds its packages. Its standard library is left out."""
    if not python:
        return []
    python = python.expanduser()
    inside = (python / "bin" / "python", python / "Scripts" / "python.exe", python / "python.exe")
    program = next(filter(Path.is_file, inside), python)
    try:
        answer = subprocess.run(
            [program, "-I", "-c", ASK_FOR_PATH], capture_output=True, timeout=60, check=True
        )
        folders: list[str] = json.loads(answer.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
        raise ModelError(f"--python {python} is not a Python or a virtual environment: {error}") from None
    first = next(
        (index for index, folder in enumerate(folders) if folder.endswith("-packages")), len(folders)
    )
    return folders[first:]

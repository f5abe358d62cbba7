"""The importer's side: starts the worker and reads what it found."""

import ast
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

import gptserve_model
from gptserve_model.errors import ModelError
from gptserve_model.importing.inferring.assembly import attention_sizes, head_counts
from gptserve_model.importing.inferring.roles import Roles
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.importing.source.job import JOB_FILE, OUTCOME_FILE, REFERENCE_FILE, Job, Outcome
from gptserve_model.importing.verifying.comparing import Reference
from gptserve_model.importing.verifying.losses import Sample

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 1800  # a model of a billion parameters takes minutes over a long context


def run_source(
    checkpoint: Path, roles: Roles, settings: ImportSettings, context: int | None, sample: Sample | None
) -> tuple[list[Reference], Outcome]:
    """The class's logits on random input, short and then long, and what else running it showed."""
    file, colon, class_name = (settings.source or "").rpartition(":")
    if not (colon and class_name.isidentifier()):  # no class, though perhaps a drive letter
        file, class_name = settings.source or "", ""
    source = Path(file).expanduser().resolve(strict=True)
    counts = [settings.heads] if settings.heads else head_counts(roles)
    sizes = {"vocab_size": len(roles.embedding), "width": roles.width, "layers": len(roles.layers)}
    sizes["mlp_width"] = roles.layers[0].mlp_out.weight.shape[1]
    job = Job(
        checkpoint=checkpoint.resolve(),
        source=source,
        class_name=class_name or None,
        roots=[source.parent, Path.cwd(), source.parent.parent],
        given=dict(map(assignment, settings.set)),
        known=sizes
        | ({"context": context} if context else {})
        | ({"heads": counts[0]} if len(counts) == 1 else {}),
        head_counts=counts,
        attention_sizes=attention_sizes(roles),
        longest_context=None if roles.positions is None else len(roles.positions),
        sample=sample,
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
        run_worker(folder, source.name)
        outcome = Outcome.model_validate_json((folder / OUTCOME_FILE).read_bytes())
        if outcome.error:
            raise ModelError(outcome.error)
        for note in outcome.notes:
            log.info("%s", note)
        files = [folder / REFERENCE_FILE.format(index) for index in range(outcome.references)]
        return [_read_reference(file) for file in files], outcome


def run_worker(folder: Path, source_name: str) -> None:
    """Have a new process do the job in `folder`. That is its working folder, so a stray write lands there."""
    search_path = [str(Path(gptserve_model.__file__).parents[1])]
    if inherited := os.environ.get("PYTHONPATH"):
        search_path.append(inherited)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(search_path)}
    try:
        process = subprocess.run(
            [sys.executable, "-B", "-m", f"{__package__}.worker"], cwd=folder, env=environment,
            stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_SECONDS,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        raise ModelError(f"the class in {source_name} did not finish in {TIMEOUT_SECONDS} s") from None
    if not (folder / OUTCOME_FILE).exists():
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(f"running {source_name} ended with status {process.returncode}: {last_line}")


def _read_reference(path: Path) -> Reference:
    """Copied out of the mapped file, which is about to be deleted."""
    reference = Reference(**{name: tensor.clone() for name, tensor in load_file(path).items()})
    if not reference.logits.isfinite().all():
        raise ModelError(f"on {reference.length:,} tokens, its class gives a logit that is not finite")
    return reference


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and name.isidentifier()):
        raise ModelError(f"--set {text}: write it as name=value")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value

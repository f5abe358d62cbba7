"""`gptserve import`."""

import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from gptserve.cli.flags import Out, Overwrite, flags
from gptserve_model.errors import RecordingError
from gptserve_model.importing.settings import ImportSettings, flag

log = logging.getLogger(__name__)


@flags("importing", ImportSettings)
def run(
    checkpoint: Annotated[
        str, typer.Argument(help="A file from torch.save or safetensors, or any other model.")
    ],
    out: Out,
    overwrite: Overwrite = False,
    *,
    importing: ImportSettings,
) -> None:
    """Save a model that other code trained as a gptserve checkpoint, which then needs no options."""
    from gptserve_model.formats.checkpoint import save_checkpoint
    from gptserve_model.loading import load_model, model_files
    from gptserve_model.module_model import ModuleModel
    from gptserve_model.storage.outputs import claim_checkpoint, refuse_existing

    inputs = [path for name in [checkpoint, *_named_files(importing)] for path in model_files(name)]
    with claim_checkpoint(out, inputs):
        if not overwrite:
            refuse_existing(out)
        model = load_model(checkpoint, importing)
        if isinstance(model, ModuleModel):
            raise RecordingError(
                f"cannot save {checkpoint}, because a checkpoint holds a graph and this model has none: "
                f"{model.reason}\nIt can still be served, more slowly, by its own code:\n"
                f"  {_serve_command(checkpoint, importing)}"
            )
        save_checkpoint(model, out)
    log.info("Saved %s", out)


def _serve_command(checkpoint: str, importing: ImportSettings) -> str:
    words = ["gptserve", "serve", checkpoint]
    for name, value in importing.model_dump(exclude_defaults=True).items():
        for item in value if isinstance(value, list) else [value]:
            words += [flag(name)] if item is True else [flag(name), str(item)]
    return shlex.join(words)


def _named_files(importing: ImportSettings) -> list[str]:
    """Every option's value that may name a file, so that a new option is covered too."""
    names = [str(value) for _, value in importing if isinstance(value, str | Path)]
    names.append((importing.source or "").rpartition(":")[0])  # It may be written FILE:NAME.
    return [name for name in names if name]

"""`gptserve import`."""

import logging
from typing import Annotated

import typer

from gptserve.cli.flags import flags
from gptserve.cli.output import Out, Overwrite, check_output
from gptserve_model.importing.settings import ImportSettings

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
    check_output(out, overwrite)

    from gptserve_model.checkpoint import save_checkpoint
    from gptserve_model.loading import load_model

    save_checkpoint(load_model(checkpoint, importing), out)
    log.info("Saved %s", out)

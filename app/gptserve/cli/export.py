"""`gptserve export`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

log = logging.getLogger(__name__)


def run(
    model: Annotated[str, typer.Argument(help="A checkpoint, or shakespeare.")],
    out: Annotated[Path, typer.Option(help="The folder to make.")],
) -> None:
    """Write a llama or gpt2 model as a Hugging Face folder, which transformers loads."""
    from gptserve_model.exporting import export_folder
    from gptserve_model.loading import load_model

    export_folder(load_model(model), out)
    log.info("Saved %s", out)

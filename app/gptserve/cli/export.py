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
    """Write a model that gptserve trained or fine-tuned as a Hugging Face folder, for transformers."""
    from gptserve_model.formats.huggingface.exporting import export_folder
    from gptserve_model.loading import load_without_options
    from gptserve_model.storage.files import writing
    from gptserve_model.storage.outputs import lock_output

    with lock_output(out):
        loaded = load_without_options(model)
        with writing(out):
            export_folder(loaded, out)
    log.info("Saved %s", out)

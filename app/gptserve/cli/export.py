"""`gptserve export`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

log = logging.getLogger(__name__)


def run(
    model: Annotated[str, typer.Argument(help="A checkpoint, its .adapter file, or shakespeare.")],
    out: Annotated[Path, typer.Option(help="The folder to make.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only what a run with --lora trained, for peft.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(help="The adapter's base model, if it is not where the run found it.")
    ] = None,
) -> None:
    """Write a model that gptserve trained or fine-tuned as a folder for transformers, or for peft."""
    from gptserve_model.errors import GptserveError
    from gptserve_model.formats.huggingface.exporting import export_folder
    from gptserve_model.loading import load_without_options
    from gptserve_model.storage.files import writing
    from gptserve_model.storage.outputs import lock_output
    from gptserve_model.training.lora.exporting.folder import export_adapter
    from gptserve_model.training.saving.adapter_file import adapter_of, is_adapter_file

    path = Path(model).expanduser()
    adapter = adapter or is_adapter_file(path)
    if base and not adapter:
        raise GptserveError("--base is for an export with --adapter")
    with lock_output(out):
        if adapter:
            saved = adapter_of(path)
            with writing(out):
                export_adapter(saved, out, base)
        else:
            loaded = load_without_options(model)
            with writing(out):
                export_folder(loaded, out)
    log.info("Saved %s", out)

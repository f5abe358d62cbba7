"""The checkpoint that a command writes."""

from pathlib import Path
from typing import Annotated

import typer

from gptserve_model.errors import GptserveError

Out = Annotated[Path, typer.Option(help="The checkpoint to write, ending in .safetensors.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")]


def check_output(out: Path, overwrite: bool) -> None:
    """Refuse, before any work is done, a name that is wrong or taken."""
    if out.suffix != ".safetensors" or out.is_dir():
        raise GptserveError(f"--out {out} must be a file name that ends in .safetensors")
    if out.exists() and not overwrite:
        raise GptserveError(f"{out} exists; choose another --out, or give --overwrite")
    out.parent.mkdir(parents=True, exist_ok=True)

"""The options of a command that writes a checkpoint."""

from pathlib import Path
from typing import Annotated

import typer

Out = Annotated[Path, typer.Option(help="The checkpoint to write, ending in .safetensors.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the file if it exists and is not an input.")
]

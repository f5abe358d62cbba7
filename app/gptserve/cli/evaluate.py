"""`gptserve eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gptserve.cli.flags import flags
from gptserve_model.devices import choose_device
from gptserve_model.training.settings import TrainSettings


@flags("settings", TrainSettings, only=("context", "encoding", "text_field", "read_as", "device"))
def run(
    model: Annotated[
        str, typer.Argument(help="A checkpoint, a Hugging Face folder, a hub name or shakespeare.")
    ],
    file: Annotated[Path, typer.Argument(help="The text or the conversations to score.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    settings: TrainSettings,
) -> None:
    """Measure how well a model predicts a text, or the answers of conversations, in float32."""
    from gptserve_model.loading import load_without_options
    from gptserve_model.training.scoring import score_file

    file.stat()  # A mistyped name is reported before a large model is loaded.
    score = score_file(load_without_options(model), file, settings, choose_device(settings.device))
    if as_json:
        print(json.dumps(vars(score)))
    else:
        print(
            f"loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, {score.bits_per_byte:.4f} bits/byte"
        )

"""`gptserve eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gptserve_model.devices import DeviceName, choose_device


def run(
    model: Annotated[
        str, typer.Argument(help="A checkpoint, a Hugging Face folder, a hub name or shakespeare.")
    ],
    file: Annotated[Path, typer.Argument(help="The UTF-8 text to score.")],
    device: Annotated[DeviceName, typer.Option(help="auto is CUDA if there is a GPU.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure how well a model predicts a text, in float32."""
    from gptserve_model.loading import load_without_options
    from gptserve_model.storage.files import read_text
    from gptserve_model.training.evaluation import score_text

    text = read_text(file)
    score = score_text(load_without_options(model), text, choose_device(device))
    if as_json:
        print(json.dumps(vars(score)))
    else:
        print(
            f"loss {score.loss:.4f}, perplexity {score.perplexity:.2f}, {score.bits_per_byte:.4f} bits/byte"
        )

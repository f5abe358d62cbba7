"""`gptserve generate`."""

import json
import sys
from typing import Annotated

import typer

import gptserve
from gptserve.backends.settings import RunnerSettings
from gptserve.cli.flags import MODEL_HELP, flags
from gptserve.cli.terminal import without_control_characters, write_output
from gptserve.engine.options import GenerationOptions
from gptserve_model.importing.settings import ImportSettings


@flags("importing", ImportSettings)
@flags("settings", RunnerSettings)
@flags("options", GenerationOptions)
def run(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print the answer as /generate would.")] = False,
    *,
    options: GenerationOptions,
    settings: RunnerSettings,
    importing: ImportSettings,
) -> None:
    """Stream a continuation to the terminal, with no server."""
    with gptserve.load(model, **dict(settings), **dict(importing)) as loaded:
        if as_json or options.logprobs is not None:
            print(json.dumps(loaded.generate(prompt, **dict(options)), default=vars))
            return
        deltas = loaded.stream(prompt, **dict(options))
        _show(prompt)
        for delta in deltas:
            _show(delta.text)
        print()


def _show(text: str) -> None:
    write_output(without_control_characters(text) if sys.stdout.isatty() else text)

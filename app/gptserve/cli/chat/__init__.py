"""`gptserve chat`. It imports the engine only when it runs, so that `--help` is quick."""

from contextlib import closing
from typing import Annotated

import typer

from gptserve.cli.flags import flags
from gptserve.engine.options import GenerationOptions
from gptserve.hosting.settings import EngineSettings
from gptserve_model.errors import GptserveError
from gptserve_model.importing.settings import ImportSettings


@flags("importing", ImportSettings)
@flags("settings", EngineSettings)
@flags("options", GenerationOptions, show_defaults=False)
def run(
    model: Annotated[
        str | None, typer.Argument(help="A checkpoint, a Hugging Face folder or a hub name, NAME[@REVISION].")
    ] = None,
    system: Annotated[str, typer.Option(metavar="TEXT", help="The system prompt.")] = "",
    reasoning_effort: Annotated[
        str | None, typer.Option(metavar="LEVEL", help="none, or a level that the model's template reads.")
    ] = None,
    *,
    options: GenerationOptions,
    settings: EngineSettings,
    importing: ImportSettings,
) -> None:
    """Talk with a model in the terminal, with no server.

    Sampling follows the model's own defaults, and an answer may fill the context. Each line of piped input
    is a message, and standard output gets only the answers.
    """
    if options.logprobs is not None:
        raise GptserveError("--logprobs: a chat shows only text; use `gptserve generate`, or the server")

    from gptserve.cli.chat.history import History
    from gptserve.cli.chat.session import converse
    from gptserve.hosting.startup import start_engine

    with closing(start_engine(model, importing, settings, max_queue=None)) as engine:
        if not engine.model.defaults.chat_template:
            raise GptserveError(
                f"{engine.model.name} has no chat template, so it can only continue a text, as `gptserve "
                "generate` does. To chat, name a model such as HuggingFaceTB/SmolLM2-135M-Instruct, "
                "or give --chat-template FILE"
            )
        all_answered = converse(engine, History(engine, options, system, reasoning_effort))
    raise typer.Exit(0 if all_answered else 1)

"""`gptserve serve`."""

from typing import Annotated

import typer

from gptserve.api.settings import ServerSettings
from gptserve.cli.flags import MODEL_HELP, flags
from gptserve_model.importing.settings import ImportSettings


@flags("importing", ImportSettings, env=True)
@flags("settings", ServerSettings, env=True)
def run(
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_HELP} Or a folder of checkpoints.", envvar="GPTSERVE_MODEL")
    ] = None,
    *,
    settings: ServerSettings,
    importing: ImportSettings,
) -> None:
    """Serve a model over HTTP. Every option is also a variable: --max-batch is GPTSERVE_MAX_BATCH."""
    from gptserve.api.server import serve

    serve(model, settings, importing)

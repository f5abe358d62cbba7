"""`gptserve serve`. It imports the server only when it runs, so that `--help` is quick."""

import gc
import logging
import os
import sys
import threading
from contextlib import ExitStack
from functools import wraps
from typing import Annotated, Any

import typer

from gptserve.api.settings import ServerSettings
from gptserve.cli.flags import MODEL_HELP, Command, flags
from gptserve_model.errors import GptserveError
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.progress import showing_progress

log = logging.getLogger(__name__)
# At Python's default, collecting garbage takes a twentieth of a start. This was set by hand.
OBJECTS_BETWEEN_COLLECTIONS = 20_000


def _with_variables(command: Command) -> Command:
    """Give each option that has no flag the value of its variable, before anything looks at the options."""

    @wraps(command)
    def run(**values: Any) -> None:
        from gptserve.api.variables import read_variables

        variables = read_variables()
        command(**{name: variables.get(name) if value is None else value for name, value in values.items()})

    return run


def _logged(command: Command) -> Command:
    """Put all that the command says into the server's log, from a mistaken option to its last error."""

    @wraps(command)
    def run(**values: Any) -> None:
        from gptserve.api.observability.logs import logging_to
        from gptserve.api.observability.stray_output import logging_stray_output

        as_json = values["log_format"] == "json"
        status = 1
        with logging_to(sys.stderr.fileno(), as_json), ExitStack() as only_json:
            if as_json:
                only_json.enter_context(logging_stray_output())
                only_json.enter_context(showing_progress(None))
            try:
                command(**values)
                status = 0
            except (GptserveError, OSError) as error:
                log.error("error: %s", error)
            except Exception:
                log.exception("The server failed.")
        if any(thread.name.startswith("gptserve-") for thread in threading.enumerate()):
            os._exit(status)  # An orderly exit would wait for a thread that hangs, or crash one that loads.
        raise typer.Exit(status)

    return run


@_with_variables
@_logged
@flags("importing", ImportSettings)
@flags("settings", ServerSettings)
def run(
    model: Annotated[
        list[str] | None,
        typer.Argument(
            help=f"{MODEL_HELP} Or a folder of models. Of several, the first is the default. "
            "Also GPTSERVE_MODEL."
        ),
    ] = None,
    *,
    settings: ServerSettings,
    importing: ImportSettings,
) -> None:
    """Serve models over HTTP. Every option is also a variable: --max-batch is GPTSERVE_MAX_BATCH."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    from gptserve.api.server.process import serve

    serve(model or [], settings, importing)

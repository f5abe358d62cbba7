"""The command line. Commands import torch only when they run, so that `--help` is quick."""

import logging
import sys
from importlib import import_module
from typing import Annotated

import typer

from gptserve.cli.flags import GroupedCommand
from gptserve.cli.progress import ProgressBars
from gptserve.version import VERSION
from gptserve_model.errors import GptserveError
from gptserve_model.progress import showing_progress

# Each command has a module here, with a `run`.
COMMANDS = {
    "serve": "serve", "chat": "chat", "generate": "generate", "train": "train",
    "import": "importer", "export": "export", "eval": "evaluate", "bench": "bench",
}  # fmt: skip


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gptserve {VERSION}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    app = typer.Typer(
        help="Serve a GPT you trained yourself.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_common_options)
    # Making the flags of the other commands would only delay the one that is named.
    for name in COMMANDS.keys() & sys.argv[1:2] or COMMANDS:
        app.command(name, cls=GroupedCommand)(import_module(f"{__name__}.{COMMANDS[name]}").run)

    logging.basicConfig(format="%(message)s")
    for package in ("gptserve", "gptserve_model"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        with showing_progress(ProgressBars() if sys.stderr and sys.stderr.isatty() else None):
            app(prog_name="gptserve")
    except (GptserveError, OSError) as error:
        sys.exit(f"error: {error}")

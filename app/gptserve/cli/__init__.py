"""The command line. Commands import torch only when they run, so that `--help` is quick."""

import logging
import sys

import typer

from gptserve.cli import bench, evaluate, export, generate, importer, serve, train
from gptserve_model.errors import GptserveError


def main() -> None:
    app = typer.Typer(
        help="Serve a GPT you trained yourself.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.command("serve")(serve.run)
    app.command("generate")(generate.run)
    app.command("train")(train.run)
    app.command("import")(importer.run)
    app.command("export")(export.run)
    app.command("eval")(evaluate.run)
    app.command("bench")(bench.run)

    logging.basicConfig(format="%(message)s")
    for package in ("gptserve", "gptserve_model"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        app(prog_name="gptserve")
    except (GptserveError, OSError) as error:
        sys.exit(f"error: {error}")

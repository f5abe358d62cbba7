"""From a model's name to an engine that is warm."""

import logging
import time
from os import PathLike

from gptserve.backends.selection import create_runner
from gptserve.backends.settings import RunnerSettings
from gptserve.engine.engine import Engine
from gptserve.engine.options import GenerationOptions
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import load_model

log = logging.getLogger(__name__)


def start_engine(
    source: str | PathLike[str] | None,
    importing: ImportSettings,
    settings: RunnerSettings,
    max_queue: int | None,
) -> Engine:
    started = time.monotonic()
    model = load_model(source, importing)
    engine = Engine(model.info, create_runner(model, settings), max_queue)
    try:
        _warm_up(engine)
    except BaseException:
        engine.close()
        raise
    runner, seconds = engine.runner, time.monotonic() - started
    log.info(
        "Loaded %s in %.1f s: %.1fM parameters, context %d, %s on %s with the %s backend.",
        model.name, seconds, model.parameters / 1e6, model.config.context,
        runner.dtype, runner.device, runner.backend,
    )  # fmt: skip
    return engine


def _warm_up(engine: Engine) -> None:
    """One short request down the real path, so that a model that cannot run fails here."""
    request = engine.prepare([0, 0], GenerationOptions(max_new_tokens=2, on_context_full="slide"))
    engine.submit(request)
    next(engine.follow(request, streaming=False))

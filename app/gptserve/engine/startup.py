"""From a model's name to engines that are warm."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from os import PathLike
from pathlib import Path

from gptserve.backends.selection import choose_threads, create_runner
from gptserve.backends.settings import RunnerSettings
from gptserve.engine.catalog import Catalog
from gptserve.engine.engine import Engine
from gptserve.engine.heap import trim_heap
from gptserve.engine.options import GenerationOptions
from gptserve.engine.statistics import Statistics
from gptserve.engine.turns import Turns
from gptserve.engine.watching import Watcher, checkpoints_in
from gptserve_model.checkpoint import is_checkpoint
from gptserve_model.errors import ModelError
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import load_model

log = logging.getLogger(__name__)


def start_engine(
    source: str | PathLike[str] | None,
    importing: ImportSettings,
    settings: RunnerSettings,
    max_queue: int | None,
    turns: Turns | None = None,
) -> Engine:
    started = time.monotonic()
    model = load_model(source, importing)
    trim_heap()
    info, parameters, runner = model.info, model.parameters, create_runner(model, settings)
    del model  # before a draft is made, so that three copies of the weights are never held
    engine = Engine(info, runner, max_queue, turns, settings.speculation, choose_threads(settings))
    try:
        _warm_up(engine)
    except BaseException:
        engine.close()
        raise
    trim_heap()
    log.info(
        "Loaded %s in %.1f s: %.1fM parameters, context %d, %s on %s with the %s backend.",
        info.name, time.monotonic() - started, parameters / 1e6, info.config.context,
        runner.dtype, runner.device, runner.backend,
    )  # fmt: skip
    return engine


@contextmanager
def open_catalog(
    source: str | None, importing: ImportSettings, settings: RunnerSettings, max_queue: int
) -> Iterator[Catalog]:
    """One model, or a folder's checkpoints. Our own checkpoint files are loaded again when they change."""
    catalog, path = Catalog(), Path(source or "").expanduser()
    load = partial(start_engine, importing=importing, settings=settings, max_queue=max_queue, turns=Turns())
    watcher = None
    if source and path.is_dir() and not (path / "config.json").exists():
        watcher = Watcher(catalog, partial(checkpoints_in, path), load)
        watcher.start(already_loaded=False)
        if not catalog.current() and checkpoints_in(path):
            watcher.close()
            raise ModelError(f"none of the checkpoints in {path} could be loaded")
        log.info("Watching %s for .safetensors checkpoints.", path)
    else:
        if path.is_file() and is_checkpoint(path):
            watcher = Watcher(catalog, lambda: [path], load)
        engine = load(source)
        catalog.put(engine.model.name, engine)
        del engine  # or a replaced model would never be freed
        if watcher:
            watcher.start(already_loaded=True)
    with closing(watcher) if watcher else nullcontext():
        yield catalog


def _warm_up(engine: Engine) -> None:
    """One short request down the real path, so that a model that cannot run fails here."""
    request = engine.prepare([0, 0], GenerationOptions(max_new_tokens=2, on_context_full="slide"))
    engine.submit(request)
    next(engine.follow(request, streaming=False))
    engine.statistics = Statistics()

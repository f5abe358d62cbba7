"""From a model's name to engines that are warm."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

from gptserve.backends.selection import create_runner
from gptserve.backends.settings import RunnerSettings
from gptserve.backends.threads import choose_threads, make_forks_safe
from gptserve.engine.engine import Engine
from gptserve.engine.lookahead.kinds import lookaheads_for
from gptserve.engine.time_slicer import TimeSlicer
from gptserve.hosting.catalog import Catalog
from gptserve.hosting.heap import trim_heap
from gptserve.hosting.model_files import model_at, models_in
from gptserve.hosting.watcher import Watcher
from gptserve_model.formats.checkpoint import is_checkpoint
from gptserve_model.importing.modules.live import LiveModule
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.loading import is_model_folder, load_model

log = logging.getLogger(__name__)

Source = str | PathLike[str] | LiveModule | None


def start_engine(
    source: Source,
    importing: ImportSettings,
    settings: RunnerSettings,
    max_queue: int | None,
    time_slicer: TimeSlicer | None = None,
    name: str | None = None,
) -> Engine:
    """Load and warm a model. It keeps its own name unless it is given one."""
    started = time.monotonic()
    make_forks_safe()
    if isinstance(source, LiveModule):
        model = source.load(record=settings.backend != "module")
    else:
        model = load_model(source, importing, record=settings.backend != "module")
    trim_heap()
    info = replace(model.info, name=name or model.name)
    parameters, runner = model.parameters, create_runner(model, settings)
    del model  # It goes before a draft is made, so that three copies of the weights are never held.
    lookaheads, threads = lookaheads_for(runner, settings.speculation), choose_threads(settings)
    engine = Engine(
        info, runner, lookaheads, max_queue=max_queue, threads=threads, time_slicer=time_slicer
    ).start()
    try:
        engine.warm_up()
    except BaseException:
        engine.close()
        raise
    trim_heap()
    log.info(
        "Loaded %s in %.1f s: %.1fM parameters, context %d, %s on %s with the %s backend.",
        info.name, time.monotonic() - started, parameters / 1e6, info.context,
        runner.dtype, runner.device, runner.backend,
    )  # fmt: skip
    return engine


@contextmanager
def open_catalog(
    source: Source, importing: ImportSettings, settings: RunnerSettings, max_queue: int
) -> Iterator[Catalog]:
    """One model, or all that a folder has. A folder or a single file is watched for changes."""
    catalog, time_slicer = Catalog(), TimeSlicer()
    path = Path(source).expanduser() if source and not isinstance(source, LiveModule) else None

    def load(model: Source, name: str | None = None) -> Engine:
        return start_engine(model, importing, settings, max_queue, time_slicer, name)

    watcher = None
    if path and path.is_dir() and not is_model_folder(path):
        watcher = Watcher(catalog, partial(models_in, path), load)
        watcher.start(already_loaded=False)
        log.info("Watching %s for .safetensors checkpoints and Hugging Face folders.", path)
    else:
        if path and path.is_file():
            # An import may take longer than its script's time between saves, so it checks its own reading.
            watcher = Watcher(catalog, lambda _: model_at(path), load, reads_whole=not is_checkpoint(path))
        engine = load(source)
        catalog.put(engine.model.name, engine)
        del engine  # Otherwise this frame would keep a replaced model alive.
        if watcher:
            watcher.start(already_loaded=True)
    with closing(watcher) if watcher else nullcontext():
        yield catalog

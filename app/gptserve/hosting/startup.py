"""From a model's name to an engine that is warm."""

import logging
import time
from dataclasses import replace

from gptserve.backends.settings import RunnerSettings
from gptserve.backends.threads import choose_threads, make_forks_safe
from gptserve.engine.engine import Engine
from gptserve.engine.lookahead.kinds import lookaheads_for
from gptserve.engine.time_slicer import TimeSlicer
from gptserve.hosting.heap import trim_heap
from gptserve.hosting.runners import Source, open_runner
from gptserve.hosting.settings import EngineSettings
from gptserve_model.chat.template_files import with_template
from gptserve_model.importing.settings import ImportSettings

log = logging.getLogger(__name__)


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
    threads = choose_threads(settings)
    if settings.threads and threads < settings.threads:
        log.warning(
            "--threads %d is far more than the cores here, so %d are used.", settings.threads, threads
        )
    info, parameters, runner = open_runner(source, importing, settings)
    info = replace(info, name=name or info.name)
    if isinstance(settings, EngineSettings) and settings.chat_template:
        info = with_template(info, settings.chat_template)
    lookaheads = lookaheads_for(runner, settings.speculation)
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

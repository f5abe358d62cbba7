"""`gptserve.serve`: the server on a thread of its own, in the caller's process."""

import atexit
import logging
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Any, Self

from gptserve.api.observability.logs import logging_to
from gptserve.api.server.listener import bind, url_of
from gptserve.api.server.process import Server, warn_if_open
from gptserve.api.settings import ServerSettings
from gptserve.api.variables import read_variables
from gptserve.hosting.arguments import read_arguments
from gptserve.hosting.lineup import open_catalog
from gptserve.hosting.runners import Source
from gptserve_model.errors import GptserveError
from gptserve_model.importing.settings import ImportSettings

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02  # Windows delivers no Ctrl-C to a wait that has no timeout.
STDERR = 2


class BackgroundServer:
    """A server that is ready at `url`, and runs until it is closed or the process ends.

    It has its own thread and event loop, so the caller may be inside a running loop, as a notebook's cell is.
    """

    def __init__(self, source: Source, importing: ImportSettings, settings: ServerSettings) -> None:
        self._error: BaseException | None = None
        self._ended = threading.Event()  # After Ctrl-C, Thread.join may report a live thread as ended.
        with ExitStack() as resources:
            if "log_format" in settings.model_fields_set:
                _take_over_the_log(resources, as_json=settings.log_format == "json")
            self._listener = resources.enter_context(bind(settings.host, settings.port))
            self.url = url_of(self._listener)
            self._catalog = resources.enter_context(
                open_catalog(source, importing, settings, settings.max_queue)
            )
            resources.callback(self._close_engines)
            warn_if_open(self._listener, settings)
            self._server = Server(self._catalog, settings)
            self._resources = resources.pop_all()
        threading.Thread(target=self._run, name="gptserve-server", daemon=True).start()
        atexit.register(self.close)
        try:
            while not (self._server.started or self._ended.wait(POLL_SECONDS)):
                pass
        except BaseException:
            self.close()
            raise
        self._raise_if_failed()

    def wait(self) -> None:
        """Block until it is closed, or until Ctrl-C or SIGTERM closes it. Raises if it has failed."""
        with ExitStack() as handlers, suppress(KeyboardInterrupt):
            if threading.current_thread() is threading.main_thread():
                usual = signal.signal(signal.SIGTERM, lambda *_: setattr(self._server, "should_exit", True))
                handlers.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL if usual is None else usual)
            self._wait_for_the_end()
        self.close()
        self._raise_if_failed()

    def close(self) -> None:
        """Give running requests `drain_seconds` to finish, and then free the port and the models."""
        self._server.should_exit = True
        self._wait_for_the_end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gptserve server at {self.url}{', closed' * self._ended.is_set()}>"

    def _run(self) -> None:
        try:
            with self._resources:
                self._server.run([self._listener])
        except BaseException as error:  # uvicorn ends a failed start with SystemExit.
            self._error = error
        finally:
            atexit.unregister(self.close)
            self._ended.set()

    def _wait_for_the_end(self) -> None:
        while not self._ended.wait(POLL_SECONDS):
            pass

    def _close_engines(self) -> None:
        """Unlike `gptserve serve`, the process goes on, so their memory is given back."""
        for engine in self._catalog.current():
            self._catalog.remove(engine.model.name)
            engine.close()

    def _raise_if_failed(self) -> None:
        if isinstance(self._error, GptserveError):
            raise self._error
        if self._error or self._catalog.failed:
            raise GptserveError("the server failed; the cause is in the log above") from self._error


def serve_from_python(model: object, keywords: dict[str, Any], block: bool) -> BackgroundServer:
    """Variables count as they do for `gptserve serve`, so that a key which is set there is asked for."""
    variables = {
        name: value for name, value in read_variables().items() if name in ServerSettings.model_fields
    }
    server = BackgroundServer(*read_arguments(model, variables | keywords, ServerSettings))
    if block:
        if not log.isEnabledFor(logging.INFO):  # The server's own line is not shown then.
            print(f"Ready at {server.url}", file=sys.stderr, flush=True)
        server.wait()
    return server


def _take_over_the_log(resources: ExitStack, as_json: bool) -> None:
    """Otherwise the program's own settings for `logging` decide what is written, as for any library."""
    for logger in map(logging.getLogger, ("gptserve", "gptserve_model")):
        resources.callback(logger.setLevel, logger.level)
        resources.callback(setattr, logger, "propagate", logger.propagate)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        resources.enter_context(logging_to(STDERR, as_json, logger))

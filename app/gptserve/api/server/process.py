"""The server process: its start, its watchdog and its orderly end."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import uvicorn

from gptserve.api.app import create_app
from gptserve.api.middleware.guard import is_loopback
from gptserve.api.server.connection import IDLE_SECONDS, Connection, ConnectionLimit, allowed_connections
from gptserve.api.server.listener import bind, listen, url_of
from gptserve.api.settings import ServerSettings
from gptserve.engine.time_slicer import AwakeClock
from gptserve.hosting.catalog import Catalog
from gptserve.hosting.lineup import open_catalog
from gptserve_model.errors import GptserveError
from gptserve_model.importing.settings import ImportSettings

log = logging.getLogger(__name__)

# After the drain, each unfinished request is sent its error. This was set by hand, so that with the default
# drain the server still ends inside the 30 s that the compose file gives it.
SHUTDOWN_MARGIN_SECONDS = 3
MAX_TICK_GAP_SECONDS = 2.0  # Connections are checked once a second, so a longer gap is a pause.


class Server(uvicorn.Server):
    """uvicorn's server, which here also watches the engines, and drains them when it is told to stop.

    `clock` times idle and slow clients. By default it is one that leaves out pauses of the process.
    """

    def __init__(
        self, catalog: Catalog, settings: ServerSettings, clock: Callable[[], float] | None = None
    ) -> None:
        limit = ConnectionLimit(allowed_connections())
        config = uvicorn.Config(
            create_app(catalog, settings),
            http=cast(Any, partial(Connection, limit)),
            log_config=None,
            access_log=False,  # uvicorn would log query strings, which hold prompts.
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=round(settings.drain_seconds + SHUTDOWN_MARGIN_SECONDS),
        )
        super().__init__(config)
        self._catalog = catalog
        self._drain_seconds = settings.drain_seconds
        self._clock = clock or AwakeClock(MAX_TICK_GAP_SECONDS).now
        self._url = ""
        self._logged_ready: bool | None = None
        catalog.on_failure = lambda: setattr(self, "should_exit", True)
        self.should_exit = catalog.failed

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        (listener,) = sockets or []
        listen(listener)
        self._url = url_of(listener)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        for engine in self._catalog.running():
            engine.fail_if_stalled()
        self._log_readiness()
        if counter % 10 == 0:  # uvicorn ticks ten times a second.
            now = self._clock()
            for connection in list(self.server_state.connections):
                cast(Connection, connection).enforce_timeouts(now)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let requests finish. One that runs out of time gets an error, never a clean-looking end."""
        engines = self._catalog.running()
        snapshots = [engine.snapshot() for engine in engines]
        unfinished = sum(snapshot.running + snapshot.waiting for snapshot in snapshots)
        if unfinished:
            log.info("Waiting up to %g s for %d requests to finish.", self._drain_seconds, unfinished)
        for engine in engines:
            asyncio.get_running_loop().call_later(self._drain_seconds, engine.stop)
        await super().shutdown(sockets)
        for engine in engines:
            engine.close()

    def _log_readiness(self) -> None:
        ready = bool(self._catalog.current())
        if ready and not self._logged_ready:
            log.info("Ready at %s", self._url)
        elif not ready and self._logged_ready is not False:
            log.warning("Listening at %s with nothing to serve: %s.", self._url, self._catalog.why_empty())
        self._logged_ready = ready


def warn_if_open(listener: socket.socket, settings: ServerSettings) -> None:
    if not (settings.api_key or is_loopback(listener.getsockname()[0])):
        log.warning("There is no --api-key, so anyone who can reach %s can use the model.", settings.host)


def serve(models: list[str], settings: ServerSettings, importing: ImportSettings) -> None:
    """Load the models, and serve them until a signal or a failure ends the server."""
    with (
        bind(settings.host, settings.port) as listener,
        open_catalog(models, importing, settings, settings.max_queue) as catalog,
    ):
        gc.freeze()  # A full collection over torch's and Numba's objects would pause every stream.
        warn_if_open(listener, settings)
        signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises the signal again once it has drained.
        Server(catalog, settings).run([listener])
    if catalog.failed:
        raise GptserveError("the server failed; the cause is in the log above")

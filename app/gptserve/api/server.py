"""The server process: its socket, its start and its orderly end."""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from typing import cast

import uvicorn

from gptserve.api.app import create_app
from gptserve.api.connection import IDLE_SECONDS, Connection
from gptserve.api.guard import is_loopback
from gptserve.api.logs import logging_to_stderr
from gptserve.api.settings import ServerSettings
from gptserve.engine.catalog import Catalog
from gptserve.engine.startup import open_catalog
from gptserve_model.errors import GptserveError
from gptserve_model.importing.settings import ImportSettings

log = logging.getLogger(__name__)
FAREWELL_SECONDS = 3  # after the drain, for sending each unfinished request its error


class Server(uvicorn.Server):
    def __init__(self, catalog: Catalog, settings: ServerSettings) -> None:
        config = uvicorn.Config(
            create_app(catalog, settings),
            http=Connection,
            log_config=None,
            access_log=False,  # a query string holds a prompt
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=round(settings.drain_seconds + FAREWELL_SECONDS),
        )
        super().__init__(config)
        self._catalog, self._drain_seconds = catalog, settings.drain_seconds
        catalog.on_failure = lambda: setattr(self, "should_exit", True)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            log.info("Ready at http://%s:%d", f"[{host}]" if ":" in host else host, port)

    async def on_tick(self, counter: int) -> bool:
        for engine in self._catalog.running():
            engine.fail_if_stalled()
        if counter % 10 == 0:  # once a second
            for connection in list(self.server_state.connections):
                cast(Connection, connection).drop_if_idle(time.monotonic())
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let requests finish. One that runs out of time gets an error, never a clean-looking end."""
        engines = self._catalog.running()
        if unfinished := sum(len(engine.scheduler.running) + engine.waiting for engine in engines):
            log.info("Waiting up to %g s for %d requests to finish.", self._drain_seconds, unfinished)
        for engine in engines:
            asyncio.get_running_loop().call_later(self._drain_seconds, engine.stop)
        await super().shutdown(sockets)
        for engine in engines:
            engine.close()


def serve(model: str | None, settings: ServerSettings, importing: ImportSettings) -> None:
    with (
        logging_to_stderr(settings.log_format == "json"),
        bind(settings.host, settings.port) as listener,
        open_catalog(model, importing, settings, settings.max_queue) as catalog,
    ):
        gc.freeze()  # a full collection over torch's and Numba's objects would pause every stream
        if not (settings.api_key or is_loopback(listener.getsockname()[0])):
            log.warning("There is no --api-key, so anyone who can reach %s can use the model.", settings.host)
        signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has drained
        Server(catalog, settings).run([listener])
    if catalog.failed:
        raise GptserveError("the engine failed; the cause is in the log above")


def bind(host: str, port: int) -> socket.socket:
    """Claim the port before the model loads. Connections are refused until the server listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    if os.name == "posix":  # on Windows this would share a port that is in use
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise GptserveError(
            f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port"
        ) from None
    return listener

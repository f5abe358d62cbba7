"""The listening socket. Its port is claimed before the model loads, and opened once the model is warm."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from gptserve_model.errors import GptserveError


def bind(host: str, port: int) -> socket.socket:
    """Claim the port. Connections are refused until `listen`.

    Linux lets sockets with SO_REUSEADDR share a port while none of them listens, so two servers would
    both load their models. The option is therefore on only for getting past an earlier server's leftovers.
    """
    with _explaining(host, port):
        listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        try:
            _bind_alone(listener, (host, port))
        except OSError:
            listener.close()
            raise
    return listener


def listen(listener: socket.socket) -> None:
    """Open the port. Its connections inherit SO_REUSEADDR, so that the next server can follow at once."""
    with _explaining(*listener.getsockname()[:2]):
        _reuse_address(listener, True)
        listener.listen()


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind_alone(listener: socket.socket, address: tuple[str, int]) -> None:
    try:
        listener.bind(address)
    except OSError:
        _reuse_address(listener, True)
        listener.bind(address)
        _reuse_address(listener, False)


def _reuse_address(listener: socket.socket, on: bool) -> None:
    if os.name == "posix":  # On Windows this would share a port that is in use.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, on)


@contextmanager
def _explaining(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GptserveError(
            f"cannot listen on {host}:{port}: {error.strerror}; change --host or --port"
        ) from None

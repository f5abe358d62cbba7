"""The two limits that uvicorn leaves off a connection: on its headers' size, and on doing nothing."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 128 << 10
IDLE_SECONDS = 75  # longer than clients keep idle connections, so that they close first


class Connection(HttpToolsProtocol):
    _head_bytes = 0  # since the last part that was not headers; trailers are headers too
    _last_seen: tuple[object, float] = (None, 0.0)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def drop_if_idle(self, now: float) -> None:
        """Outside a request, a client gets IDLE_SECONDS to send the next one or to take more of an answer."""
        busy = self.cycle and not self.cycle.response_complete and not self.transport.is_closing()
        state, (before, since) = (self.cycle, self.transport.get_write_buffer_size()), self._last_seen
        if busy or state != before:
            self._last_seen = (state, now)
        elif now - since > IDLE_SECONDS:
            self.transport.abort()

"""The listening side: keep-alive, size limits, timeouts and flow control around one handler."""

import asyncio
import logging
import socket
import ssl
import time
from collections import deque
from collections.abc import Awaitable
from http import HTTPStatus
from typing import cast

import httptools
import msgspec

from airlock.http.exchange import JSON, Exchange, Handler, Headers, error_body
from airlock.http.outbox import Outbox

MAX_HEAD = 64 * 2**10
MAX_BODY = 64 * 2**20
MAX_RECEIVING = 2**30  # all the bodies that are still arriving
IDLE_SECONDS = 120  # longer than clients' and load balancers' own limits, so that they close first
LINGER_SECONDS = 5
TOO_LARGE = (413, "request_too_large", f"The request body is larger than {MAX_BODY >> 20} MiB.")

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES = [b"HTTP/1.1 %d %b\r\n" % (n, _PHRASES.get(n, "").encode()) for n in range(1000)]

log = logging.getLogger("airlock")


class _Rejected(Exception):
    """With a status, a code and a message."""


class _Exchange(Exchange):
    __slots__ = ("chunked", "connection", "keep_alive")

    connection: "_Connection"
    keep_alive: bool
    chunked: bool

    def _head(self, status: int, headers: bytes) -> bytes:
        self.started = True
        if self.keep_alive and not self.connection.server.closing:
            return _STATUS_LINES[status] + (headers if self.chunked else headers + b"connection: keep-alive\r\n")
        self.keep_alive = False
        return _STATUS_LINES[status] + headers + b"connection: close\r\n"

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        if not self.gone:
            connection, head = (
                self.connection,
                b"%bcontent-length: %d\r\n\r\n" % (self._head(status, headers), len(body)),
            )
            pieces = (head,) if self.method == b"HEAD" else (head, body)
            connection.server.outbox.send(connection.transport, pieces, connection.finished)

    def start(self, status: int, headers: bytes) -> None:
        self.keep_alive &= self.chunked
        head = self._head(status, headers)
        if not self.gone:
            self.connection.transport.write(head + (b"transfer-encoding: chunked\r\n\r\n" if self.chunked else b"\r\n"))

    def write(self, chunk: bytes) -> Awaitable[None] | None:
        if chunk and not self.gone:
            self.connection.transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if self.chunked else chunk)
        return self.connection.drained

    def end(self) -> None:
        if not self.gone:
            self.connection.transport.write(b"0\r\n\r\n" if self.chunked else b"")
            self.connection.finished()

    def abort(self) -> None:
        self.connection.transport.close()


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: "Server") -> None:
        self.server = server
        self.parser = httptools.HttpRequestParser(self)
        self.exchanges: deque[_Exchange] = deque()  # the first is being answered
        self.drained: asyncio.Future[None] | None = None
        self.active_at = server.now
        self.peer = ""
        self.rejected = False
        self._target = b""
        self._headers: Headers = {}
        self._parts: list[bytes] = []
        self._head_size = self._body_size = 0
        self._in_body = self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer = (transport.get_extra_info("peername") or ("",))[0]
        self.server.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.server.connections.discard(self)
        self._forget_request()
        for exchange in self.exchanges:
            exchange.hang_up()
        self.exchanges.clear()
        self.resume_writing()
        del self.parser  # it refers back to this object

    def pause_writing(self) -> None:
        self.drained, self.active_at = self.server.loop.create_future(), self.server.now

    def resume_writing(self) -> None:
        drained, self.drained = self.drained, None
        if drained and not drained.done():
            drained.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self.rejected:
            return  # read and dropped, so that the client gets as far as reading our answer
        if self._in_body or not self._head_size:  # a head that trickles in gets no more time
            self.active_at = self.server.now
        if not self._in_body:
            self._head_size += len(data)
        try:
            self.parser.feed_data(data)
            if self._head_size > MAX_HEAD:
                self._reject(431, "headers_too_large", f"The request's headers are larger than {MAX_HEAD >> 10} KiB.")
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._reject(*cause.args if isinstance(cause, _Rejected) else (400, "invalid_http", f"Bad HTTP: {error}."))

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._headers[name] = self._headers[name] + b", " + value if name in self._headers else value

    def on_headers_complete(self) -> None:
        headers = self._headers
        if self._head_size > MAX_HEAD and len(self._target) + sum(map(len, (*headers, *headers.values()))) > MAX_HEAD:
            raise _Rejected(431, "headers_too_large", f"The request's headers are larger than {MAX_HEAD >> 10} KiB.")
        self._in_body, self._head_size = True, 0
        if len(length := headers.get(b"content-length", b"")) > 7 and int(length) > MAX_BODY:
            raise _Rejected(*TOO_LARGE)
        if b"expect" in headers and not self.exchanges:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)
        self._body_size += len(part)
        self.server.receiving += len(part)
        if self._body_size > MAX_BODY:
            raise _Rejected(*TOO_LARGE)
        if self.server.receiving > MAX_RECEIVING:
            raise _Rejected(503, "overloaded", "Airlock is receiving too many large requests at once. Retry shortly.")

    def on_message_complete(self) -> None:
        parser = self.parser
        if parser.should_upgrade():
            return
        exchange = _Exchange(parser.get_method(), self._target, self._headers, b"".join(self._parts), self.peer)
        exchange.connection, exchange.keep_alive = self, parser.should_keep_alive()
        exchange.chunked = parser.get_http_version() != "1.0"
        self._forget_request()
        self.exchanges.append(exchange)
        if len(self.exchanges) == 1:
            self.server.start(exchange)
        elif not self._paused:
            self._paused = True
            self.transport.pause_reading()

    def _forget_request(self) -> None:
        self.server.receiving -= self._body_size
        self._target, self._headers, self._parts, self._body_size, self._in_body = b"", {}, [], 0, False

    def _decline_upgrade(self, rest: bytes) -> None:
        """Some clients offer HTTP/2 this way on an ordinary request, which is then read again without the offer."""
        if self._headers.pop(b"upgrade", b"").lower() != b"h2c":
            self._reject(426, "upgrade_required", "Airlock cannot meter a WebSocket. Send the call as an HTTP POST.")
            return
        lines = b"".join(b"%b: %b\r\n" % header for header in self._headers.items())
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self.parser.get_method(), self._target, lines)
        self._forget_request()
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _reject(self, status: int, code: str, message: str) -> None:
        self.rejected = True
        self._forget_request()
        if self.exchanges:
            self.exchanges[-1].keep_alive = False
            return
        body = msgspec.json.encode(error_body(message, "invalid_request_error", code, {"source": "request"}))
        lines = JSON + b"connection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
        self.transport.write(_STATUS_LINES[status] + lines + body)
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def finished(self) -> None:
        exchange = self.exchanges.popleft()
        self.active_at = self.server.now
        if not exchange.keep_alive:
            self.transport.close()
        elif self.exchanges:
            self.server.start(self.exchanges[0])
        elif self._paused:
            self._paused = False
            self.transport.resume_reading()


class Server:
    def __init__(self, handler: Handler, client_timeout: float = 600) -> None:
        self.loop = asyncio.get_running_loop()
        self.client_timeout = client_timeout
        self.connections: set[_Connection] = set()
        self.tasks: dict[Exchange, asyncio.Task[None]] = {}
        self.closing = False
        self.outbox = Outbox(self.loop)
        self.receiving = 0
        self.now = time.monotonic()  # as of the last sweep
        self._handler = handler
        self._listener: asyncio.Server | None = None
        self._sweeper = self.loop.call_soon(self._sweep)

    async def listen(self, sock: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        self._listener = await self.loop.create_server(lambda: _Connection(self), sock=sock, ssl=tls, backlog=8192)

    def start(self, exchange: _Exchange) -> None:
        self.tasks[exchange] = self.loop.create_task(self._handle(exchange))

    async def _handle(self, exchange: _Exchange) -> None:
        try:
            if drained := exchange.connection.drained:  # a client that sends without reading must not fill memory
                await drained
            await self._handler(exchange)
        except Exception:
            log.exception("a request failed")
            if exchange.started:
                exchange.abort()
            else:
                exchange.respond_json(
                    500, error_body("Airlock failed. Its log says why.", "server_error", "internal", {})
                )
        finally:
            del self.tasks[exchange]

    def _sweep(self) -> None:
        """One timer for every connection's timeouts, which costs a call nothing."""
        now = self.now = time.monotonic()
        every = min(1.0, self.client_timeout / 4)
        for connection in list(self.connections):
            quiet = now - connection.active_at - every
            if connection.drained:
                if quiet > self.client_timeout:
                    connection.transport.abort()
            elif not connection.exchanges and quiet > (LINGER_SECONDS if connection.rejected else IDLE_SECONDS):
                connection.transport.abort()
        self._sweeper = self.loop.call_later(every, self._sweep)

    def stop_accepting(self) -> None:
        self.closing = True
        if self._listener:
            self._listener.close()
        for connection in list(self.connections):
            if not connection.exchanges:
                connection.transport.close()

    async def close(self, drain_seconds: float = 0) -> None:
        """Let handlers finish, then cancel those that have not."""
        self.stop_accepting()
        deadline = time.monotonic() + drain_seconds
        while self.tasks and time.monotonic() < deadline:
            await asyncio.wait(list(self.tasks.values()), timeout=deadline - time.monotonic())
        for task in self.tasks.values():
            task.cancel()
        await asyncio.gather(*self.tasks.values(), return_exceptions=True)
        self.outbox.flush()
        for connection in list(self.connections):
            connection.transport.close()
        while self.connections and time.monotonic() < deadline:  # answers that are still being written
            await asyncio.sleep(0.01)
        self._sweeper.cancel()
        await asyncio.sleep(0)


def bind(host: str, port: int) -> socket.socket:
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
    return socket.create_server(address, family=family, backlog=8192)

"""One request and its answer, as a handler sees them. The server and the library's transports each implement it."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

JSON = b"content-type: application/json\r\n"

Headers = dict[bytes, bytes]  # names in lower case


class Exchange:
    """Headers to send are whole lines, each ending in CRLF."""

    __slots__ = ("body", "gone", "headers", "method", "on_gone", "path", "peer", "query", "started")

    def __init__(self, method: bytes, target: bytes, headers: Headers, body: bytes, peer: str) -> None:
        self.method, self.headers, self.body, self.peer = method, headers, body, peer
        self.path, _, self.query = target.partition(b"?")
        self.started = self.gone = False
        self.on_gone: Callable[[], object] | None = None

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        raise NotImplementedError

    def start(self, status: int, headers: bytes) -> None:
        """Begin an answer of unknown length."""
        raise NotImplementedError

    def write(self, chunk: bytes) -> Awaitable[None] | None:
        """Returns something to wait for if the client is not keeping up."""
        raise NotImplementedError

    def end(self) -> None:
        raise NotImplementedError

    def abort(self) -> None:
        """End so that the client can tell that the answer is not whole."""
        raise NotImplementedError

    def respond_json(self, status: int, value: object, headers: bytes = b"") -> None:
        self.respond(status, JSON + headers, msgspec.json.encode(value))

    def shed_body(self) -> None:
        """A stream may last minutes. Keep only enough of its request to tell it from others."""
        if len(self.body) > 4096:
            self.body = xxh3_128_digest(self.body)

    def hang_up(self) -> None:
        """The client has gone."""
        if not self.gone:
            self.gone = True
            if self.on_gone:
                self.on_gone()


Handler = Callable[[Exchange], Coroutine[Any, Any, None]]


def error_body(message: str, kind: str, code: str, facts: dict[str, Any]) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "code": code, "param": None, "airlock": facts}}

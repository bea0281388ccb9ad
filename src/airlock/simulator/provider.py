"""The simulated provider: four bytes of prompt are a token, and what it bills is worked out here and nowhere else."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import cycle, islice
from math import ceil
from typing import Any, Self

import msgspec
from msgspec import Struct

from airlock.http.background import Background
from airlock.http.exchange import JSON, Exchange
from airlock.http.server import Server, bind
from airlock.simulator import wire
from airlock.simulator.limits import Limit

# Dollars per million tokens, and per thousand searches.
PRICES = {"fresh": "10", "output": "50", "cache_read": "1", "cache_write": "12.5", "searches": "10"}
UNCAPPED_OUTPUT = 100_000

_WORDS = ("This ", "answer ", "comes ", "from ", "the ", "simulator. ")
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "n_predict")
_NOT_TEXT = ("role", "type", "cache_control")


class Behaviour(Struct, frozen=True, forbid_unknown_fields=True):
    """How to answer. A request can change any of it with a JSON object in `X-Simulate`."""

    seconds: float = 0  # for the whole answer
    output_tokens: int | None = 50  # None: all that the cap allows
    cached_share: float = 0
    writes_cache: bool = False  # the rest of the input
    searches: int = 0
    words: int = len(_WORDS)
    pings: int = 0  # keep-alives, one in each share of `seconds`, before the text
    break_after: int | None = None  # events, and then the connection drops
    status: int = 200
    headers: dict[str, str] = {}
    body: str | None = None  # sent as it is, and not billed


class Received(Struct):
    at: float
    path: str
    headers: dict[str, str]
    body: bytes

    def json(self) -> Any:
        return msgspec.json.decode(self.body)


def _text_bytes(node: object) -> int:
    if isinstance(node, dict):
        return sum(_text_bytes(value) for key, value in node.items() if key not in _NOT_TEXT)
    if isinstance(node, list):
        return sum(map(_text_bytes, node))
    return len(node.encode()) if isinstance(node, str) else 0


class SimulatedProvider:
    def __init__(
        self, behaviour: Behaviour | None = None, prices: dict[str, str] | None = None, remember: int = 0
    ) -> None:
        self.behaviour = behaviour or Behaviour()
        self.script: deque[Behaviour] = deque()  # for the next calls, one each
        self.prices = {name: Fraction(usd) for name, usd in (PRICES | (prices or {})).items()}
        self.limits: dict[str, Limit] = {}  # by "requests" or "tokens"
        self.sends_limits = False
        self.steerable = True  # by X-Simulate
        self.received: deque[Received] = deque(maxlen=remember)
        self.bill = Fraction(0)
        self.calls = self.billed_calls = self.throttled = self.running = self.most_running = 0
        self.url = ""

    async def start(self) -> Self:
        sock = bind("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        self._server = Server(self._handle)
        await self._server.listen(sock)
        return self

    async def close(self) -> None:
        await self._server.close()

    @contextlib.contextmanager
    def in_background(self) -> Iterator[Self]:
        with contextlib.closing(Background()) as background:
            background.submit(self.start()).result()
            try:
                yield self
            finally:
                background.submit(self.close()).result()

    async def _handle(self, exchange: Exchange) -> None:
        path, headers = exchange.path.decode(), {k.decode(): v.decode("latin-1") for k, v in exchange.headers.items()}
        self.calls += 1
        self.received.append(
            Received(time.monotonic(), f"{path}?{exchange.query.decode()}".rstrip("?"), headers, exchange.body)
        )
        behaviour = self.script.popleft() if self.script else self.behaviour
        if self.steerable and "x-simulate" in headers:
            behaviour = msgspec.convert(
                msgspec.to_builtins(behaviour) | msgspec.json.decode(headers["x-simulate"]), Behaviour
            )
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await self._answer(exchange, path, behaviour)
        finally:
            self.running -= 1

    async def _answer(self, exchange: Exchange, path: str, behaviour: Behaviour) -> None:
        if behaviour.body is not None or behaviour.status != 200:
            await asyncio.sleep(behaviour.seconds)
            lines = _lines({"content-type": "application/json"} | behaviour.headers)
            exchange.respond(behaviour.status, lines, (behaviour.body or '{"error":{"message":"simulated"}}').encode())
            return
        request = msgspec.json.decode(exchange.body or b"{}")
        answer = self._plan(request, behaviour, generates=not path.endswith("/embeddings"))
        shape = next((shape for ending, shape in wire.SHAPES.items() if path.endswith(ending)), None)
        if shape is None:
            exchange.respond_json(200 if path.endswith("/count_tokens") else 404, {"input_tokens": answer.input})
            return
        wait, said = self._throttle(answer)
        lines = _lines(said | behaviour.headers)
        if wait:
            error = {"message": "Rate limit reached.", "type": "requests", "code": "rate_limit_exceeded"}
            exchange.respond_json(429, {"error": error}, lines + b"retry-after: %d\r\n" % ceil(wait))
            return
        self.billed_calls += 1
        self.bill += sum(
            getattr(answer, name) * usd / (1000 if name == "searches" else 10**6) for name, usd in self.prices.items()
        )
        if request.get("stream") or "streamGenerate" in path:
            await self._stream(exchange, lines, list(shape[1](answer, request)), behaviour)
            return
        await asyncio.sleep(behaviour.seconds)
        if behaviour.break_after is None:
            exchange.respond(200, JSON + lines, msgspec.json.encode(shape[0](answer)))
        else:
            exchange.abort()

    def _plan(self, request: wire.Json, behaviour: Behaviour, generates: bool) -> wire.Answer:
        prompt = [request.get(name) for name in ("messages", "input", "contents", "system", "instructions", "tools")]
        tokens = ceil(_text_bytes(prompt) / 4)
        settings = request | (request.get("generationConfig") or {})
        cap = max((settings[name] for name in _CAPS if settings.get(name) is not None), default=UNCAPPED_OUTPUT)
        output = min(cap, behaviour.output_tokens or cap) * (settings.get("n") or 1) if generates else 0
        read = int(tokens * behaviour.cached_share)
        written = tokens - read if behaviour.writes_cache else 0
        words = list(islice(cycle(_WORDS), behaviour.words))
        return wire.Answer(
            request.get("model", "simulated"), words, tokens - read - written, read, written, output, behaviour.searches
        )

    def _throttle(self, answer: wire.Answer) -> tuple[float, dict[str, str]]:
        now, amounts = time.time(), {"requests": 1, "tokens": answer.input + answer.output}
        wait = max((limit.wait(amounts[name], now) for name, limit in self.limits.items()), default=0)
        self.throttled += bool(wait)
        said = {}
        for name, limit in self.limits.items():
            limit.take(0 if wait else amounts[name], now)
            said.update(limit.headers(name) if self.sends_limits else {})
        return wait, said

    async def _stream(self, exchange: Exchange, lines: bytes, events: list[bytes], behaviour: Behaviour) -> None:
        exchange.start(200, b"content-type: text/event-stream\r\n" + lines)
        events[:0] = [b'event: ping\ndata: {"type": "ping"}\n\n'] * behaviour.pings
        slow = behaviour.pings or len(events)
        for n, event in enumerate(events[: behaviour.break_after]):
            if behaviour.seconds and n < slow:
                await asyncio.sleep(behaviour.seconds / slow)
            if drained := exchange.write(event):
                await drained
        if behaviour.break_after is None:
            exchange.end()
        else:
            exchange.abort()


def _lines(headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()

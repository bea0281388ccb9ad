"""Load that wrk cannot make: at a fixed rate, held open, or cut short."""

import asyncio
import contextlib
import http.client
import json
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from airlock.http.client import Dialer, Origin
from bench.stream_source import TURN_SECONDS
from tests.harness import request

_STAMP = re.compile(rb'"(\d{19})"')


class Sender:
    def __init__(self, target):
        self.client = Dialer({})
        self._pool = self.client.pool(Origin.of(target.url))
        self._headers = {"content-type": "application/json", **target.headers}

    async def open(self, path, body, **headers):
        lines = "".join(f"{name}: {value}\r\n" for name, value in (self._headers | headers).items())
        reply = self._pool.reuse() or await self._pool.connect()
        try:
            line = self._pool.request_line(b"POST" if body else b"GET", path.encode())
            await reply.send(line, lines.encode(), [json.dumps(body).encode()] if body else [])
        except BaseException:
            reply.release()
            raise
        return reply

    async def call(self, path, body, **headers):
        reply = await self.open(path, body, **headers)
        while await reply.read():
            pass
        reply.release()
        return reply.status


async def latencies(target, path, body, rate, seconds):
    """Milliseconds from when each call was due, so that a relay that falls behind is not excused."""
    sender, found, tasks, began = Sender(target), [], [], time.perf_counter()

    connections = asyncio.Semaphore(256)

    async def timed(due):
        async with connections:
            assert await sender.call(path, body) == 200
        found.append((time.perf_counter() - due) * 1000)

    for n in range(rate * seconds):
        if (early := began + n / rate - time.perf_counter()) > 0:
            await asyncio.sleep(early)
        tasks.append(asyncio.create_task(timed(time.perf_counter() if early > 0 else began + n / rate)))
    await asyncio.gather(*tasks)
    sender.client.close()
    return sorted(found[rate:])  # the first second opens connections


async def hold_streams(target, path, body, count, seconds):
    """The relay's memory with this many streams open, and how long each event took to cross it, in milliseconds."""
    sender, delays, opening = Sender(target), [], asyncio.Semaphore(100)

    async def open_one():
        async with opening:
            reply = await sender.open(path, body)
        assert reply.status == 200
        return asyncio.create_task(follow(reply))

    async def follow(reply):
        while chunk := await reply.read():
            delays.extend((time.monotonic_ns() - int(stamp)) / 1e6 for stamp in _STAMP.findall(chunk))

    followers = await asyncio.gather(*(open_one() for _ in range(count)))
    await asyncio.sleep(1)
    delays.clear()
    await asyncio.sleep(seconds)
    assert not any(follower.done() for follower in followers)
    megabytes = target.megabytes()
    for follower in followers:
        follower.cancel()
    sender.client.close()
    return megabytes, sorted(delays)


@contextlib.asynccontextmanager
async def _open_streams(target, path, body, count):
    """Yields a function that gives the events so far, and the relay's CPU time."""
    sender, opening, events = Sender(target), asyncio.Semaphore(20), 0

    def count_events(chunk):
        nonlocal events
        events += chunk.count(b"data:")

    async def open_one():
        async with opening:
            reply = await sender.open(path, body)
        assert reply.status == 200
        return asyncio.create_task(reply.relay(count_events))

    followers = await asyncio.gather(*(open_one() for _ in range(count)))
    yield lambda: (events, target.cpu_seconds())
    assert not any(follower.done() for follower in followers)
    for follower in followers:
        follower.cancel()
    sender.client.close()


async def _rate_during(progress, seconds):
    events, cpu_seconds = progress()
    await asyncio.sleep(seconds)
    return (progress()[0] - events) / (progress()[1] - cpu_seconds)


async def events_in_turns(targets, count, rounds):
    """Each relay's events for a CPU second, by turn. `stream_source` feeds one relay's streams at a time."""
    found = [[] for _ in targets]
    async with contextlib.AsyncExitStack() as stack:
        calls = [request(stream=True, prompt=f"turn {n + 1} of {len(targets)}") for n in range(len(targets))]
        opened = [
            await stack.enter_async_context(_open_streams(target, *call, count))
            for target, call in zip(targets, calls, strict=True)
        ]
        await asyncio.sleep(2)
        first = int(time.monotonic() / TURN_SECONDS) + 1
        for turn in range(first, first + rounds * len(targets)):
            await asyncio.sleep(turn * TURN_SECONDS - time.monotonic())
            place, left = turn % len(targets), (turn + 1) * TURN_SECONDS - time.monotonic()
            found[place].append(await _rate_during(opened[place], left))
    return found


def raw_request(target, path, body, **headers):
    headers = {"content-type": "application/json", "content-length": len(body), **target.headers, **headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n{lines}\r\n".encode() + body


def statuses_of(target, message, count, seconds):
    """Sends it on this many new connections at once. One that gets no answer in time has the status 0."""
    deadline, found = time.monotonic() + seconds, []
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", target.port)
        socks = [stack.enter_context(socket.create_connection(address, seconds)) for _ in range(count)]
        for sock in socks:
            sock.sendall(message)
        for sock in socks:
            sock.settimeout(max(0.001, deadline - time.monotonic()))
            try:
                found.append(int(sock.recv(12)[9:] or 0))
            except OSError:
                found.append(0)
    return found


@contextlib.contextmanager
def bystander(target, path, body, key, patience):
    """Another client, making small calls one after another. Yields how long each took, in milliseconds."""
    connection = http.client.HTTPConnection("127.0.0.1", target.port, timeout=patience)
    headers, waits, done = {"authorization": f"Bearer {key}"}, [], Event()

    def call():
        began = time.perf_counter()
        try:
            connection.request("POST", path, json.dumps(body).encode(), headers)
            connection.getresponse().read()
        except TimeoutError:
            done.set()
        waits.append((time.perf_counter() - began) * 1000)

    def keep_calling():
        while not done.wait(0.005):
            call()

    call()
    waits.clear()
    with contextlib.closing(connection), ThreadPoolExecutor(1) as thread:
        calling = thread.submit(keep_calling)
        try:
            time.sleep(0.05)
            yield waits
        finally:
            done.set()
            calling.result()


def percentile(ordered, share):
    return ordered[int(len(ordered) * share)]

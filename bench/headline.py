"""The path that real traffic takes: an HTTPS upstream under default trust, bodies that differ, trickling streams."""

import base64
import contextlib
import gzip
import importlib.metadata
import json
import random
import struct
import time
import tomllib
import zlib
from pathlib import Path
from statistics import mean, median

import uvloop
from packaging.requirements import Requirement

from bench import load, relays, speed
from bench.rig import wrk
from tests.harness import KEYS, request

MARK = "#" * 12  # where each call gets its own number
NUMBERED = f"""
    pieces = pieces or {{wrk.body:match("^(.-){MARK}(.*){MARK}(.-)$")}}
    body = table.concat(pieces, string.format("%012d", n))"""
# As many as OpenAI's Python SDK sends and its API answers with, and of the same kinds.
SDK_HEADERS = {
    "Accept": "application/json",
    "Accept-Encoding": "gzip, deflate",
    "Connection": "keep-alive",
    "User-Agent": "OpenAI/Python 2.1.0",
    **{f"X-Stainless-{name}": "1.2.3" for name in ("Lang", "Package-Version", "OS", "Arch", "Runtime", "Async")},
    **{f"X-Stainless-{name}": "0" for name in ("Runtime-Version", "Retry-Count", "Read-Timeout")},
}
PROVIDER_HEADERS = {
    **{f"x-ratelimit-{name}-requests": relays.PLENTY for name in ("limit", "remaining")},
    **{f"x-ratelimit-{name}-tokens": 1000 * relays.PLENTY for name in ("limit", "remaining")},
    **{f"x-ratelimit-reset-{name}": "6ms" for name in ("requests", "tokens")},
    **dict.fromkeys(("x-request-id", "cf-ray"), "$request_id"),
    **dict.fromkeys(("openai-processing-ms", "x-envoy-upstream-service-time"), "$connection_requests"),
    **dict.fromkeys(("openai-organization", "openai-project", "openai-version", "cf-cache-status"), "some-name"),
    "access-control-expose-headers": "X-Request-ID",
    "strict-transport-security": "max-age=31536000; includeSubDomains; preload",
    "x-content-type-options": "nosniff",
    "alt-svc": "clear",
}
SMALL_CALL = request(prompt=MARK + speed.TEXT[:830].replace(MARK, "") + MARK)
STALL_PATIENCE = 5
WARMING_TURNS = 2


def _png(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + random.Random(row).randbytes(side) for row in range(side))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": _png(96).decode()}}


def agent_turn():
    """250 KB in 450 parts, no two alike, and an image. The first and last change with each call."""
    messages = [{"role": "user", "content": [{"type": "text", "text": MARK}, IMAGE]}]
    for n in range(149):
        text = speed.TEXT[n * 1250 : (n + 1) * 1250].replace(MARK, "")
        use = {"type": "tool_use", "id": f"toolu_{n:024}", "name": "read", "input": {"path": f"src/file_{n}.py"}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": text[200:]}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": text[:200]}, use]})
        messages.append({"role": "user", "content": [result]})
    messages[-1]["content"].append({"type": "text", "text": MARK, "cache_control": {"type": "ephemeral"}})
    return request("messages", messages=messages)


def _gateways(run):
    return [name for name in run.relays if name in ("Airlock", relays.RELEASE)]


def calls(run):
    """Agent turns and 1 KB calls, all different, over TLS."""
    for label, call, sent, answered in (
        ("250 KB agent turns", agent_turn(), {}, {}),
        ("1 KB calls", SMALL_CALL, {}, {}),
        ("1 KB calls with full headers", SMALL_CALL, SDK_HEADERS, PROVIDER_HEADERS),
    ):
        with (
            relays.instant_upstream(run.fresh_folder(), answered) as upstream,
            speed.all_relays(run, upstream.secure_url) as running,
        ):
            for relay in running:
                relay.headers |= sent
            for name, found in _take_turns(run, running, call).items():
                run.record(f"{label}/s", name, mean(rate for rate, _ in found))
                run.record(f"{label} for each CPU second", name, mean(rate for _, rate in found), chart=not sent)
    run.note("Where the load's core fills before the relay's, as it can for nginx, CPU time is the fairer measure.")


def _take_turns(run, running, call):
    """Short ones, since the machine's speed drifts."""
    turns = {relay.name: [] for relay in running}
    for number in range(WARMING_TURNS + 8 * run.seconds):
        for relay in running:
            if number < WARMING_TURNS + 2 or relay.name not in speed.SLOW:
                turns[relay.name].append(_turn(run, relay, call))
    return {name: found[WARMING_TURNS:] for name, found in turns.items()}


def _turn(run, relay, call):
    seconds, before = 6 if relay.name in speed.SLOW else 1, relay.cpu_seconds()
    rate = wrk(relay, *call, run.folder, seconds, each_call=NUMBERED)
    relay.wait_until_idle()
    return rate, rate * seconds / max(relay.cpu_seconds() - before, 0.01)


def trickle(run):
    """200 streams at 40 events a second each, over TLS, by CPU time."""
    with relays.streaming_upstream(run.folder) as upstream, contextlib.ExitStack() as stack:
        names = [name for name in run.relays if name not in speed.SLOW]
        running = [stack.enter_context(relays.RELAYS[name](run.fresh_folder(), upstream.secure_url)) for name in names]
        turns = uvloop.run(load.events_in_turns(running, 200, 30 * run.seconds))
    for name, found in zip(names, turns, strict=True):
        run.record("Stream events for each CPU second", name, median(found), chart=True)


def cold_burst(run):
    """1,000 HTTPS streams at once on new connections, while another client makes small calls."""
    path, body = request(stream=True)
    for name in _gateways(run):
        with (
            relays.streaming_upstream(run.fresh_folder()) as upstream,
            relays.RELAYS[name](run.fresh_folder(), upstream.secure_url) as relay,
            load.bystander(relay, *request(), KEYS["carol"], 20) as waits,
        ):
            began = time.monotonic()
            statuses = load.statuses_of(relay, load.raw_request(relay, path, json.dumps(body).encode()), 1000, 20)
            seconds = time.monotonic() - began
        run.record("Streams that failed, or had not begun in 20 s", name, 1000 - statuses.count(200))
        run.record("Until all were answered, s", name, seconds)
        run.record("The other client's longest call, ms", name, max(waits))


def _hard_requests():
    def with_messages(messages):
        return b'{"model":"m-claude","max_tokens":100,"messages":[%b]}' % messages

    image = json.dumps(IMAGE).encode()
    turn = b'{"role":"user","content":[{"type":"text","text":"turn %d"}]}'
    text = json.dumps((speed.TEXT * 200)[: 55 * 2**20]).encode()
    empty = with_messages(b'{"role":"user","content":[%b%b]}' % (image, b",{}" * (20 * 2**20)))
    yield "60 MiB of text", with_messages(b'{"role":"user","content":%b}' % text), {}
    yield "28 MiB of short turns", with_messages(b",".join(turn % n for n in range(450_000))), {}
    yield "An image and 60 MiB of {}, gzipped", gzip.compress(empty), {"content-encoding": "gzip"}
    yield "200 MiB of spaces, gzipped", gzip.compress(b" " * 200 * 2**20), {"content-encoding": "gzip"}


def stalls(run):
    """How long the hardest requests hold up another client's small calls."""
    with relays.instant_upstream(run.folder) as upstream:
        for label, body, headers in _hard_requests():
            for name in _gateways(run):
                with relays.RELAYS[name](run.fresh_folder(), upstream.secure_url) as relay:
                    message = load.raw_request(relay, "/v1/messages", body, **headers)
                    with load.bystander(relay, *request(), KEYS["carol"], STALL_PATIENCE) as waits:
                        began = time.monotonic()
                        [status] = load.statuses_of(relay, message, 1, STALL_PATIENCE)
                        seconds = time.monotonic() - began
                run.record(f"{label}: the other client's longest call, ms", name, max(waits))
                run.record(f"{label}: answered in, ms", name, seconds * 1000)
                run.record(f"{label}: status", name, status)
    run.note(f"Waits are given up after {STALL_PATIENCE} s, and the status is then 0.")


def footprint(run):
    """Time until ready, idle memory, and the size of the base install."""
    with relays.instant_upstream(run.folder) as upstream:
        for name in run.relays:
            found = []
            for _ in range(1 if name in speed.SLOW else 3):
                with relays.RELAYS[name](run.fresh_folder(), upstream.secure_url) as relay:
                    time.sleep(0.3)
                    found.append((relay.ready_seconds, relay.megabytes()))
            run.record("Ready to serve, s", name, median(seconds for seconds, _ in found))
            run.record("Idle memory, MB", name, median(megabytes for _, megabytes in found))
    for name in _gateways(run):
        tree = relays.ROOT if name == "Airlock" else relays.released_tree()
        try:
            run.record("Base install, MB", name, _installed_bytes(tree) / 2**20)
        except importlib.metadata.PackageNotFoundError as missing:
            run.note(f"{name} needs {missing.name}, which is not installed here.")


def _installed_bytes(tree):
    """On disk: the package, and all that it needs, as installed beside this program."""
    wanted = tomllib.loads((tree / "pyproject.toml").read_text())["project"]["dependencies"]
    pending, seen = [(line, "") for line in wanted], set()
    files = set((tree / "src/airlock").rglob("*"))
    while pending:
        line, extra = pending.pop()
        needed = Requirement(line)
        if (line, extra) not in seen and (not needed.marker or needed.marker.evaluate({"extra": extra})):
            seen.add((line, extra))
            found = importlib.metadata.distribution(needed.name)
            files |= {Path(file.locate()) for file in found.files}
            pending += [(line, extra) for line in found.requires or () for extra in ("", *needed.extras)]
    return sum(file.stat().st_blocks * 512 for file in files if file.is_file())

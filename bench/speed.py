"""Each relay's speed on the same calls, in one run."""

import contextlib
import os
from pathlib import Path
from statistics import median

import uvloop

from bench import load, relays
from bench.rig import LOAD_CORE, pinned, sync_milliseconds, wrk
from tests.harness import APIS, Caller, request
from tests.postgres import Postgres

# Real source code, with the quotes, backslashes and line ends that JSON has to escape.
TEXT = "".join(path.read_text() for path in sorted(Path(os.__file__).parent.glob("[a-d]*.py")))
SLOW = ("LiteLLM", "Portkey")
NEW_IDS = 'headers["x-airlock-task"] = "task-" .. n'
NEW_BODY = """body = wrk.body:sub(1, 70) .. n .. string.rep("x", n % 16000) .. wrk.body:sub(71)"""
MANY_KEYS = 'headers["authorization"] = string.format("Bearer sk-bench-key-%08d", n % {}); ' + NEW_IDS


def sized(kilobytes, api="chat", **options):
    """Above 1 KB, a conversation of 4 KB turns."""
    if kilobytes == 1:
        return request(api, prompt=TEXT[:850], **options)
    turns = (TEXT * 10)[: kilobytes * 950]
    messages = [{"role": "user", "content": turns[n : n + 4000]} for n in range(0, len(turns), 4000)]
    return request(api, messages=messages, **options)


def rate(run, target, call, **options):
    """The median of three runs, after a warm-up. A slow relay gets longer runs, and time to finish between them."""
    rates = []
    for seconds in (1, run.seconds, run.seconds, run.seconds):
        rates.append(wrk(target, *call, run.folder, seconds * (4 if target.name in SLOW else 1), **options))
        target.wait_until_idle()
    return median(rates[1:])


def each_relay(run, upstream):
    for name in run.relays:
        with relays.RELAYS[name](run.fresh_folder(), upstream.url) as relay:
            yield relay


def throughput(run):
    """1 KB, 200 KB and 5 MB calls, start-up time and idle memory."""
    with relays.instant_upstream(run.folder) as upstream:
        for relay in each_relay(run, upstream):
            run.record("Ready to serve, s", relay.name, relay.ready_seconds)
            run.record("Idle memory, MB", relay.name, relay.megabytes())
            for label, kilobytes, connections in (("1 KB", 1, 64), ("200 KB", 200, 64), ("5 MB", 5000, 4)):
                run.record(
                    f"{label} calls/s",
                    relay.name,
                    rate(run, relay, sized(kilobytes), connections=connections),
                    chart=True,
                )


def latency(run):
    """Time added at 1,000 calls/s. LiteLLM cannot reach that rate."""
    run.record("One disk sync, ms", "Airlock", sync_milliseconds(run.folder))
    with relays.instant_upstream(run.folder) as upstream:
        direct = uvloop.run(load.latencies(upstream, *sized(1), 1000, 2 * run.seconds))
        for name in (name for name in run.relays if name != "LiteLLM"):
            with relays.RELAYS[name](run.fresh_folder(), upstream.url) as relay:
                wrk(relay, *sized(1), run.folder, 10 if name in SLOW else 2)
                relay.wait_until_idle()
                found = uvloop.run(load.latencies(relay, *sized(1), 1000, 4 * run.seconds))
            for label, share in (("median", 0.5), ("p99", 0.99)):
                run.record(
                    f"Added at 1,000 calls/s, {label}, ms",
                    name,
                    load.percentile(found, share) - load.percentile(direct, share),
                )


def streams(run):
    """Streams of 1,000 events, and 5,000 streams open at once."""
    with relays.streaming_upstream(run.folder) as upstream:
        for relay in each_relay(run, upstream):
            slow = relay.name in SLOW
            try:
                found = rate(run, relay, request(stream=True, prompt="fast"), connections=2 if slow else 16)
            except RuntimeError as error:
                run.note(f"{relay.name} could not relay the streams: {str(error).splitlines()[0]}")
                continue
            run.record("Stream events/s", relay.name, 1000 * found, chart=True)
            if not slow:
                megabytes, delays = uvloop.run(load.hold_streams(relay, *sized(1, stream=True), 5000, 4))
                run.record("Memory with 5,000 open streams, MB", relay.name, megabytes)
                run.record("Delay of an event among them, p99, ms", relay.name, load.percentile(delays, 0.99))


def variety(run):
    """Airlock on each API, with many keys, under refusals, and on PostgreSQL."""
    with relays.instant_upstream(run.folder) as upstream:

        def measure(label, call=None, keys=0, prepare=lambda relay: None, settings=None, **options):
            document = relays.everything_on(upstream.url, keys, **settings or {})
            with relays.airlock(run.fresh_folder(), upstream.url, document) as relay:
                prepare(relay)
                run.record(f"{label}, calls/s", "Airlock", rate(run, relay, call or sized(1), **options))

        with relays.nginx(run.fresh_folder(), upstream.url) as relay:
            run.record("1 KB chat, calls/s", "nginx", rate(run, relay, sized(1)))
        for api in (*APIS, "embeddings"):
            measure(f"1 KB {api}", sized(1, api))
        measure("200 KB chat, repeated as an agent's turns are", sized(200))
        measure("200 KB chat, different each time", sized(200), each_call=NEW_BODY)
        off = {"threat_backoff": {"enabled": False}, "circuit_breaker": {"clients": {"alice": {"disabled": True}}}}
        measure("Breaker and threat rules off", settings=off)
        for keys in (100, 1000, 10_000):
            measure(f"{keys:,} keys, a new task on each call", keys=keys, each_call=MANY_KEYS.format(keys))
        frozen = {"budgets": {"daily_team_max_usd": 0}}
        measure("Distinct calls refused by a budget", settings=frozen, each_call=NEW_IDS, expect_ok=False)
        measure("Distinct calls blocked by the breaker", prepare=_quarantine, each_call=NEW_IDS, expect_ok=False)
        with contextlib.closing(Postgres(pinned(LOAD_CORE))) as database:
            measure("1 KB chat on PostgreSQL", settings={"store": database.database()})


def _quarantine(relay):
    Caller(relay.url).act("/providers/openai/quarantine", cooldown_seconds=3600)

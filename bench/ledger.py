"""Reports on a large ledger."""

import asyncio
import contextlib
import os
import time
from statistics import median
from urllib.parse import urlencode

import uvloop

from airlock.rules.periods import DAY, Period, iso
from airlock.store import index, open_store, rolling, totals
from airlock.store.base import LEDGER_COLUMNS
from airlock.store.copy import TABLES
from bench import load, relays, speed
from tests import harness

DAYS, CALLS_A_DAY = 28, 88 * index.BLOCK
CALLS = DAYS * CALLS_A_DAY

FILTERS = {
    "no filter": {},
    "a team": {"team": "team7"},
    "a client": {"client": "key:00004242"},
    "a user with about 50 calls": {"user": "user4242"},
    "a pipeline": {"pipeline": "d01-run42"},
    "a task with one call": {"task": "d01-task4242"},
    "a rare tag": {"tag": "launch"},
    "a rare model": {"model": "rare"},
    "a rare outcome": {"outcome": "provider_failed"},
    "an id": {"id": f"d01456789abc-{4242:08x}"},
    "a value that no call has": {"user": "nobody"},
}
GROUPINGS = ("team", "day", "model", "tag", "client", "client,model", "pipeline", "user")


def _write_first_day(store, start):
    """20 teams, 10,000 keys, 100,000 end users, a pipeline for each 100 calls and a task for each call."""
    person = "((n / 100 * 7919 + n % 100 * 20 * 617) % 100000)"
    model = f"CASE WHEN n % 4999 = 0 THEN 'rare' ELSE 'model' || ({person} / 10000 % 3) END"
    values = dict.fromkeys(LEDGER_COLUMNS, "0") | {
        "at": f"{start} + (n - 1) * {DAY // CALLS_A_DAY}",
        "day": f"'{iso(start)[:10]}'",
        "call": "printf('d01456789abc-%08x', n)",
        "kind": "'charge'",
        "team": f"'team' || ({person} % 20)",
        "client": f"printf('key:%08d', {person} % 10000)",
        "end_user": f"'user' || {person}",
        "tags": """CASE WHEN n % 4993 = 0 THEN '["batch","launch"]' WHEN n % 10 = 0 THEN '["batch"]' ELSE '' END""",
        "provider": "'openai'",
        "model": model,
        "model_name": model,
        "pipeline": "'d01-run' || (n / 100)",
        "task": "'d01-task' || n",
        "outcome": "CASE WHEN n % 4987 = 0 THEN 'provider_failed' ELSE 'ok' END",
        "nanos": "1000000 + n % 977",
        "shadow": "''",
        "accounts": "printf('%.150c', 'x')",
        **dict.fromkeys(("attempt", "final"), "1"),
        **dict.fromkeys(("status", "input_tokens", "output_tokens", "duration_ms"), "200"),
    }
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {CALLS_A_DAY})"
    store.query(f"{numbers} INSERT INTO ledger ({', '.join(values)}) SELECT {', '.join(values.values())} FROM numbers")
    while rolling.roll_up(store):
        pass


def _repeat_first_day(store, start, days_later):
    """With its own times and ids, and with the index and daily totals that rolling it up would give."""
    changes = {name: f"{name} + {days_later * CALLS_A_DAY}" for name in ("seq", "block", "first_seq", "last_seq")}
    changes |= {name: f"{name} + {days_later * DAY}" for name in ("at", "first_at", "last_at")}
    changes |= dict.fromkeys(("day", "first_day", "last_day", "period"), f"'{iso(start + days_later * DAY)[:10]}'")
    renamed = ("call", "pipeline", "task", "value", "detail")
    changes |= {name: f"replace({name}, 'd01', 'd{days_later + 1:02}')" for name in renamed}
    for table, picked in (
        ("ledger", f"seq <= {CALLS_A_DAY}"),
        ("blocks", f"block <= {CALLS_A_DAY}"),
        ("postings", f"block <= {CALLS_A_DAY}"),
        ("totals", f"grain IN (0, 2, 3, 4) AND period = '{iso(start)[:10]}'"),
    ):
        columns = ", ".join(changes.get(name, name) for name in TABLES[table])
        store.query(f"INSERT INTO {table} ({', '.join(TABLES[table])}) SELECT {columns} FROM {table} WHERE {picked}")


def fill(url):
    """Last month's ledger, and the month's name. One day goes through the real roll-up, and the others are copies."""
    start = Period("mo").around(Period("mo").around(time.time_ns())[1] - 1)[1]
    with contextlib.closing(open_store(url, synced=False)) as store:
        store.query("PRAGMA journal_mode=OFF; PRAGMA cache_size=-400000; PRAGMA temp_store=MEMORY")
        store.query("BEGIN")
        _write_first_day(store, start)
        for days_later in range(1, DAYS):
            _repeat_first_day(store, start, days_later)
        sums = ", ".join(f"{name} = {name} * {DAYS}" for name in totals.MEASURES)
        store.query(f"UPDATE totals SET {sums} WHERE length(period) = 7")
        store.query(f"UPDATE meta SET rolled = {CALLS}, indexed = {CALLS}")
        store.commit([], [], [])
    return iso(start)[:7]


def _milliseconds(caller, path, **question):
    def once():
        began = time.perf_counter()
        caller.admin(path, **question).raise_for_status()
        return 1000 * (time.perf_counter() - began)

    return median(once() for _ in range(5))


def ledger(run):
    """Start-up, pages of calls, a month's spend and traffic, with 5 million calls in the ledger."""
    folder = run.fresh_folder()
    month = fill(url := f"sqlite:///{folder}/large.db")
    os.sync()  # else commits wait behind the writing back of the bulk load
    with (
        relays.instant_upstream(run.folder) as upstream,
        relays.airlock(folder, upstream.url, AIRLOCK_STORE=url) as relay,
    ):
        caller, size = harness.Caller(relay.url), f"{CALLS:,} calls"
        run.record(f"Ready with {size}, s", "Airlock", relay.ready_seconds)
        for name, filters in FILTERS.items():
            run.record(f"A page of {size}, {name}, ms", "Airlock", _milliseconds(caller, "/calls", **filters))
        assert caller.admin("/spend", since=month, until=month).json()["total"]["calls"] == CALLS
        for by in GROUPINGS:
            taken = _milliseconds(caller, "/spend", by=by, since=month, until=month)
            run.record(f"A month's spend of {size} by {by}, ms", "Airlock", taken)
        reads = {
            "alone": (),
            "with reports twice a second": (
                ("/spend", {"by": "client", "since": month}),
                ("/calls", {"tag": "launch"}),
            ),
        }
        turns = [[uvloop.run(_p99_while(relay, some)) for some in reads.values()] for _ in range(3)]
        for name, found in zip(reads, zip(*turns, strict=True), strict=True):
            run.record(f"p99 at 1,000 calls/s with {size}, {name}, ms", "Airlock", median(found))
    (folder / "large.db").unlink()


async def _p99_while(relay, reads):
    """The reports' answers are not decoded, since work in this process would delay the calls that it times."""
    traffic, admin = asyncio.create_task(load.latencies(relay, *speed.sized(1), 1000, 5)), load.Sender(relay)
    while reads and not traffic.done():
        for path, question in reads:
            target = f"/airlock/admin{path}?limit=100&{urlencode(question)}"
            assert await admin.call(target, None, authorization=f"Bearer {harness.MASTER}") == 200
        await asyncio.sleep(0.5)
    admin.client.close()
    return load.percentile(await traffic, 0.99)

"""Spend and the call log against a plain reading of the same rows, however much is rolled up and indexed."""

import random
from collections import Counter
from datetime import date, datetime
from functools import partial
from zoneinfo import ZoneInfo

import pytest
from msgspec.structs import replace

from airlock.admin import calls, spend
from airlock.rules.calls import Outcome, Trace, Verdict
from airlock.rules.ledger import Entry, entry_for, unpack_tags
from airlock.rules.periods import DAY, HOUR, SECOND, midnight
from airlock.rules.records import Hold
from airlock.store import index, refusals, rolling, spending
from airlock.store.base import LEDGER_COLUMNS
from airlock.store.copy import copy_store
from airlock.store.labels import LABELS
from airlock.store.refusals import RefusedCall
from tests.store.test_contract import ODD, upkeep

ZONE = ZoneInfo("Asia/Kathmandu")  # whose hours start at a quarter past UTC's
START = midnight(date(2027, 1, 20), ZONE)
VALUES = {label: ["", f"{label}1", f"{label}2", ODD + '"\\t,'] for label in LABELS}


def entry(call, at, nanos=0, kind="charge", trace=None, tokens=0, estimated=0, **labels):
    fields = dict.fromkeys(("team", "client", "pipeline", "task", "provider", "model"), "") | labels
    day = datetime.fromtimestamp(at // SECOND, ZONE).date().isoformat()
    hold = Hold(call=call, at=at, day=day, nanos=10**9, accounts=(), **fields)
    outcome = Outcome(Verdict.OK, nanos, input_tokens=tokens, trace=trace)
    return entry_for(hold, outcome, kind=kind, nanos=nanos, estimated=estimated, overrun=0, shadow="")


def add(store, entries):
    store.begin()
    store.commit([], [], entries)


def some_entries(chance, count=400):
    """Over 60 days, and written a little out of order, as calls of different lengths are."""
    for n in range(count):
        labels = {label: chance.choice(VALUES[label]) for label in LABELS}
        labels |= {"name": labels.pop("model_name"), "tags": tuple(chance.sample(VALUES["tag"][1:], n % 3))}
        del labels["tag"]
        at = START + 60 * DAY * n // count + chance.randrange(12) * HOUR
        yield entry(f"0123456789ab-{n * 100:08x}", at - at % (6 * HOUR), chance.randrange(1, 10**6), **labels)


def values_of(row, label):
    if label == "tag":
        return unpack_tags(row.tags) or [""]
    hour = datetime.fromtimestamp(row.at // SECOND, ZONE).replace(minute=0).timestamp()
    special = {"user": row.end_user, "month": row.day[:7], "hour": int(hour) * SECOND}
    return [special[label] if label in special else getattr(row, label)]


def passes(row, filters):
    return all(
        value in values_of(row, label) or (label == "model" and value and value == row.model_name)
        for label, value in filters.items()
    )


@pytest.fixture(params=[(0, 0), (5, 0), (20, 0), (0, 9), (3, 4), (4, 7), (1, 10), (2, 60)], ids=str)
def ledger(request, connect, monkeypatch):
    """The steps of rolling up: first as for rows that are alike, and then as for rows that differ."""
    alike, differing = request.param
    chance = random.Random(alike + differing)
    store, entries = connect(), list(some_entries(chance))
    add(store, entries)
    monkeypatch.setattr(rolling, "STRIDE", 20)  # so that a slice has two values
    for steps, differ in ((alike, False), (differing, True)):
        monkeypatch.setattr(rolling, "_mostly_differ", lambda store, after, differ=differ: differ)
        upkeep(store, *[partial(rolling.roll_up, most=37)] * steps)
    store.snapshot()
    return store, entries, chance


def some_filters(chance):
    return {label: chance.choice(VALUES[label]) for label in chance.sample(LABELS, chance.choice([0, 0, 1, 1, 2]))}


def test_spend_by_any_labels_over_any_range(ledger):
    store, entries, chance = ledger
    starts = ["2027-01", "2027-01-25", "2027-02-01", "2027-01-31T23:00", "2027-02-01T05:45"]
    ends = ["2027-02-01T11:45", "2027-02-10", "2027-02", "2027-03-03T01:00", "2027-04"]
    for _ in range(150):
        by = tuple(chance.sample((*LABELS, "day", "month", "hour"), chance.choice([0, 1, 1, 1, 2])))
        during, filters = spend.during(ZONE, chance.choice(starts), chance.choice(ends)), some_filters(chance)
        (since, until), expected = during.times(), Counter()
        for row in (row for row in entries if since <= row.at < until and passes(row, filters)):
            groups = [()]
            for label in by:
                values = [filters["tag"]] if label == "tag" and "tag" in filters else values_of(row, label)
                groups = [(*group, value) for group in groups for value in values]
            expected.update(dict.fromkeys(groups, row.nanos))
        found = spending.spend(store, spending.Query(by, during, filters))
        assert {tuple(row[: len(by)]): row[len(by) + 1] for row in found if row[len(by)]} == expected, (by, filters)


def listed(store, limit=1000, **question):
    found, after = [], ""
    while after is not None:
        given = calls.CallQuery(limit=limit, after=after, **question)
        page = calls.listing(ZONE, given, given.filters(), str, store)
        found, after = found + page["calls"], page["next"]
    return found


def test_pages_of_calls_under_any_filter(ledger):
    store, entries, chance = ledger
    entries.sort(key=lambda row: (row.at, row.call), reverse=True)
    for _ in range(20):
        filters, first, last = some_filters(chance), f"2027-01-{chance.randrange(10, 31)}", "2027-03-10"
        found = listed(store, chance.choice([17, 100]), since=first, until=last, **filters)
        expected = [row.call for row in entries if first <= row.day <= last and passes(row, filters)]
        assert [call["id"] for call in found] == expected, filters
    for row in chance.sample(entries, 10):
        assert [call["id"] for call in listed(store, id=row.call)] == [row.call]


@pytest.mark.parametrize("rolled", [0, 2, 20])
def test_attempts_corrections_and_refusals_fold_into_their_calls(connect, rolled):
    store, failed = connect(), Trace(status=500, outcome="provider_failed", last=False)
    add(
        store,
        [
            entry("a", START, trace=failed, model="dead"),
            entry("b", START + 1, trace=failed, model="dead"),
            entry("c", START + 2, 9 * 10**8, "estimate", Trace(status=200, outcome="unknown"), estimated=9 * 10**8),
            entry("a.2", START + 3, 10**8, trace=Trace(status=200, outcome="ok", truncated=True), model="live"),
            entry("c", START + 2, -7 * 10**8, "correction", tokens=5, estimated=-9 * 10**8),
        ],
    )
    refused = RefusedCall(at=START + 1, call="b", status=429, outcome="refused_budget", name="m\0\ud800")
    upkeep(store, lambda store: refusals.add(store, [refused]), *[partial(rolling.roll_up, most=1)] * rolled)
    names = ("id", "status", "cost_usd", "attempts", "estimated", "truncated")
    assert [tuple(call[name] for name in names) for call in listed(store, limit=1)] == [
        ("a", 200, 0.1, 2, False, True),
        ("c", 200, 0.2, 1, False, False),
        ("b", 429, 0, 1, False, False),
    ]
    tried = calls.one_call({"id": "a.2"}, str, store)["tried"]
    assert [(one["id"], one["model"], one["status"]) for one in tried] == [("a", "dead", 500), ("a.2", "live", 200)]
    assert calls.one_call({"id": "c"}, str, store)["tokens"]["input"] == 5
    total = spend.report(spending.Query(("model",), spending.Range(ZONE)), str, store)["total"]
    assert (total["calls"], total["spent_usd"], total["estimated_usd"], total["truncated"]) == (2, 0.3, 0, 1)


def test_a_flood_of_refusals_is_bounded_and_hides_nobody_elses(connect):
    store, one = connect(), RefusedCall(at=START, call="first", status=429, outcome="refused_budget", client="quiet")
    upkeep(store, lambda store: refusals.add(store, [one]))
    for batch in range(8):
        flood = [replace(one, client="loud", call=f"{batch}-{n}") for n in range(3000)]
        upkeep(store, partial(refusals.add, refused=flood))
    assert store.query("SELECT COUNT(*) FROM refusals")[0][0] <= refusals.MOST_KEPT + refusals.TRIM_EVERY
    assert [call["id"] for call in listed(store, client="quiet")] == ["first"]


def test_an_index_that_is_behind_the_totals_catches_up(connect):
    store, entries = connect(), list(some_entries(random.Random(1), 110))
    add(store, entries[:70])
    upkeep(
        store, rolling.roll_up, partial(index.drop, upto=70), lambda store: store.query("UPDATE meta SET indexed = 0")
    )
    add(store, entries[70:])
    for _ in range(8):
        upkeep(store, partial(rolling.roll_up, most=20, least=20))
        assert len(listed(store, task="task1")) == sum(row.task == "task1" for row in entries)
        assert spending.spend(store, spending.Query((), spending.Range(ZONE)))[0][0] == 110
    assert store.query("SELECT rolled, indexed FROM meta")[0][:] == (110, 110)


def test_rows_that_differ_wait_for_a_window_and_add_up_after_each_slice_also_in_a_copy(connect, tmp_path, request):
    store, step = connect(), partial(rolling.roll_up, most=300, least=300)
    if store.dialect.name == "postgres":  # where names may sort as in a language
        options = ("--template=template0", "--locale-provider=icu", "--icu-locale=en")
        store = connect(request.getfixturevalue("postgres").database(*options))
    names = [f"{'aBé_'[n % 4]}{n}" for n in range(1200)]
    entries = [
        entry(f"c{n}", START, 1, client=names[n % 900], user=name, pipeline=name, tags=(name,))
        for n, name in enumerate(names)
    ]
    add(store, entries[:1100])
    upkeep(store, step)
    assert not any(rolling.Progress.of(store))
    add(store, entries[1100:])
    seen = []
    while (now := rolling.Progress.of(store)).indexed < 1200:
        seen.append((now.passes, bool(now.reached)))
        upkeep(store, step)
        copy_store(store, copy := connect(f"sqlite:///{tmp_path}/{len(seen)}.db"))
        upkeep(copy, step)
        for by, groups in (("team", 1), ("client", 900), ("user", 1200), ("pipeline", 1200), ("tag", 1200)):
            for one in (store, copy):
                found = spending.spend(one, spending.Query((by,), spending.Range(ZONE)))
                assert (len(found), sum(row[2] for row in found)) == (groups, 1200)
    assert len(set(seen)) == 2 * len(rolling.PASSES) and now.rolled == 1200


def test_usual_and_unusual_entries_are_stored_as_they_were_made(connect):
    store, usual = connect(), entry("a", START, 5, trace=Trace(status=200, outcome="ok", duration_ms=7))
    batches = [[usual] * 40, [usual, replace(usual, overrun=1)], [replace(usual, tags='["t"]')]]
    for batch in batches:
        add(store, batch)
    stored = store.query(f"SELECT {', '.join(LEDGER_COLUMNS)} FROM ledger ORDER BY seq")
    assert [Entry(*row) for row in stored] == [one for batch in batches for one in batch]


def test_the_longest_labels_can_be_rolled_up(connect):
    store, chance = connect(), random.Random(0)
    names = ("team", "client", "provider", "model", "name", "pipeline", "task", "user")
    labels = {name: "".join(chr(chance.randrange(0x20000, 0x2A000)) for _ in range(256)) for name in names}
    add(store, [entry("a", START, 5, **labels)])
    upkeep(store, rolling.roll_up)
    assert spending.spend(store, spending.Query(("client",), spending.Range(ZONE)))[0][:3] == (labels["client"], 1, 5)

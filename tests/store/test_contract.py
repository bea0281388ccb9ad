"""One contract, for every store."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date
from functools import partial

import apsw
import pytest

from airlock import BudgetEnforcer, BudgetExceeded, BudgetPolicy, ConfigError, StoreUnavailable
from airlock.engine.batches import Batches
from airlock.engine.operations import Job
from airlock.rules import settlement
from airlock.rules.calls import Run
from airlock.rules.periods import DAY, HOUR
from airlock.rules.transaction import key_range
from airlock.store import open_store, retention, rolling, spending
from airlock.store.base import SCHEMA_VERSION
from airlock.store.copy import TABLES, copy_store
from airlock.store.verify import verify
from tests.rules.world import Clock, Node

ODD = "'; DROP TABLE records; -- \x1b[31m %s $1 ? é 😀"
START = Clock().wall


def write(store, puts=(), deletes=()):
    store.begin()
    store.commit(list(puts), list(deletes), [])


def fill(store):
    """Three days of a dollar every six hours, for each of two teams."""
    client = Node().ticket().call.client
    callers = {"t": client, ODD: Node().ticket(team=ODD).call.client}

    def spend(txn, now):
        for n in range(12):
            for team, caller in callers.items():
                settlement.record(f"{team}{n}", caller, Run(f"p{n % 2}", "job"), "m", 10**9, txn, START + n * 6 * HOUR)

    Batches(store).once(Job(spend))


def upkeep(store, *chores):
    store.begin()
    for chore in chores:
        chore(store)
    store.commit([], [], [])


def spend(store, by, first="2027-01-01", last="2027-01-31", since=None, until=None, limit=100, **filters):
    during = spending.Range(UTC, date.fromisoformat(first), date.fromisoformat(last), since, until)
    return {row[0]: row[2] // 10**9 for row in spending.spend(store, spending.Query((by,), during, filters, limit))}


def test_what_is_committed_is_read_by_others_and_what_is_not_is_lost(connect):
    one, other = connect(), connect()
    many = [(f"note\t{n:03}", b"[%d]" % n) for n in range(100)]
    write(one, [*many, (f"note\t{ODD}", b"[]")])
    write(one, [("note\t000", b"new")], ["note\t001"])
    one.begin()
    one.insert("records", ("key", "record"), [("note\tlost", b"")])
    one.rollback()
    keys = ["note\t000", "note\t001", "note\tlost", f"note\t{ODD}"]
    assert dict(other.load(keys)) == {"note\t000": b"new", f"note\t{ODD}": b"[]"}
    assert len(other.load([key for key, _ in many])) == 99
    assert other.scan("note\t001", "note\t9", 2) == many[2:4]


def test_a_store_tells_others_writes_from_its_own(connect):
    one, other = connect(), connect()
    one.written_by_others()
    write(one, [("note\ta", b"[]")])
    assert not one.written_by_others()
    write(other, [("note\ta", b"[{}]")])
    assert [one.written_by_others(), one.written_by_others()] == [True, False]


def test_the_lock_is_store_wide_and_a_wait_for_it_ends(connect, store_url):
    holder, waiter = connect(), connect()
    holder.snapshot() if "postgres" in store_url else holder.begin()  # an ordinary holder would be thrown out first
    holder.query("UPDATE meta SET commits = commits")
    with pytest.raises(StoreUnavailable):
        waiter.begin()
    holder.rollback()
    assert waiter.begin() > START - 365 * DAY


def test_commits_are_synced(connect, store_url):
    setting, synced = ("SHOW synchronous_commit", "on") if "postgres" in store_url else ("PRAGMA synchronous", 2)
    assert connect().query(setting)[0][0] == synced


def test_nodes_can_create_the_schema_together(store_url):
    barrier = threading.Barrier(6)

    def start(_):
        barrier.wait()
        with contextlib.closing(open_store(store_url)) as store:
            return len(store.query("SELECT * FROM meta"))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(start, range(6))) == [1] * 6


def test_a_newer_schema_is_refused_untouched(connect):
    upkeep(connect(), lambda store: store.query(f"UPDATE meta SET schema_version = {SCHEMA_VERSION + 1}"))
    with pytest.raises(ConfigError, match=f"schema version {SCHEMA_VERSION + 1}"):
        connect()


def test_another_programs_file_is_left_alone(tmp_path):
    apsw.Connection(str(tmp_path / "other.db")).execute("CREATE TABLE theirs (x)")
    (tmp_path / "text.db").write_text("not a database, but long enough to have a header " * 10)
    for name, failure in (("other.db", ConfigError), ("text.db", StoreUnavailable)):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(failure, match=name):
            open_store(f"sqlite:///{tmp_path / name}")
        assert (tmp_path / name).read_bytes() == before


def test_a_full_disk_admits_nothing_and_loses_nothing():
    node = Node()
    ticket = node.ask()
    node.store.query("PRAGMA max_page_count=1")
    crowd = [node.ticket(run=Run(task="t" * 200 + str(n))) for n in range(200)]
    node.run(*crowd)
    node.run()
    assert {node.answers[one].code for one in crowd} == {"store_unavailable"}
    node.store.query("PRAGMA max_page_count=100000")
    node.settle(ticket)
    assert node.system_usd() == (0.1, 0)


def test_a_hundred_threads_on_four_engines_race_for_five_places(store_url, stack):
    enforcers = [stack.enter_context(BudgetEnforcer(BudgetPolicy(daily_team_max_usd=5), store_url)) for _ in range(4)]

    def race(n):
        with contextlib.suppress(BudgetExceeded), enforcers[n % 4].reserve("t", 1) as hold:
            hold.settle(1)
            return True
        return False

    with ThreadPoolExecutor(100) as pool:
        assert sum(pool.map(race, range(100))) == 5


@pytest.mark.parametrize("rolled", [1, 7, 100])
def test_reports_are_the_same_however_much_is_rolled_up(connect, rolled):
    store = connect()
    fill(store)
    upkeep(store, partial(rolling.roll_up, most=rolled))
    assert spend(store, "team") == {"t": 12, ODD: 12}
    assert spend(store, "day", team="t") == {"2027-01-02": 2, "2027-01-03": 4, "2027-01-04": 4, "2027-01-05": 2}
    assert spend(store, "pipeline", "2027-01-03", "2027-01-03", team=ODD) == {"p0": 2, "p1": 2}
    assert spend(store, "task", team="t", limit=1) == {"job": 12}
    assert spend(store, "model", "2027-01-02", "2027-01-03", since=START + HOUR, until=START + 18 * HOUR) == {"m": 4}
    assert list(spend(store, "minute", team="t").values()) == [1] * 12


def test_retention_changes_no_balance_or_total(connect):
    store = connect()
    fill(store)
    upkeep(store, rolling.roll_up, partial(retention.retire, before=START + 2 * DAY))
    result = verify(store)
    assert (result.entries, result.mismatches, spend(store, "team")) == (8, [], {"t": 12, ODD: 12})


def test_verify_names_an_account_that_the_ledger_does_not_explain(connect):
    store = connect()
    fill(store)
    write(store, [("system\t2027-01\tsystem", b"[5]")])
    [found] = verify(store).mismatches
    assert (found.account, found.figure, found.replayed, found.stored) == (
        "system / 2027-01 / system",
        "spent",
        24 * 10**9,
        5,
    )


def test_a_store_is_copied_whole_and_only_into_an_empty_one(connect, tmp_path):
    old, new, back = connect(f"sqlite:///{tmp_path}/old.db"), connect(), connect(f"sqlite:///{tmp_path}/back.db")
    fill(old)
    upkeep(old, partial(rolling.roll_up, most=10), partial(retention.retire, before=START + DAY))
    write(old, [("note\told", b"[]")])
    upkeep(old, lambda store: store.query("UPDATE records SET written = written - 70"))
    assert copy_store(old, new) == copy_store(new, back) == 16
    assert back.scan(*key_range(""), 1000) == old.scan(*key_range(""), 1000)
    dated = {row for row in old.query("SELECT * FROM records") if row[0] not in old.journaled()}
    assert dated and dated <= set(back.query("SELECT * FROM records"))
    for table in TABLES.keys() - {"records"}:
        assert back.query(f"SELECT * FROM {table}") == old.query(f"SELECT * FROM {table}")
    fill(new)
    assert (spend(new, "team")["t"], verify(new).mismatches) == (24, [])
    with pytest.raises(ConfigError, match="not empty"):
        copy_store(old, new)

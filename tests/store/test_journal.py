"""Connections to one SQLite file against a plain dict, while its journal is written, folded and dropped."""

import contextlib
import random

import pytest

from airlock.errors import StoreUnavailable
from airlock.rules.periods import DAY
from airlock.rules.transaction import key_range
from airlock.store import journal
from airlock.store.sqlite import SqliteStore
from tests.rules.test_simulation import SEEDS, Simulation, caught
from tests.rules.world import Clock

KEYS = [f"{kind}\t{name}{n}" for kind in ("client", "note", "rule", "task") for name in ("", "é😀") for n in range(9)]


@pytest.fixture
def short_eras(monkeypatch):
    monkeypatch.setattr(journal, "LEAST_SLICE", 2)
    monkeypatch.setattr(journal, "MOST_BYTES", 400)


class Failing(SqliteStore):
    fault = None

    def _run(self, sql, arguments=()):
        if sql != "COMMIT" or not self.fault:
            return super()._run(sql, arguments)
        if self.fault == "lost answer":
            super()._run(sql)
        return super()._run("a statement that fails")


def assert_reads(store, expected, chance):
    wanted = chance.sample(KEYS, 20)
    assert dict(store.load(wanted)) == {key: expected[key] for key in wanted if key in expected}
    after, before = chance.choice([sorted(chance.sample(KEYS, 2)), key_range(""), key_range("rule\t")])
    limit = chance.choice([1, 5, 1000])
    assert (
        store.scan(after, before, limit) == sorted(one for one in expected.items() if after < one[0] < before)[:limit]
    )


def play(seed, folder):
    chance, clock, expected, snapshots = random.Random(seed), Clock(), {}, []
    with contextlib.ExitStack() as stack:
        stores = [Failing(folder / f"{seed}.db", lambda: clock.wall, synced=False) for _ in range(3)]
        for store in stores:
            stack.callback(store.close)
            store.prepare()
        for step in range(300):
            [store] = chance.choices(stores, [20, 5, 1])  # the last misses whole eras
            store.fault = chance.choice([None] * 8 + ["refused", "lost answer"])
            puts = [(key, b"[%d]" % step) for key in chance.sample(KEYS, chance.choice([0, 1, 3, 12]))]
            store.begin()
            assert_reads(store, expected, chance)
            with contextlib.suppress(StoreUnavailable):
                store.commit(puts, [], [])
            expected.update([] if store.fault == "refused" else puts)
            match chance.randrange(20):
                case 0:
                    chance.choice(stores).close()
                case 1:
                    clock.advance(DAY)
                case 2:
                    assert_reads(chance.choice(stores), expected, chance)
                case 3:
                    twin = stack.enter_context(contextlib.closing(chance.choice(stores).twin()))
                    twin.snapshot()
                    snapshots.append((twin, expected.copy()))
        for twin, then in snapshots:
            assert_reads(twin, then, chance)
        assert stores[0].query("SELECT MAX(era) > 10, MAX(era) - MIN(era) <= 1 FROM journal") == [(1, 1)]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_connection_reads_what_was_committed(seed, tmp_path, short_eras):
    play(seed, tmp_path)


def test_it_catches_a_fold_that_skips_a_key(tmp_path, short_eras, monkeypatch):
    right = journal.bisect_right
    monkeypatch.setattr(journal, "bisect_right", lambda order, key: right(order, key) + bool(key))
    assert caught(lambda seed: play(seed, tmp_path))


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_the_ceiling_holds_through_crashes_in_the_middle_of_a_fold(seed, tmp_path, short_eras):
    simulation = Simulation(seed, tmp_path / "db")
    simulation.play()
    assert simulation.judge.query("SELECT MAX(era) FROM journal")[0][0] > 3


def test_a_commit_writes_few_pages_however_many_callers_it_charges(tmp_path):
    chance, everyone = random.Random(0), [f"client\t2027-01-02\tkey:{n:08}" for n in range(50_000)]
    with contextlib.closing(SqliteStore(tmp_path / "db", synced=False)) as store:
        store.prepare()
        store.begin()
        store.insert("records", ("key", "record"), [(key, b"[0]") for key in everyone])
        store.commit([], [], [])
        store.query("PRAGMA wal_autocheckpoint=0; PRAGMA wal_checkpoint(TRUNCATE)")
        for n in range(500):
            store.begin()
            store.commit([(key, b"[%d]" % n) for key in chance.sample(everyone, 50)], [], [])
        [(_, pages, _)] = store.query("PRAGMA wal_checkpoint")
    assert pages < 500 * 5


def test_a_busy_store_with_few_callers_keeps_a_short_journal(tmp_path):
    with contextlib.closing(SqliteStore(tmp_path / "db", synced=False)) as store:
        store.prepare()
        for n in range(3000):
            store.begin()
            store.commit([(key, b"[%d]" % n) for key in KEYS[:7]], [], [])
        assert store.query("SELECT SUM(length(changes)) FROM journal")[0][0] < 2 * journal.LEAST_BYTES

"""Stores that version 0.1 wrote, and a 0.1 gateway that is still running on one."""

import contextlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date
from pathlib import Path

import apsw
import pytest

from airlock import StoreUnavailable
from airlock.rules.transaction import decode, key_range
from airlock.store import call_log, index, open_store, rolling, spending
from airlock.store.base import SCHEMA_VERSION
from airlock.store.copy import copy_store
from airlock.store.verify import verify
from tests.harness import config, error, eventually, with_lease, write_config
from tests.postgres import binaries
from tests.store.test_contract import upkeep

RELEASE = "df2e853"
JANUARY = spending.Range(UTC, date(2027, 1, 1), date(2027, 1, 31))


def run_sql(url, sql):
    """Behind Airlock's back. Returns the first value of the answer, as text."""
    if url.startswith("sqlite"):
        with contextlib.closing(apsw.Connection(url.removeprefix("sqlite:///"))) as db:
            db.set_busy_timeout(10_000)
            return next((str(row[0]) for row in db.execute(sql).fetchall()), "")
    command = [binaries() / "psql", "-XqtA", "-v", "ON_ERROR_STOP=1", url]
    sql = "SET search_path = airlock;" + sql
    return subprocess.run(command, input=sql, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture
def old(store_url):
    name = "v1_sqlite.sql" if store_url.startswith("sqlite") else "v1_postgres.sql"
    run_sql(store_url, Path(__file__).with_name(name).read_text())
    return store_url


def assert_whole(store):
    records = {key: decode(key, stored) for key, stored in store.scan(*key_range(""), 1000)}
    assert len(records) == 21
    team = records["team\t2027-01-02\tresearch"]
    assert (team.spent, team.held, team.topped_up) == (240_730_000, 140_870_000, 10**9)
    assert records["standing\topenai"].pairs["key:---alice"].block.cause == "throttled"
    assert records["estimate\t02fc7f2be1a9-00000002"].nanos == 140_730_000
    key = records["key\t000000000001"]
    assert (key.id, key.settings["daily_max_usd"], key.secrets[0].digest[:8]) == ("key:2a5a98b9", 2, "4a18dc3a")
    assert verify(store).mismatches == []
    for label in ("team", "client", "model", "user", "tag", "task", "day"):
        assert sum(row[2] for row in spending.spend(store, spending.Query((label,), JANUARY))) == 240_730_000
    by_pipeline = spending.spend(store, spending.Query(("pipeline",), JANUARY))
    assert [tuple(row[:3]) for row in by_pipeline] == [("", 3, 140_730_000), ("p", 1, 100_000_000)]
    [call] = call_log.page(store, {"task": "t"}, 0, call_log.Place(index.END, ""), 10)
    assert call.place.call == "02fc7f2be1a9-00000001"


def test_a_version_1_store_opens_whole(old, connect):
    assert_whole(store := connect())
    upkeep(store, rolling.roll_up)  # which indexes the old entries, and adds none of them to the totals again
    assert store.query("SELECT rolled, indexed FROM meta")[0][:] == (4, 4)
    assert_whole(store)


def test_nodes_can_migrate_together(old):
    def start(_):
        with contextlib.closing(open_store(old)) as store:
            return store.identity

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(start, range(4)))) == 1


def test_a_report_or_a_copy_leaves_an_old_store_as_it_was(old, connect, tmp_path):
    copy_store(connect(create=False), copy := connect(f"sqlite:///{tmp_path}/copy.db"))
    assert_whole(copy)
    assert run_sql(old, "SELECT schema_version FROM meta") == "1"


@pytest.mark.parametrize("step", ["_regroup_totals", "_move_keys"])
def test_a_migration_that_is_killed_loses_nothing(old, connect, step):
    program = (
        "import os, sys; from airlock.store import migrations, open_store; "
        f"real = migrations.{step}; migrations.{step} = lambda store: (real(store), os.kill(os.getpid(), 9)); "
        "open_store(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", program, old]).returncode == -signal.SIGKILL
    assert run_sql(old, "SELECT COUNT(value) FROM records") == "21"
    assert_whole(connect())


def test_a_process_stops_writing_once_a_later_version_has_migrated(connect, store_url):
    store = connect()
    upkeep(store)
    run_sql(store_url, f"UPDATE meta SET schema_version = {SCHEMA_VERSION + 1}")
    for begin in (store.begin, store.snapshot, store.begin):
        with pytest.raises(StoreUnavailable, match=f"schema version {SCHEMA_VERSION + 1}"):
            begin()


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Variables under which a process runs the released code."""
    folder = tmp_path_factory.mktemp("released")
    archive = ["git", "archive", "-o", folder / "src.tar", RELEASE, "src"]
    try:
        subprocess.run(archive, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("the project's history is not here")
    subprocess.run(["tar", "xf", "src.tar"], cwd=folder, check=True)
    return {"PYTHONPATH": str(folder / "src")}


def test_a_released_gateway_that_is_still_running_can_do_no_harm(released, spawn, provider, tmp_path, store_url):
    write_config(tmp_path, config(provider.url, store=store_url, budgets={"daily_team_max_usd": 5}))
    before = spawn(program=with_lease(2), **released)
    key = before.act("/keys", name="made", team="research")["key"]
    before.act("/budgets/top-up", scope="team", id="research", usd=1)
    assert [before.call(who=who).status_code for who in ("bob", key)] == [200, 200]
    before.call(who="carol", simulate={"status": 429})
    assert run_sql(store_url, "SELECT schema_version FROM meta") == "1"

    with before.open(simulate={"seconds": 120}):
        after = spawn(program=with_lease(2))
        sent = provider.calls
        assert [before.call(who="bob").status_code for _ in range(3)] == [503] * 3
        assert before.admin("/budgets/top-up", "POST", scope="team", id="research", usd=1).status_code == 503
        assert provider.calls == sent
        assert after.settled(60) > 0.34  # its open hold is charged when its lease lapses
        before.stop()

    assert (after.call(who=key).status_code, error(after.call(who="carol"))["code"]) == (200, "provider_blocked")
    assert after.budget("team", "research")["limit_usd"] == 6
    eventually(lambda: len(after.admin("/calls", client="made").json()["calls"]) == 2)
    assert after.admin("/verify").json()["ok"]
    again = spawn(wait=False, **released)
    assert (again.process.wait(60), "Upgrade Airlock" in again.log()) == (1, True)

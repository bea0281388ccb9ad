"""Retention bounds the whole store, keeps the books balanced, and lets no run escape its cap."""

from collections import Counter
from datetime import UTC
from itertools import count
from zoneinfo import ZoneInfo

import pytest

from airlock.engine.batches import Batches
from airlock.engine.operations import Job
from airlock.errors import ConfigError
from airlock.rules import controls, keys, rulebook, settlement
from airlock.rules.calls import Run
from airlock.rules.periods import DAY, SECOND, Period
from airlock.rules.records import Account
from airlock.rules.transaction import Transaction, key_range
from airlock.store import retention, spending
from airlock.store.copy import TABLES
from airlock.store.refusals import RefusedCall
from airlock.store.verify import verify
from tests.rules.test_simulation import SEEDS, Simulation
from tests.rules.world import Node


@pytest.fixture
def node():
    node = Node(budgets={"per_pipeline_max_usd": 1, "per_task_max_usd": 1, "monthly_system_max_usd": 10**4})
    node.batches.chores.retention = 7 * DAY
    return node


def let_pass(node, days):
    node.wait(days * DAY // SECOND)
    for _ in range(20):
        node.wait(1)
    assert verify(node.store).mismatches == []


def sizes(store):
    rows = {table: store.query(f"SELECT COUNT(*) FROM {table}")[0][0] for table in TABLES}
    return rows | {"records": len(store.scan(*key_range(""), 10**6))}


def age(store, days):
    store.query(f"UPDATE records SET written = written - {days}")
    if store.journaled():
        store.query(f"UPDATE journal SET day = day - {days}")
        store.close()  # so that it reads the journal again


def test_calls_with_new_ids_leave_nothing_behind_but_sums(connect):
    store, client, clock = connect(), Node().ticket().call.client, [0]
    batches = Batches(store, lambda: clock[0])

    def spend(txn, now):
        for n in range(8200):
            run, at = Run(f"p{n}", f"t{n}"), now - 70 * DAY
            settlement.record(f"c{n}", client, run, "m", 10**6, txn, at, user=f"u{n}", tags=(f"g{n}",))

    def upkeep():
        for _ in range(80):
            clock[0] += SECOND
            batches.run([])

    batches.chores.refused.append(RefusedCall(at=1, call="r", status=429, outcome="refused_budget"))
    batches.run([Job(spend)])
    upkeep()
    assert min(sizes(store)[table] for table in ("records", "ledger", "totals", "postings")) >= 8200
    age(store, 70)
    batches.chores.retention = 7 * DAY
    upkeep()
    left = sizes(store)
    assert max(left.values()) < 15 and not left["refusals"], left
    assert verify(store).mismatches == []
    assert spending.spend(store, spending.Query(("client",), spending.Range(UTC)))[0][1:3] == (8200, 8200 * 10**6)


def test_what_is_idle_goes_and_what_is_current_stays(node):
    node.settle(node.ask(run=Run("p", "t")), known=False)
    node.spend(0.1, who="b")
    let_pass(node, 10)
    assert node.system_usd() == (0.2, 0)
    node.spend(0.1, who="c", to=None)
    let_pass(node, 45)
    left = kinds(node.store)
    assert not left.keys() & {"pipeline", "task", "estimate", "pace"} and left["client"] == 1  # the last entry's


def test_a_run_that_is_near_its_cap_or_stopped_never_starts_afresh(node):
    assert node.spend(0.6, run=Run("dear")) and node.spend(0.1, run=Run("stopped")) and node.spend(0.1)
    node.do(lambda txn, now: controls.stop(txn, keys.pipeline("t", "stopped")))
    let_pass(node, 400)
    assert not node.spend(0.5, run=Run("dear")) and not node.spend(0.1, run=Run("stopped"))


def test_a_slow_run_keeps_its_whole_balance(node):
    admitted = 0
    for _ in range(12):
        admitted += node.spend(0.1, run=Run("slow"))
        let_pass(node, 6)
    assert admitted == 10


def test_steady_retention_does_not_cut_the_index_into_small_blocks(node):
    for _ in range(150):
        node.spend(0.1)
        node.wait(DAY // SECOND // 2)
        assert sizes(node.store)["blocks"] <= 2


def kinds(store):
    return Counter(keys.kind(key) for key, _ in store.scan(*key_range(""), 1000))


def forget(node):
    """The ledger's last entry always stays, so another is made first."""
    node.spend(0.01, team="other")
    let_pass(node, 70)
    assert not kinds(node.store).keys() & {"pipeline", "task"}


@pytest.mark.parametrize(
    ("budgets", "first", "later"),
    [
        ({"per_pipeline_max_usd": 1}, Run("p"), Run("p")),
        ({"per_task_max_usd": 1}, Run("p", "t"), Run("p", "t")),
        ({}, Run("p", pipeline_cap=10**9), Run("p")),
        ({}, Run(task="t", task_cap=10**9), Run(task="t", task_cap=10**12)),
        ({}, Run(task="parent", task_cap=10**9).within("child"), Run(task="child")),
        ({"rules": [{"name": "r", "per": "pipeline", "max_usd": 1}]}, Run("p"), Run("p")),
    ],
)
def test_a_run_that_comes_back_again_and_again_gets_its_cap_once(budgets, first, later):
    node = Node(budgets=budgets)
    node.batches.chores.retention = DAY
    admitted = [node.spend(0.3, run=first)]
    for _ in range(4):
        forget(node)
        admitted.append(node.spend(0.3, run=later))
    assert admitted == [True, True, True, False, False] and node.spend(0.1, run=later)


def test_a_forgotten_run_keeps_its_top_up_and_one_with_no_limit_leaves_nothing():
    node = Node()
    node.batches.chores.retention = DAY
    node.do(lambda txn, now: controls.set_cap(txn, keys.pipeline("t", "capped"), 10**8))
    node.do(lambda txn, now: controls.top_up(txn, keys.pipeline("t", "capped"), 10**8))
    assert node.spend(0.5, run=Run("free", "t"))
    forget(node)
    assert sizes(node.store)["remains"] == 1
    assert not node.spend(0.21, run=Run("capped")) and node.spend(0.2, run=Run("capped"))


def test_a_run_that_only_an_operator_touched_is_forgotten_no_further(node):
    assert node.spend(0.6, run=Run("p"))
    forget(node)
    node.do(lambda txn, now: controls.resume(txn, keys.pipeline("t", "p")))
    forget(node)
    assert not node.spend(0.5, run=Run("p"))


def test_a_deleted_rule_leaves_nothing():
    node = Node()
    node.batches.chores.retention = DAY
    node.put_rule(name="r", per="user", max_usd=1)
    assert node.spend(0.6, labels={"user": "u"})
    node.do(lambda txn, now: rulebook.delete_rule(txn, "r"))
    forget(node)
    assert not kinds(node.store)["rule"] and not sizes(node.store)["remains"]


@pytest.mark.parametrize("seed", SEEDS[:6])
def test_runs_keep_their_caps_over_years_of_crashes_and_lost_commits(seed, tmp_path):
    simulation = Simulation(seed, tmp_path / "db")
    simulation.budgets |= {"per_task_max_usd": 0.3, "per_pipeline_max_usd": 1}
    for _ in range(3):
        simulation.nodes = [simulation.new_node() for _ in range(3)]
        simulation.play(steps=60)
        simulation.clock.advance(70 * DAY)
        simulation.nodes[0].batches.chores.retention = DAY
        simulation.fault_rate = 0.1
        for _ in range(20):
            simulation.clock.advance(SECOND)
            simulation.run(simulation.nodes[0])
        simulation.bills = Counter({key: bill for key, bill in simulation.bills.items() if key.startswith(keys.RUNS)})
        simulation.check()
    assert sizes(simulation.judge)["remains"] and verify(simulation.judge).mismatches == []


def test_another_process_finds_what_a_forgotten_run_spent(connect):
    store, run = connect(), keys.pipeline("t", "p")
    Batches(store).once(Job(lambda txn, now: txn.put(run, Account(spent=7, seeded=7, limit=9, parent="é"))))
    age(store, 70)
    sweeper, clock = Batches(store, lambda: next(clock)), count(step=SECOND)
    sweeper.chores.retention = DAY
    for _ in range(3):
        sweeper.run([])
    assert "pipeline" not in kinds(store)
    assert Transaction(connect()).records[run] == Account(spent=7, seeded=7, parent="é")


@pytest.mark.parametrize("zone", ["UTC", "Pacific/Kiritimati", "Pacific/Pago_Pago"])
@pytest.mark.parametrize(("period", "kept"), [("1mo", 1), ("1w", 1), ("1d", 1), ("3mo", 93), ("45d", 45)])
def test_a_rule_made_at_the_end_of_its_period_counts_all_of_it(zone, period, kept):
    node = Node(budgets={"timezone": zone}, ledger_retention_days=kept)
    node.batches.chores.retention = kept * DAY
    _, start, end = Period.parse(period, ZoneInfo(zone)).around(node.clock.wall + 100 * DAY)
    node.clock.wall = start
    assert node.spend(0.6) and node.spend(0.1)
    let_pass(node, (end - start - 60 * SECOND) / DAY)
    node.put_rule(name="late", max_usd=1, period=period)
    assert not node.spend(0.31) and node.spend(0.3)


def test_a_rule_whose_period_outlasts_the_ledger_is_refused_with_the_cause():
    with pytest.raises(ConfigError, match=r"rules\[0\].period: .* 3mo needs 93 days .* ledger_retention_days is 30"):
        Node(budgets={"rules": [{"name": "q", "period": "3mo", "max_usd": 1}]}, ledger_retention_days=30)


def test_it_is_known_whether_a_period_has_lost_calls(node):
    for _ in range(2):
        node.spend(0.1)
        let_pass(node, 45)
    assert retention.lacks_calls_since(node.store, "2027-01-01")
    assert not retention.lacks_calls_since(node.store, "2027-02-01")

"""The queue, the cache and the engine's threads under load and faults."""

import tracemalloc
from concurrent.futures import Future

import pytest

from airlock.engine.engine import Engine
from airlock.engine.operations import STORE_DOWN, Declare
from airlock.rules import transaction
from airlock.rules.calls import Grant, Run
from airlock.rules.periods import SECOND
from airlock.store.sqlite import SqliteStore
from tests.harness import eventually
from tests.rules.world import Clock, Node, target


def count_loads(node):
    loads, load = [], node.store.load
    node.store.load = lambda keys: loads.append(keys) or load(keys)
    return loads


def test_waiters_cost_a_few_round_trips_however_many_they_are(tmp_path):
    clock = Clock()
    node, other = (Node(clock, tmp_path / "db", budgets={"per_pipeline_max_usd": 1}) for _ in range(2))
    runs = [Run(f"p{n}", "leaf", "middle", above=Run(f"p{n}", "middle", "root")) for n in range(400)]
    node.run(*(node.ticket(0.6, run=run) for run in runs))
    node.run(*(node.ticket(0.6, run=Run(run.pipeline, "leaf")) for run in runs))
    other.spend(0.1, team="other")
    loads = count_loads(node)
    node.run()
    assert node.batches.queue.size == 400 and len(loads) <= 6


def test_a_long_line_that_is_let_go_costs_a_few_round_trips(tmp_path):
    clock = Clock()
    node, other = (Node(clock, tmp_path / "db", budgets={"daily_team_max_usd": 10}) for _ in range(2))
    large = other.ask(10)
    node.run(*(waiters := [node.ticket(0.01, run=Run(task=f"t{n}")) for n in range(400)]))
    other.settle(large, 0)
    loads = count_loads(node)
    node.run()
    assert len(node.times(waiters)) == 400 and len(loads) <= 6


def test_new_ids_do_not_push_clients_out_of_the_cache(monkeypatch):
    monkeypatch.setattr(transaction, "MOST_PASSING", 50)
    node = Node()
    calls = [node.ticket(who=f"c{n}").call for n in range(60)]
    for round_number in range(6):
        loads = count_loads(node)
        for known in calls:
            ticket = node.ticket(run=Run(task=f"{round_number}-{known.id}"))
            ticket.call.client, ticket.call.candidates = known.client, known.candidates
            node.run(ticket)
            node.settle(ticket)
    assert not any(key.startswith("client") for keys in loads for key in keys)
    assert len(node.batches.txn.records) < 3 * len(calls) + 70


def test_users_who_come_back_are_not_loaded_again(monkeypatch):
    monkeypatch.setattr(transaction, "MOST_PASSING", 20)
    node = Node(budgets={"rules": [{"name": "users", "per": "user", "max_usd": 1}]})
    node.put_rule(name="daily", per="user", period="1d", max_usd=0.25)
    for admitted in (True, True, False):
        loads = count_loads(node)
        for n in range(60):
            assert node.spend(0.1, run=Run(task=f"{len(node.answers)}"), labels={"user": f"u{n}"}) == admitted
    assert not any(key.startswith("rule") for keys in loads for key in keys)


def test_a_client_takes_no_more_memory_for_rules_that_are_not_its_own():
    def bytes_for_each_client(count):
        rules = [{"name": f"r{n}", "match": {"user": f"u{n}"}, "max_usd": 1} for n in range(count)]
        node = Node(budgets={"monthly_team_max_usd": 100, "rules": rules})
        node.run(Declare(node.ticket().call.client))
        assert node.spend(0.01)
        tickets = [node.ticket(0.01, who=f"c{n}") for n in range(200)]
        tracemalloc.start()
        try:
            node.run(*tickets)
            return tracemalloc.get_traced_memory()[0] / len(node.times(tickets))
        finally:
            tracemalloc.stop()

    assert bytes_for_each_client(1000) < 1.5 * bytes_for_each_client(1)


def test_on_a_fleet_idle_clients_keep_no_old_copies_of_shared_records(tmp_path):
    clock, to = Clock(), target(tpm=10**9)
    node, other = (Node(clock, tmp_path / "db") for _ in range(2))
    for n in range(50):
        assert node.spend(0.1, who=f"c{n}", to=to) and other.spend(0.1, to=to)
    plans = node.batches.txn.rulebook.plans.values()
    assert len(plans) == 50 and sum(hasattr(plan, "gates") for plan in plans) <= 1


@pytest.mark.parametrize("rpm", [0, 600])
def test_small_calls_pass_another_teams_large_one_without_delaying_it(rpm):
    node, to = Node(), target(tpm=100_000, rpm=rpm)
    node.settle(node.ask(to=to, input_tokens=61_000), counted=(61_000, 0))
    node.wait(1)
    large = node.ask(to=to, input_tokens=60_000, wait=60)
    small = [node.ask(to=to, input_tokens=20, who="b", team="u") for _ in range(20)]
    node.wait(3)
    assert len(node.times(small)) == 20
    node.wait(57)
    assert node.times([large]) == [60.5]


def test_a_learned_token_limit_is_asked_about_again():
    node, to = Node(), target(learns=True)
    large = {"to": to, "input_tokens": 50_000, "least_input_tokens": 50_000}
    node.settle(node.ask(to=to), heard={"tpm": (30_000, 30_000, SECOND)})
    assert node.admit(**large).code == "exceeds_rate_limit"
    node.wait(30)
    node.settle(node.ask(**large), heard={"tpm": (900_000, 850_000, SECOND)})
    assert isinstance(node.admit(**large), Grant)


@pytest.mark.parametrize("thread", ["engine", "watchdog"])
def test_a_thread_that_fails_is_logged_and_fails_closed(thread, caplog):
    store, node, to = SqliteStore(None), Node(), target(parallel=1)
    store.prepare()
    engine = Engine(store)
    assert isinstance(engine.wait(node.ticket(to=to)), Grant) and engine.alive
    waiter = node.ticket(to=to)
    waiter.future = Future()
    engine.post(waiter)
    eventually(lambda: engine.batches.queue.size)
    if thread == "engine":
        engine.batches.queue.next_time = lambda: 1 / 0
    else:
        engine._gathering = {None}
    assert waiter.future.result(10) is STORE_DOWN
    assert eventually(lambda: not engine.alive) and f"airlock-{thread} failed" in caplog.text
    assert engine.wait(node.ticket()) is STORE_DOWN

"""Real gateways on one PostgreSQL, and what happens when any of them dies."""

import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from airlock.simulator.limits import Limit
from airlock.store import open_store
from tests.fleet.relay import losing_commits
from tests.harness import cli, config, error, eventually, parallel, statuses, with_lease, write_config

pytestmark = pytest.mark.xdist_group("fleet")

ROUNDS = 100 if os.environ.get("AIRLOCK_TEST_LONG") else 8


@pytest.fixture
def fleet(postgres, spawn, provider, tmp_path):
    def start(count=3, program=("-m", "airlock"), **settings):
        write_config(tmp_path, config(provider.url, **{"store": postgres.database()} | settings))
        return [node.ready() for node in [spawn(wait=False, program=program) for _ in range(count)]]

    return start


def test_three_nodes_share_one_cap(fleet, provider):
    nodes = fleet(budgets={"daily_team_max_usd": 1})
    assert statuses(nodes[0].burst(60, nodes=nodes, simulate={"seconds": 0.2})) == [200] * 9 + [429] * 51
    assert nodes[1].settled() == float(provider.bill) == 0.9


def test_three_nodes_share_one_rate_and_one_set_of_slots(fleet, provider):
    provider.limits["requests"] = Limit(1200, "bucket", capacity=5)
    nodes = fleet(params={"rpm": 1200, "max_parallel_requests": 2})
    assert statuses(nodes[0].burst(45, nodes=nodes, simulate={"seconds": 0.09})) == [200] * 45
    assert (provider.throttled, provider.most_running) == (0, 2)


def test_a_quarantine_and_its_probe_are_fleet_wide(fleet, provider):
    nodes = fleet()
    nodes[0].call(simulate={"status": 429})
    assert [error(node.call())["code"] for node in nodes] == ["provider_blocked"] * 3
    nodes[1].act("/providers/openai/clear-quarantine")
    assert statuses(nodes[0].burst(21, nodes=nodes, simulate={"seconds": 1.5})) == [200] + [429] * 20


def test_commits_whose_answers_are_lost_apply_once(postgres, serve, provider, stack):
    url, lost = stack.enter_context(losing_commits(postgres.database(), postgres.port, every=5))
    gateway = serve(store=url, budgets={"daily_team_max_usd": 100})
    answers = [answer for _ in range(20) for answer in gateway.burst(5)]
    assert gateway.settled() == float(provider.bill) == statuses(answers).count(200) / 10
    assert len(lost) > 5 and provider.bill >= 9


def test_with_the_database_down_calls_fail_closed_and_streams_finish(fleet, postgres, provider):
    [node] = fleet(1, budgets={"daily_team_max_usd": 1})
    node.burst(2)
    with node.open(simulate={"seconds": 2}) as stream:
        postgres.stop()
        try:
            refused = node.call(timeout=2)
            assert stream.read().endswith(b"[DONE]\n\n")
        finally:
            postgres.start()
    assert (refused.status_code, error(refused)["type"], refused.headers["retry-after"]) == (
        503,
        "airlock_unavailable",
        "1",
    )
    assert (node.settled(), node.call().status_code) == (0.3, 200)


def test_a_frozen_node_that_holds_the_lock_does_not_stall_the_rest(postgres, serve):
    url = postgres.database()
    gateway = serve(store=url)
    with contextlib.closing(open_store(url)) as frozen:
        frozen.begin()
        eventually(lambda: gateway.call().status_code == 200, 5)


def test_a_paused_node_corrects_its_estimate_when_it_wakes(fleet, provider):
    paused, other = fleet(2, with_lease(1))
    with ThreadPoolExecutor() as pool:
        pool.submit(paused.call, simulate={"seconds": 1})
        eventually(lambda: provider.running)
        paused.process.send_signal(signal.SIGSTOP)
        try:
            assert other.settled(45) > 0.14
        finally:
            paused.process.send_signal(signal.SIGCONT)
    eventually(lambda: other.settled() == 0.1)


@pytest.mark.timeout(1800)
def test_kills_and_database_restarts_under_load(fleet, spawn, postgres, provider, tmp_path):
    """The cap starts small and is topped up each round, so the faults fall while calls are pressing against it."""
    program, chance, stop = with_lease(2), random.Random(7), threading.Event()
    nodes, cap = (
        fleet(
            3,
            program,
            budgets={"monthly_system_max_usd": 2},
            params={"max_parallel_requests": 8},
            threat_backoff={"enabled": False},
        ),
        2,
    )

    def load(seed):
        chance = random.Random(seed)
        while not stop.wait(0.02):
            with contextlib.suppress(httpx2.TransportError):
                chance.choice(nodes).call(stream=chance.random() < 0.5, simulate={"seconds": chance.random() * 0.4})

    def answering():
        return eventually(lambda: next((node for node in nodes if node.http.get("/readyz").status_code == 200), None))

    with ThreadPoolExecutor(12) as pool:
        workers = [pool.submit(load, seed) for seed in range(12)]
        try:
            for number in range(ROUNDS):
                answering().act("/budgets/top-up", scope="system", usd=2)
                cap += 2
                time.sleep(chance.random() * 0.4)
                victim = chance.randrange(3)
                nodes[victim].stop()
                if number % 4 == 3:
                    postgres.stop()
                    postgres.start()
                nodes[victim] = spawn(program=program)
                bill, row = float(provider.bill), answering().budget()
                assert bill <= row["spent_usd"] + row["held_usd"] + 1e-6 <= cap + 2e-6
        finally:
            stop.set()
        for worker in workers:
            worker.result()
    assert ROUNDS / 2 < provider.bill <= nodes[0].settled(45) + 1e-6 <= cap + 2e-6
    assert {row["in_flight"] for row in nodes[0].admin("/limits").json()["limits"]} == {0}
    assert cli(tmp_path, "spend", "--verify").returncode == 0
    nodes[0].act("/budgets/top-up", scope="system", usd=2)
    assert statuses(parallel([node._arguments() for node in nodes])) == [200] * 3

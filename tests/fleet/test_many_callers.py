"""Real gateways on one SQLite file, with many keys and end users, and kills while its journal is being folded."""

import contextlib
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2

from airlock.store import open_store
from tests.harness import cli, config, eventually, with_lease, write_config

KEYS, USERS = 40, 120
SHORT_ERAS = "from airlock.store import journal; journal.MOST_BYTES, journal.LEAST_SLICE = 20_000, 4"


def test_no_user_passes_a_cap_through_kills(spawn, provider, tmp_path):
    rule, url = {"name": "users", "per": "user", "max_usd": 0.25}, f"sqlite:///{tmp_path}/store.db"
    document = config(provider.url, store=url, budgets={"rules": [rule]}, threat_backoff={"enabled": False})
    keys = [f"sk-one-of-many-{n:08}" for n in range(KEYS)]
    document["airlock_settings"]["clients"] += [{"key": key, "team": f"team{n % 4}"} for n, key in enumerate(keys)]
    write_config(tmp_path, document)
    program, chance = ("-c", f"{SHORT_ERAS}; {with_lease(1)[1]}"), random.Random(3)
    nodes = [spawn(program=program) for _ in range(2)]

    def call(user):
        with contextlib.suppress(httpx2.TransportError):
            nodes[user % 2].call(who=keys[user % KEYS], user=f"u{user}", simulate={"seconds": 0.05})

    with ThreadPoolExecutor(16) as pool:
        for round_number in range(4):
            sent = provider.calls
            calls = pool.map(call, chance.sample(range(USERS), USERS))
            if round_number < 2:
                eventually(lambda sent=sent: provider.calls > sent + USERS // 3)
                nodes[round_number].stop()
                nodes[round_number] = spawn(program=program)
            list(calls)
            nodes.reverse()

    booked, served = nodes[0].settled(60), Counter(request.json()["user"] for request in provider.received)
    assert len(served) == USERS and max(served.values()) == 2
    assert provider.bill <= booked <= USERS * 0.25
    assert cli(tmp_path, "spend", "--verify").returncode == 0
    with contextlib.closing(open_store(url)) as store:
        assert store.query("SELECT MAX(era) FROM journal")[0][0] > 2

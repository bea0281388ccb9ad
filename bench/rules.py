"""What many rules, keys, users and ids add to a call."""

import contextlib
from statistics import mean

from bench import relays, speed
from bench.headline import NUMBERED, SMALL_CALL, agent_turn
from bench.relays import PLENTY
from bench.rig import calls_for_a_cpu_second, wrk

RULES, KEYS, USERS, TEAMS = 1000, 10_000, 100_000, 20
TURNS, SECONDS = 16, 1
SEEDED, AT_RANDOM = "seeded = seeded or math.randomseed(n) or true", "math.random(1e9)"


def _document(upstream, rules, keys):
    """Each call is under one rule, that of its user. The others name clients, users and tags that make no call."""
    document = relays.everything_on(upstream, keys)
    written = [{"name": "users", "per": "user", "period": "1d", "max_usd": PLENTY}][:rules]
    for n in range(1, rules):
        match = {("client", "user", "tag")[n % 3]: f"other-{n}", "team": f"team{n % TEAMS}"}
        written.append({"name": f"rule-{n}", "match": match, "period": "1mo", "max_usd": PLENTY})
    document["airlock_settings"]["budgets"]["rules"] = written
    return document


def _caller(keys, users, number):
    """Lua that makes the call that of a key, or of a user and the user's key."""
    lines = [f"local who = {number} % {users or keys}"]
    lines += [f'headers["authorization"] = string.format("Bearer sk-bench-key-%08d", who % {keys})']
    return "; ".join(lines + ['headers["x-airlock-user"] = "user-" .. who'] * bool(users))


class Side:
    def __init__(self, relay, folder, keys, users=0, new_task=False):
        self.relay, self.folder, self.keys, self.users, self.new_task = relay, folder, keys, users, new_task

    def _options(self, connections, first, number):
        lines = [first, NUMBERED, _caller(self.keys, self.users, number), *[speed.NEW_IDS] * self.new_task]
        return {"connections": connections, "each_call": "; ".join(lines)}

    def call_in_turn(self, call, first):
        """Returns how many did."""
        options = self._options(64, f"turn = (turn or {first}) + 1", "turn")
        return int(SECONDS * wrk(self.relay, *call, self.folder, SECONDS, **options) * 0.9)  # wrk's last may not end

    def microseconds(self, call, connections):
        """In random order, as real callers come. Those that took turns would have their rows side by side on disk."""
        options = self._options(connections, SEEDED, AT_RANDOM)
        return 1e6 / calls_for_a_cpu_second(self.relay, *call, self.folder, SECONDS, **options)


def _compare(run, upstream, label, few, many):
    """By the relay's CPU time for each call, in turns, once every user has called and every key has used the model.
    Upkeep comes in lumps, which a median would leave out."""
    with contextlib.ExitStack() as stack:
        sides = [
            Side(
                stack.enter_context(relays.airlock(run.fresh_folder(), upstream.secure_url, it)), run.folder, **callers
            )
            for it, callers in (few, many)
        ]
        for name, call, connections, callers in (
            ("1 KB, 64 at a time", SMALL_CALL, 64, sides[1].users or sides[1].keys),
            ("1 KB, one at a time", SMALL_CALL, 1, 0),
            ("Agent turns", agent_turn(), 64, sides[1].keys),
        ):
            called = 0
            while called < callers:
                called += [side.call_in_turn(call, called) for side in sides][1]
            turns = [[side.microseconds(call, connections) for side in sides] for _ in range(TURNS)]
            one, all_of_them = map(mean, zip(*turns, strict=True))
            run.record(f"{label}: cost of a call over that with one of each", name, all_of_them / one)
            run.record(f"{label}: CPU added to a call, µs", name, all_of_them - one)
            run.record(f"{label}: memory, MB", name, sides[1].relay.megabytes())


def rules(run):
    """A call's cost with 1,000 rules and 10,000 keys: when one caller is busy, and when each call is another's."""
    with relays.instant_upstream(run.folder) as upstream:
        one, everyone = {"keys": 1, "users": 1}, {"keys": KEYS, "users": USERS}
        few, many = _document(upstream.secure_url, 1, 1), _document(upstream.secure_url, RULES, KEYS)
        _compare(run, upstream, "1,000 rules and 10,000 keys, of which one calls", (few, one), (many, one))
        _compare(run, upstream, "1,000 rules; 10,000 keys and 100,000 users all call", (few, one), (many, everyone))


def new_tasks(run):
    """A call's cost with a new task each time, on 10,000 keys and on one."""
    with relays.instant_upstream(run.folder) as upstream:
        few, many = ((_document(upstream.secure_url, 0, n), {"keys": n, "new_task": True}) for n in (1, KEYS))
        _compare(run, upstream, "10,000 keys, with a new task on each call", few, many)

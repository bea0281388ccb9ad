"""Which budgets, gates and breakers a call touches.

Calls come in runs, so what follows from the client, model and tags is worked out once, as a `Plan`, however many rules
there are. What may be new on every call, its user, pipeline and task, is added to that as its `Stakes`.
"""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from airlock.rules import keys, labels, rulebook, runs
from airlock.rules.budgets import Bound, bounds_of, rearm
from airlock.rules.calls import Call, Run
from airlock.rules.labels import PER_CALL
from airlock.rules.lineages import NO_ACCOUNT, NO_LINEAGE, Lineage, lineage_of
from airlock.rules.pacing import Limits
from airlock.rules.policy import BudgetRule, Calendar, Client, Gate, Meter, Target, shared_meter
from airlock.rules.records import Breakers, Conduct, Hold
from airlock.rules.rulebook import Rulebook
from airlock.rules.runs import Stake
from airlock.rules.transaction import Transaction

PLANS_KEPT = 32_768


class Stakes(Struct, gc=False):
    """A call's budgets, with their accounts."""

    plan: "Plan"
    run: Lineage
    held: tuple[Stake, ...]  # every account that it is held in
    keys: tuple[str, ...]  # theirs
    bounds: tuple[Bound, ...]  # of the binding ones
    shadowed: tuple[Stake, ...]  # those whose rule is in shadow mode
    added: tuple[Stake, ...] = ()  # the binding ones of rules for its user, pipeline or task

    @property
    def binding(self) -> tuple[Stake, ...]:
        """Those that may have a limit."""
        return self.run.stakes + self.plan.binding + self.run.lone + self.added

    def add(self, txn: Transaction, meter: Meter) -> None:
        stake = (meter, txn.records[meter.key] if meter.key else NO_ACCOUNT)
        if meter.key:
            self.held += (stake,)
            self.keys += (meter.key,)
        if meter.shadow:
            self.shadowed += (stake,)
        elif meter.limit is not None:
            self.added += (stake,)
            self.bounds += bounds_of(stake)

    def hold(self, call: Call, now: int) -> Hold:
        """Of no amount yet."""
        plan, run = self.plan, call.run
        return replace(
            plan.hold,
            call=call.id,
            at=now,
            pipeline=run.pipeline,
            task=run.task,
            user=call.user,
            accounts=self.keys,
            tick=plan.breakers.tick,
        )

    def take(self, txn: Transaction, nanos: int, calls: int) -> None:
        """The only place where calls add to `held`. It also stores the run's caps and parents, and the limits, which
        alerts and other processes read."""
        if self.run.amended:
            for meter, account in self.run.stakes:
                txn.put(meter.key, account)
            txn.lineages.clear()
        for meter, account in self.held:
            account.held += nanos
            account.open += calls
            if account.limit != meter.limit:
                account.limit = meter.limit
                rearm(account)
        txn.changed.update(self.keys)


class Plan:
    __slots__ = (
        *("client", "target", "hold", "start", "end", "free", "paused", "counting", "undeclared", "steady_keys"),
        *("answers", "breakers_key", "bound", "gates", "breakers", "shared", "conduct", "binding", "run_terms"),
        *("_book", "_from_file", "_bounds", "_meters", "_per_user", "_per_run", "_gates", "_held", "_shadowed"),
    )

    def __init__(
        self, book: Rulebook, client: Client, target: Target, model_name: str, tags: tuple[str, ...] | None, now: int
    ) -> None:
        """With no `tags` at all, it is the plan of a call on a free route."""
        ours, theirs = client.calendar.at(now), target.calendar.at(now)
        self.client, self.target, self._book, self.free = client, target, book, tags is None
        self.start, self.end = max(ours.start, theirs.start), min(ours.end, theirs.end)
        self.run_terms = runs.terms_of(client)
        self._gates = target.gates if self.free else client.gates + target.gates  # the model's last
        self.hold = Hold(  # what its calls' holds have in common
            call="",
            at=0,
            day=ours.day,
            team=client.team,
            client=client.id,
            pipeline="",
            task="",
            provider=target.provider,
            model=target.model,
            nanos=0,
            accounts=(),
            paces=_keys_of(self._gates),
            account=target.account,
            tags=tuple(dict.fromkeys(client.tags + tags)) if tags else client.tags,
            name=model_name,
            bystander=self.free,
        )
        self.paused = _paused(book, client) if book.paused else None
        self._from_file, self.undeclared = book.from_file(client, now)
        self.counting = any(rule.shape not in book.declared for rule in self.undeclared)
        self._meters = () if self.free else ours.meters + theirs.meters
        self._per_user: tuple[Meter, ...] = ()  # each with the prefix of its keys
        self._per_run: tuple[int, ...] = ()
        if book.books and not self.free:
            self._apply_rules(now)
        self.hold.accounts = tuple([meter.key for meter in self._meters])
        self.breakers_key = keys.breakers(target.provider, target.account)
        self.answers = keys.answers(client.id, target.model)
        others = (self.breakers_key, keys.breakers(target.provider), keys.conduct(client.id), self.answers)
        self.steady_keys = (*self.hold.accounts, *self.hold.paces, *others)
        self.bound = False

    def _caller_labels(self) -> dict[str, list[labels.Value]]:
        client, target = self.client, self.target
        return labels.caller_labels(
            client.team, client.identities, self.hold.tags, target.provider, target.model, self.hold.name
        )

    def _rule(self, serial: int) -> BudgetRule:
        return self._from_file.get(serial) or self._book.rules[serial]

    def _apply_rules(self, now: int) -> None:
        book, known = self._book, self._caller_labels()
        waited_for = [n for n in book.unopened if n in self._from_file and not self._from_file[n].shadow]
        self.counting = self.counting or any(labels.may_match(book.rules[serial], known) for serial in waited_for)
        for serial in book.index.candidates(known):
            rule = self._rule(serial)
            if serial in book.unopened or not labels.may_match(rule, known):
                continue
            start = 0
            if rule.period:
                _, start, end = rule.period.around(now)
                self.start, self.end = max(self.start, start), min(self.end, end)
            if rule.per == "user":
                self._per_user += (shared_meter(rule, serial, "", start),)
            elif rule.per in PER_CALL:
                self._per_run += (serial,)
            else:
                values = labels.budgets_of(rule, known)
                self._meters += tuple([shared_meter(rule, serial, value, start) for value in values])

    def bind(self, txn: Transaction) -> None:
        """Take hold of the records, which the cache then keeps until it releases the plan."""
        client, target, records = self.client, self.target, txn.records
        txn.keep(self.steady_keys)
        self.hold.owner = txn.node
        self.gates = Limits.of(txn, self._gates)
        self.breakers: Breakers = records[self.breakers_key]
        self.shared: Breakers = records[keys.breakers(target.provider)]
        self.conduct: Conduct = records[keys.conduct(client.id)]
        self._held = self.binding = self._shadowed = tuple[Stake, ...]()
        self._bounds: tuple[Bound, ...] = ()
        for meter in self._meters:
            stake, bounds = txn.limits.get(meter) or _bind(txn, meter)
            self._held += (stake,)
            if meter.limit is not None and meter.shadow:
                self._shadowed += (stake,)
            elif meter.limit is not None:
                self.binding += (stake,)
                self._bounds += bounds
        self.bound = True

    def release(self) -> None:
        self.bound = False
        del self.gates, self.breakers, self.shared, self.conduct, self._held, self.binding, self._shadowed, self._bounds

    def stakes(self, txn: Transaction, run: Run, user: str, now: int) -> Stakes:
        own = lineage_of(txn, self.run_terms, run)
        if self.free:
            stopped = tuple([stake for stake in own.stakes if stake[1].stopped])
            return Stakes(self, NO_LINEAGE, held=(), keys=(), bounds=bounds_of(*stopped), shadowed=(), added=stopped)
        stakes = Stakes(
            plan=self,
            run=own,
            held=own.stakes + self._held,
            keys=own.keys + self.hold.accounts,
            bounds=own.bounds + self._bounds,
            shadowed=self._shadowed,
        )
        if user:
            for each in self._per_user:
                key = each.key + keys.of_team(user, self.hold.team)
                stakes.add(txn, Meter(key, "user", user, each.limit, each.resets_at, each.rule, each.shadow))
        if self._per_run or self._book.names_runs or user in self._book.by_user:
            for meter in self.run_meters(own.keys, user, bool(run.task), now):
                stakes.add(txn, meter)
        return stakes

    def run_meters(self, accounts: Sequence[str], user: str, has_task: bool, now: int) -> list[Meter]:
        """Those of rules that are kept for each pipeline or task, or that name a user, pipeline or task."""
        book, serials = self._book, self._per_run
        found = set(book.by_user.get(user, ()))
        for key in accounts if book.names_runs else ():
            found.update(book.index.filed.get((keys.kind(key), keys.parts(key)[0]), ()))
        if not (serials := serials + tuple(found - book.unopened)):
            return []
        known = self._caller_labels() | labels.run_labels(self.client.team, user, accounts, has_task)
        rules = [(serial, self._rule(serial)) for serial in serials]
        return [rule.meter(n, value, now) for n, rule in rules for value in labels.budgets_of(rule, known)]

    def keys_for(self, txn: Transaction, run: Run, user: str, now: int) -> list[str]:
        """Those of its call's records that may not be cached."""
        found = [] if (self.run_terms, run) in txn.lineages else runs.named_keys(self.hold.team, run)
        if not self.bound:
            found += self.steady_keys
        for each in self._per_user if user else ():
            if (key := each.key + keys.of_team(user, self.hold.team)) not in txn.records:
                found.append(key)
                txn.kept.add(key)  # users come back, as runs do not
        if self._per_run or self._book.names_runs or user in self._book.by_user:
            named = runs.named_keys(self.hold.team, run)
            found += [meter.key for meter in self.run_meters(named, user, True, now) if meter.key]
        return found


@lru_cache(maxsize=1024)
def _keys_of(gates: tuple[Gate, ...]) -> tuple[str, ...]:
    """One copy for all plans."""
    return tuple([gate.key for gate in gates])


def _bind(txn: Transaction, meter: Meter) -> tuple[Stake, tuple[Bound, ...]]:
    """Once for all plans."""
    stake = (meter, txn.records[meter.key])
    bound = txn.limits[meter] = (stake, bounds_of(stake))
    return bound


@lru_cache(maxsize=1024)
def unrouted(model: str) -> Target:
    """For spend that goes to no provider that Airlock knows."""
    return Target(provider="", model=model, calendar=Calendar())


def _paused(book: Rulebook, client: Client) -> tuple[str, str] | None:
    callers = [("team", client.team), *[("client", identity) for identity, _ in client.identities]]
    return next((caller for caller in callers if keys.pause(*caller) in book.paused), None)


def _look_up(
    book: Rulebook, client: Client, target: Target, model: str, tags: tuple[str, ...] | None, now: int
) -> Plan:
    plan: Plan | None = book.plans.get(key := (client, target, model, tags))
    if plan is None or not plan.start <= now < plan.end:
        if len(book.plans) >= PLANS_KEPT:
            book.plans.clear()
            book.bound.clear()
        plan = book.plans[key] = Plan(book, client, target, model, tags, now)
    return plan


def plan_for(
    txn: Transaction, client: Client, target: Target, model: str, tags: tuple[str, ...] | None, now: int
) -> Plan:
    plan = _look_up(book := rulebook.current(txn), client, target, model, tags, now)
    if not plan.bound:
        plan.bind(txn)
        book.bound[client, target, model, tags] = plan
    return plan


def stakes_for(txn: Transaction, call: Call, target: Target, now: int) -> Stakes:
    plan = plan_for(txn, call.client, target, call.model, None if call.free else call.tags, now)
    return plan.stakes(txn, call.run, call.user, now)


def keys_for(txn: Transaction, call: Call, now: int) -> list[str]:
    """The records that admission is likely to need, so that a batch can load them at once. Reads none itself."""
    book, tags = txn.rulebook or rulebook.last_known(txn), None if call.free else call.tags
    found: list[str] = []
    if call.id <= txn.used or not call.id.startswith(txn.node):  # any other is known to be new
        found += (keys.hold(call.id), keys.estimate(call.id))
    for candidate in call.candidates:
        plan = _look_up(book, call.client, candidate.target, call.model, tags, now)
        found += plan.keys_for(txn, call.run, call.user, now)
        if plan.undeclared:
            txn.undeclared.update(plan.undeclared)
    return found

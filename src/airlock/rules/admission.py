"""One step that takes every budget, rate, slot and probe that a call needs, or none of them.

For each candidate in turn: is it blocked, is there money, is there room in the rate limits, and is it this call's turn?
Nothing is written until all four say yes.
"""

from typing import Protocol

from msgspec import Struct

from airlock.money import MAX_CHARGE
from airlock.rules import alerts, breaker, budgets, fitting, keys, threat, wording
from airlock.rules.budgets import UNLIMITED
from airlock.rules.calls import Call, Candidate, Grant, Refusal, Run, Short, Wait
from airlock.rules.plans import Stakes, plan_for, stakes_for, unrouted
from airlock.rules.policy import Client, Target
from airlock.rules.transaction import Transaction

Answer = Grant | Wait | Short | Refusal


class Waiters(Protocol):
    def have_claim(self, key: str, tokens: int) -> bool:
        """Whether others have a better claim on this limit than the call that is being decided."""

    def rivals(self, key: str) -> int:
        """How many others wait in this line for money."""


class Turn(Struct, frozen=True, gc=False):
    """Where the call that is being decided stands in the queue."""

    waited: int = 0
    others: Waiters | None = None
    line: str = ""  # the one that it leads


class Terms(Struct, gc=False):
    """What a call would go with."""

    need: int
    cap: int
    cap_is_ours: bool = False
    money: tuple[int, int] | None = None  # the budgets' margins before it, if any has a limit
    least: int = 0
    shadow: str | None = None
    wait: Wait | None = None
    input_tokens: int = 0
    output_tokens: int = 0


ALONE = Turn()


def admit(txn: Transaction, call: Call, now: int, turn: Turn = ALONE) -> Answer:
    if txn.records.get(keys.HOLDS + call.id) or txn.records.get(keys.ESTIMATES + call.id):
        return Refusal("request", "repeated_id", f"The call '{call.id}' was already admitted. Give each its own id.")
    answers: list[Wait | Short | Refusal] = []
    for candidate in call.candidates:
        answer = _try_candidate(txn, call, candidate, now, turn)
        if isinstance(answer, Grant):
            answer.candidate = len(answers)
            return answer
        answers.append(answer)
    if waits := [answer for answer in answers if isinstance(answer, Wait)]:
        return _soonest(waits, turn.line)
    for index, answer in enumerate(answers):
        if isinstance(answer, Short):
            return Short(free=answer.free, candidate=index, room=answer.room)
    return _mildest([answer for answer in answers if isinstance(answer, Refusal)])


def review(txn: Transaction, call: Call, now: int) -> Refusal | None:
    """For a call that waits: the refusal that a pause, a stop or its budgets now make certain."""
    refusals = []
    for candidate in call.candidates:
        answer = _afford(txn, call, candidate, stakes_for(txn, call, candidate.target, now), now, ALONE)
        if not isinstance(answer, Refusal):
            return None
        refusals.append(answer)
    return _mildest(refusals)


def fits_now(
    txn: Transaction,
    client: Client,
    run: Run,
    nanos: int,
    now: int,
    user: str = "",
    tags: tuple[str, ...] = (),
    target: Target | None = None,
) -> bool:
    """Changes nothing."""
    target = target or unrouted("")
    plan = plan_for(txn, client, target, target.model, tags, now)
    stakes = plan.stakes(txn, run, user, now)
    if plan.paused or not nanos:
        return not (plan.paused or any(account.stopped for _, account in stakes.binding))
    return not plan.counting and nanos <= budgets.margins(stakes.bounds)[0]


def _mildest(refusals: list[Refusal]) -> Refusal:
    return min(refusals, key=lambda refusal: float("inf") if refusal.wait is None else refusal.wait)


def _soonest(waits: list[Wait], line: str) -> Wait:
    first = next((wait for wait in waits if wait.key == line), waits[0])
    others = [wait for wait in waits if wait.key != first.key]
    if not others:
        return first
    spacings = [wait.spacing for wait in (first, *others)]
    return Wait(
        key=first.key,
        limit=first.limit,
        owner=first.owner,
        ready_in=min((wait.ready_in for wait in waits if wait.ready_in is not None), default=None),
        at_least=min(wait.at_least for wait in waits),
        spacing=int(1 / sum(1 / spacing for spacing in spacings)) if all(spacings) else 0,
        alternatives=tuple(wait.key for wait in others),
        spare=first.spare,
        leeway=first.leeway,
    )


def _try_candidate(txn: Transaction, call: Call, candidate: Candidate, now: int, turn: Turn) -> Answer:
    stakes = stakes_for(txn, call, candidate.target, now)
    if refusal := _blocked(call.client, stakes, now):
        return refusal
    terms = _afford(txn, call, candidate, stakes, now, turn)
    if not isinstance(terms, Terms):
        return terms
    if delay := _pace(call, candidate, stakes, terms, now, turn.line):
        return delay
    if turn.others and (wait := _behind(turn.others, stakes, terms)):
        return wait
    return _take(txn, call, candidate, stakes, terms, now)


def _blocked(client: Client, stakes: Stakes, now: int) -> Refusal | None:
    plan = stakes.plan
    if plan.paused:  # that refusal comes first, because it stops an agent
        return None
    if now < plan.conduct.until and client.threat:
        return threat.check(plan.conduct, now)
    if stakes.run.refusal:
        return stakes.run.refusal
    if plan.breakers.tick and (refusal := breaker.check(plan.breakers, client, plan.target, now)):
        return refusal
    return breaker.check_operator(plan.shared, plan.target, now) if plan.shared is not plan.breakers else None


def _afford(
    txn: Transaction, call: Call, candidate: Candidate, stakes: Stakes, now: int, turn: Turn
) -> Terms | Wait | Short | Refusal:
    policy, plan = call.client.policy, stakes.plan
    asked = policy.default_output_tokens if candidate.cap is None else candidate.cap
    need = budgets.cost(candidate, asked)
    if plan.paused:
        spent = next((account.spent for m, account in stakes.held if (m.scope, m.id) == plan.paused), 0)
        return wording.paused(call.client, *plan.paused, spent, need)
    if plan.counting and not policy.shadow:
        return Wait(keys.EDITION, "counting", "")
    terms = Terms(need, asked)
    if policy.shadow or stakes.shadowed:
        terms.shadow = _shadow(call, candidate, stakes, asked)
    free, _ = margins = budgets.margins(stakes.bounds)
    if free == UNLIMITED:
        return terms
    terms.money, terms.least = margins, need
    if asked > policy.min_output_tokens:
        terms.least = budgets.least_cost(candidate, policy)
    terms.cap_is_ours = candidate.cap is None and candidate.per_million > 0 and not policy.shadow
    rivals = turn.others.rivals(turn.line) if turn.line and turn.others and not call.loose else 0
    if need * (rivals + 1) <= free and candidate.fixed is not None:
        return terms
    return _squeeze(txn, call, candidate, stakes, terms, now, turn.waited, rivals)


def _squeeze(
    txn: Transaction,
    call: Call,
    candidate: Candidate,
    stakes: Stakes,
    terms: Terms,
    now: int,
    waited: int,
    rivals: int,
) -> Terms | Short | Refusal:
    """The worst case does not fit what is free, or would leave too little for those who wait behind it."""
    client, asked, balances = call.client, terms.cap, budgets.balances_of(stakes.binding)
    if stopped := budgets.out_of_room(balances, 0):
        return wording.over_budget(stopped, client, candidate, asked, txn.audience, now)
    if client.policy.shadow or (candidate.fixed == 0 and not terms.need):
        return terms
    if candidate.fixed is None:
        return wording.unpriced(candidate.target.model, txn.audience)
    tightest, room = min(balances, key=lambda balance: balance.free), min(balance.room for balance in balances)
    if call.loose and room > 0:
        return Short(free=max(tightest.free, 0), room=room)
    largest = fitting.largest_answer(txn.records[stakes.plan.answers], now)
    least = fitting.least_cap(candidate, asked, client.policy, largest)
    if short := budgets.out_of_room(balances, need := budgets.cost(candidate, least)):
        for balance in balances:
            if need > balance.room:
                alerts.refused(txn, balance, need, client, now)
        return wording.over_budget(short, client, candidate, least, txn.audience, now)
    if (cap := fitting.fit(balances, candidate, asked, least, largest, waited, rivals)) is not None and cap < asked:
        terms.cap, terms.cap_is_ours = cap, True
        terms.least = need * 5 // 4  # the next turn of a conversation is longer
    elif terms.need > tightest.free:
        patience = fitting.PATIENCE - waited if terms.need > room and waited < fitting.PATIENCE else None
        terms.wait = Wait(tightest.meter.key, "budget_holds", wording.describe_to(client, tightest.meter), patience)
        terms.wait.gives_way = min(terms.need, room) > tightest.room - tightest.account.detached
    return terms


def _shadow(call: Call, candidate: Candidate, stakes: Stakes, asked: int) -> str:
    """The scope that would have refused the call if it were enforced, or ""."""
    policy = call.client.policy
    balances = budgets.balances_of(stakes.shadowed + stakes.binding if policy.shadow else stakes.shadowed)
    if balances and candidate.fixed is None:
        return "unpriced"
    short = budgets.out_of_room(balances, budgets.cost(candidate, fitting.least_cap(candidate, asked, policy, 0)))
    return short.meter.scope if short else ""


def _pace(call: Call, candidate: Candidate, stakes: Stakes, terms: Terms, now: int, line: str) -> Wait | Refusal | None:
    """Settles what the call counts against token limits. Returns the longest of its waits, that for money included."""
    plan = stakes.plan
    gates, policy, least_out = plan.gates, call.client.policy, 0
    for gate in gates:
        gate.update(now)
    if plan.target.counts_cap and terms.cap_is_ours:
        terms.cap = fitting.fit_token_limits(terms.cap, candidate, gates, policy)
        terms.output_tokens = terms.cap * candidate.choices
    elif plan.target.counts_cap and candidate.cap_is_sent:
        terms.output_tokens = terms.cap * candidate.choices
        least_out = 0 if terms.wait else terms.output_tokens
    elif gates:
        terms.output_tokens = min(terms.cap, gates[-1].pace.mean_output)
    terms.input_tokens = candidate.input_tokens

    waits = [terms.wait] if terms.wait else []
    for gate in gates:
        if gate.tokens and (never := gate.never(candidate.least_input_tokens, least_out, now)):
            return never
        if wait := gate.check(terms.input_tokens, terms.output_tokens, now, call.max_wait > 0):
            waits.append(wait)
    if policy.pipeline_parallel and call.run.pipeline and not call.free:
        pipeline, account = stakes.run.stakes[0]
        if account.open >= policy.pipeline_parallel:
            waits.append(Wait(pipeline.key, "per_pipeline_max_parallel", wording.describe(pipeline)))
    if not waits:
        return None
    longest = max(waits, key=lambda wait: (wait.key == line, wait.ready_in or 0))
    longest.at_least = max(wait.at_least for wait in waits)
    return longest


def _behind(others: Waiters, stakes: Stakes, terms: Terms) -> Wait | None:
    """Capacity that has just appeared belongs to those who were waiting for it."""
    for gate in stakes.plan.gates:
        if others.have_claim(gate.gate.key, terms.input_tokens + terms.output_tokens):
            return Wait(gate.gate.key, "", gate.owner, ready_in=0, spacing=gate.interval)
    for meter, _ in stakes.held if terms.need else stakes.run.stakes:
        if others.have_claim(meter.key, terms.need):
            return Wait(meter.key, "", wording.describe_to(stakes.plan.client, meter), ready_in=0)
    return None


def _take(txn: Transaction, call: Call, candidate: Candidate, stakes: Stakes, terms: Terms, now: int) -> Grant:
    plan = stakes.plan
    need = budgets.cost(candidate, terms.cap) if terms.cap_is_ours else terms.need
    txn.records[key := keys.HOLDS + call.id] = hold = stakes.hold(call, now)
    hold.nanos = need if need < MAX_CHARGE else MAX_CHARGE
    hold.least = terms.least if terms.least < MAX_CHARGE else MAX_CHARGE
    hold.input_tokens, hold.output_tokens, hold.shadow = terms.input_tokens, terms.output_tokens, terms.shadow
    hold.cap, hold.cap_is_ours = terms.cap if candidate.per_million else 0, terms.cap_is_ours
    stakes.take(txn, hold.nanos, 1)
    txn.changed.update((key,), hold.paces)
    if hold.tick and not call.free and breaker.take_probes(plan.breakers, call.client, hold.model, call.id, now):
        txn.changed.add(plan.breakers_key)
    money = terms.money and (terms.money[0] - need if terms.money[0] > need else 0, terms.money[1])
    grant = Grant(hold, terms.cap if terms.cap_is_ours else None, money)
    for gate in plan.gates:
        gate.take(grant, 1, terms.input_tokens, terms.output_tokens, now)
    return grant

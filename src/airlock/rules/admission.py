"""One step that takes every budget, rate, slot and probe that a call needs, or none of them."""

from collections.abc import Container

from airlock.money import MAX_CHARGE
from airlock.rules import breaker, budgets, threat
from airlock.rules.book import Book
from airlock.rules.budgets import Balance
from airlock.rules.calls import Call, Grant, Offer, Refusal, Wait
from airlock.rules.pacing import Limits
from airlock.rules.policy import Client, Meter, Policy, Target
from airlock.rules.records import Account, Hold, Standing

SMALLEST_INJECTED_CAP = 16


def keys_for(call: Call, now: int) -> list[str]:
    """The records that admission is likely to read, so that a batch can load them at once."""
    client = call.client
    keys = budgets.run_keys(client.team, call.run)
    keys.append(threat.conduct_key(client.id))
    owners: list[Client | Target] = [client, *(offer.target for offer in call.offers)]
    for owner in owners:
        keys += [meter.key for meter in owner.calendar.at(now)]
        keys += [gate.key for gate in owner.gates]
    keys += [breaker.standing_key(offer.target.provider) for offer in call.offers]
    return keys


def admit(
    book: Book, call: Call, now: int, waited: int = 0, ahead: Container[str] = (), own: str = ""
) -> Grant | Wait | Refusal:
    """Try each offer in order. `ahead` holds the keys that others wait for; `own` is the line this call leads."""
    client = call.client
    if client.threat and (backoff := threat.check(book.records[threat.conduct_key(client.id)], now)):
        return backoff
    meters = budgets.run_meters(book, client, call.run)
    if refusal := budgets.check_run(client, call.run, meters):
        return refusal
    meters += client.calendar.at(now)

    waits, refusals = [], []
    for index in range(len(call.offers)):
        answer = _try_offer(book, call, index, meters, now, waited, ahead, own)
        if isinstance(answer, Grant):
            return answer
        if isinstance(answer, Wait):
            waits.append(answer)
        else:
            refusals.append(answer)
    if waits:
        return _soonest(waits, own)
    return min(refusals, key=lambda refusal: float("inf") if refusal.wait is None else refusal.wait)


def _soonest(waits: list[Wait], own: str) -> Wait:
    first = next((wait for wait in waits if wait.key == own), waits[0])
    others = [wait for wait in waits if wait.key != first.key]
    if not others:
        return first
    spacings = [wait.spacing for wait in (first, *others)]
    return Wait(
        first.key,
        first.limit,
        first.owner,
        min((wait.ready_in for wait in waits if wait.ready_in is not None), default=None),
        min(wait.at_least for wait in waits),
        int(1 / sum(1 / spacing for spacing in spacings)) if all(spacings) else 0,
        tuple(wait.key for wait in others),
    )


def _try_offer(
    book: Book, call: Call, index: int, meters: list[Meter], now: int, waited: int, ahead: Container[str], own: str
) -> Grant | Wait | Refusal:
    client, offer, records = call.client, call.offers[index], book.records
    policy, target = client.policy, offer.target
    standing: Standing = records[breaker.standing_key(target.provider)]
    if standing.tick and (blocked := breaker.check(standing, client, target, now)):
        return blocked

    meters = [*meters, *target.calendar.at(now)]
    balances = budgets.balances_of(book, meters, client, call.run)
    enforced = [balance for balance in balances if balance[1].stopped] if policy.shadow else balances
    if offer.fixed is None and enforced:
        return _unpriced(target.model)

    gates = [Limits(gate, records[gate.key], now) for gate in (*client.gates, *target.gates)]
    asked = policy.default_output_tokens if offer.cap is None else offer.cap
    cap = budgets.fit(enforced, offer, asked, policy, waited, now)
    if isinstance(cap, Refusal):
        if (short := budgets.out_of_room(enforced, round(cap.details["needed_usd"] * 1e9))) and short[1].spent:
            budgets.announce(book, short[0].key, 1.0, policy.alert_at)
        return cap
    waits = []
    if isinstance(cap, Wait):
        waits.append(cap)
        cap = asked
    sets_cap = cap < asked or (offer.cap is None and bool(enforced and offer.per_million))
    if sets_cap and target.counts_cap:
        cap = _fit_token_limits(cap, offer, gates, policy)

    tokens_in, tokens_out, least_out = offer.input_tokens, 0, 0
    if target.counts_cap and (sets_cap or offer.cap_is_sent):
        tokens_out = least_out = cap * offer.choices
    elif gates:
        tokens_out = min(cap, gates[-1].pace.mean_output)
    for gate in gates:
        if never := gate.never(offer.least_input_tokens, 0 if sets_cap else least_out):
            return never
        if wait := gate.check(tokens_in, tokens_out, now, call.max_wait > 0):
            waits.append(wait)
    if policy.pipeline_parallel and call.run.pipeline and records[meters[0].key].open >= policy.pipeline_parallel:
        waits.append(Wait(meters[0].key, "per_pipeline_max_parallel", budgets.describe(meters[0])))
    if waits:
        wait = max(waits, key=lambda wait: (wait.key == own, wait.ready_in or 0))
        wait.at_least = max(wait.at_least for wait in waits)
        return wait
    if ahead and (wait := _behind(ahead, meters, gates)):
        return wait

    hold = Hold(
        call.id,
        now,
        client.calendar.day(now),
        client.team,
        client.id,
        call.run.pipeline,
        call.run.task,
        target.provider,
        target.model,
        min(budgets.cost(offer, cap), MAX_CHARGE),
        tuple([meter.key for meter in meters]),
        tuple([gate.gate.key for gate in gates]),
        tokens_in,
        tokens_out,
        standing.tick,
        _shadow(balances, offer, asked, policy.min_output_tokens) if policy.shadow else None,
    )
    if standing.tick and breaker.take_probes(standing, client, target.model, call.id, now):
        book.changed.add(breaker.standing_key(target.provider))
    grant = _take(book, hold, meters, balances, gates, now)
    grant.offer, grant.cap = index, cap if sets_cap else None
    return grant


def _unpriced(model: str) -> Refusal:
    return Refusal(
        "request",
        "model_not_priced",
        f"Airlock knows no price for '{model}' or a model that the request names, so it cannot hold this call to a "
        "budget. Set input_cost_per_token and output_cost_per_token under its model_info (0 if it is free).",
    )


def _fit_token_limits(cap: int, offer: Offer, gates: list[Limits], policy: Policy) -> int:
    """A cap of Airlock's making takes at most half of what a token limit has free, so that other calls can run. It
    stays useful, though, unless that would put the call above the limit itself."""
    for gate in gates:
        for alone, free in gate.output_room(offer):
            cap = min(cap, max(free // 2, min(alone, policy.min_output_tokens), offer.least_cap, SMALLEST_INJECTED_CAP))
    return cap


def _behind(ahead: Container[str], meters: list[Meter], gates: list[Limits]) -> Wait | None:
    """Capacity that has just appeared belongs to those who were waiting for it."""
    for gate in gates:
        if gate.gate.key in ahead:
            return Wait(gate.gate.key, "", gate.owner, 0, 0, gate.interval)
    return next((Wait(meter.key, "", budgets.describe(meter), 0) for meter in meters if meter.key in ahead), None)


def _shadow(balances: list[Balance], offer: Offer, cap: int, min_output_tokens: int) -> str:
    if offer.fixed is None and balances:
        return "unpriced"
    short = budgets.out_of_room(balances, budgets.cost(offer, min(cap, max(min_output_tokens, offer.least_cap))))
    return short[0].scope if short else ""


def _take(book: Book, hold: Hold, meters: list[Meter], balances: list[Balance], gates: list[Limits], now: int) -> Grant:
    records = book.records
    for meter in meters:
        account: Account = records[meter.key]
        account.held += hold.nanos
        account.open += 1
        account.limit = meter.limit
    book.put("hold\t" + hold.call, hold)
    book.changed.update(hold.accounts, hold.paces)

    grant = Grant(hold, 0, None, None, None, None, None, None)
    for meter, account, limit in balances:
        free = limit - account.spent - (account.held if meter.key else hold.nanos)
        headroom = limit * budgets.NEAR_LIMIT_PERCENT // 100 - account.spent
        if grant.remaining is None or free < grant.remaining:
            grant.remaining = free
        if grant.headroom is None or headroom < grant.headroom:
            grant.headroom = headroom
    for gate in gates:
        gate.take(hold.input_tokens, hold.output_tokens, now)
        if gate.rpm and (grant.requests is None or gate.rpm < grant.requests[0]):
            grant.requests = gate.requests_left(now)
        if gate.tokens:
            left = gate.tokens_left(now)
            if grant.tokens is None or left[1] < grant.tokens[1]:
                grant.tokens = left
        if gate.gate.learns:
            grant.mark = (gate.pace.calls, gate.pace.sent_input, gate.pace.sent_output)
            grant.ramping = not gate.pace.heard
    return grant

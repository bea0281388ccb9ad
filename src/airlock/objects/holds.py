"""Takes all the holds that one request needs, or none, and gives them to the store in the same transaction.

So there is no moment at which the provider could have the work, and only a process's lease the money.
"""

import asyncio
import time
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from msgspec.structs import replace

from airlock.engine.operations import Declare
from airlock.errors import AirlockError
from airlock.gateway import refusals
from airlock.money import show, to_usd
from airlock.objects.visit import Visit
from airlock.rules import admission, budgets, plans, settlement, wording
from airlock.rules.budgets import Balance
from airlock.rules.calls import Call, Candidate, Grant, Refusal, Wait
from airlock.rules.periods import SECOND
from airlock.rules.policy import Client, Target
from airlock.rules.records import Hold
from airlock.rules.transaction import Transaction

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0


class Need(NamedTuple):
    name: str  # the model's, as budget rules know it
    target: Target
    nanos: int | None  # None: it has no price
    user: str = ""


class Declined(AirlockError):
    def __init__(self, refusal: Refusal, free: int | None = None, for_now: bool = False) -> None:
        """`free` is what the tightest budget could have held."""
        super().__init__(refusal.message)
        self.refusal, self.free, self.for_now = refusal, free, for_now


@lru_cache(maxsize=256)
def _as_bystander(client: Client) -> Client:
    """That a provider takes a batch says nothing of whether it would take a call."""
    return replace(client, breaker=replace(client.breaker, bystander=True))


def _call(visit: Visit, call_id: str, need: Need, free: bool = False) -> Call:
    envelope = visit.envelope
    return Call(
        id=call_id,
        client=_as_bystander(visit.client),
        run=envelope.run,
        model=need.name,
        candidates=[Candidate(target=need.target, fixed=need.nanos)],
        priority=envelope.priority,
        max_wait=envelope.max_wait,
        user=visit.event.user or need.user,
        tags=envelope.tags,
        free=free,
    )


def _balances(txn: Transaction, call: Call, now: int) -> list[Balance]:
    txn.fetch(plans.keys_for(txn, call, now))
    return budgets.balances_of(plans.stakes_for(txn, call, call.candidates[0].target, now).binding)


def _declined(txn: Transaction, call: Call, answer: object, free: dict[str, int], now: int) -> Declined:
    least = max(0, min(free.values())) if free else None
    if isinstance(answer, Refusal):
        return Declined(answer, least)
    assert isinstance(answer, Wait)
    if answer.limit != "budget_holds":
        message = f"Airlock could not admit this in time, because of a limit of {answer.owner or 'a new budget rule'}."
        return Declined(Refusal("admission", "wait_too_long", message, SECOND, {"limit": answer.limit}), for_now=True)
    tightest = next(one for one in _balances(txn, call, now) if one.meter.key == answer.key)
    facts = wording.over_budget(tightest, call.client, call.candidates[0], 0, txn.audience, now).details
    left = max(0, free[answer.key])
    message = f"The budget of {answer.owner} has {show(left)} free. The rest is spent, or held for work under way."
    refusal = Refusal("budget", "insufficient_quota", message, None, facts | {"remaining_usd": to_usd(left)})
    return Declined(refusal, least, for_now=not answer.gives_way)


def _take(
    calls: list[Call], lasts: int, then: Callable[[Transaction, list[Hold]], None], txn: Transaction, now: int
) -> Declined | None:
    free = {one.meter.key: one.free for call in calls for one in _balances(txn, call, now)}
    holds: list[Hold] = []
    for call in calls:
        if not isinstance(answer := admission.admit(txn, call, now), Grant):
            if holds:
                raise _declined(txn, call, answer, free, now)  # which rolls those back
            return _declined(txn, call, answer, free, now)
        if lasts:
            settlement.detach(txn, call.id, call.client.breaker, now + lasts, now)
        holds.append(answer.hold)
    then(txn, holds)
    return None


async def take(visit: Visit, needs: list[Need], lasts: int, then: Callable[[Transaction, list[Hold]], None]) -> None:
    """It waits for money that calls in flight hold, but not for what may be held for hours. Raises Declined.

    With `lasts` of 0 they stay this process's, for a request that is settled as it ends."""
    services, event = visit.services, visit.event
    ids = [event.id, *(services.engine.new_id() for _ in needs[1:])]
    calls = [_call(visit, call_id, need) for call_id, need in zip(ids, needs, strict=True)]
    event.name, event.provider, event.model = needs[0].name, needs[0].target.provider, needs[0].target.model
    await services.engine.submit(Declare(visit.client), services.loop)
    deadline, pause = time.monotonic() + visit.envelope.max_wait / SECOND, FIRST_PAUSE
    while not services.closing:
        if visit.exchange.gone:
            raise ConnectionResetError("the client left")
        try:
            declined = await services.engine.ask(partial(_take, calls, lasts, then))
        except Declined as raised:
            declined = raised
        if declined is None:
            return
        if not declined.for_now or time.monotonic() + pause > deadline:
            raise declined
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE)
    raise Declined(refusals.SHUTTING_DOWN)


async def check_not_stopped(visit: Visit) -> None:
    """A caller that is paused or stopped makes nothing new. It can still read, cancel and delete."""
    call = _call(visit, visit.event.id, Need("", plans.unrouted(""), 0), free=True)
    if refusal := await visit.services.engine.ask(lambda txn, now: admission.review(txn, call, now)):
        raise Declined(refusal)

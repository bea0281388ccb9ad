"""Whether a call's worst case fits every budget that it touches.

*Room* is a limit less what is spent; *free* is room less what other calls hold. Only a lack of room refuses a call.
A lack of free money makes it wait, since holds mostly come back.
"""

from collections.abc import Iterable
from typing import NamedTuple

from airlock.money import MAX_CHARGE
from airlock.rules.calls import Candidate
from airlock.rules.policy import Meter, Policy
from airlock.rules.records import Account
from airlock.rules.runs import Stake, tighter

NEAR_LIMIT = 5  # a budget is near its limit when a fifth is left
UNLIMITED = 2**100


Bound = tuple[Account, int, int]  # with its limit in force, and the spend at which it is near that


class Balance(NamedTuple):
    meter: Meter
    account: Account
    limit: int  # in force

    @property
    def room(self) -> int:
        return self.limit - self.account.spent

    @property
    def free(self) -> int:
        return self.limit - self.account.spent - self.account.held


def limit_of(configured: int | None, account: Account) -> int | None:
    """The figure that blocks calls, and the one that the operator is shown."""
    if account.stopped:
        return 0
    if account.cap is not None:
        configured = tighter(configured, account.cap)
    return configured if configured is None else configured + account.topped_up


def rearm(account: Account) -> None:
    """Its limit or spend has been changed. Thresholds that are no longer passed will be news again."""
    if account.alerted and (limit := limit_of(account.limit, account)):
        account.alerted = min(account.alerted, account.spent / limit)


def bounds_of(*stakes: Stake) -> tuple[Bound, ...]:
    found: tuple[Bound, ...] = ()
    for meter, account in stakes:
        if (limit := limit_of(meter.limit, account)) is not None:
            found += ((account, limit or -1, limit - limit // NEAR_LIMIT),)
    return found


def balances_of(stakes: Iterable[Stake]) -> list[Balance]:
    """The budgets that have a limit."""
    return [Balance(m, account, limit) for m, account in stakes if (limit := limit_of(m.limit, account)) is not None]


def margins(bounds: Iterable[Bound]) -> tuple[int, int]:
    """The least that any budget has free, below 0 if one is frozen; and the least before one is near its limit."""
    free = headroom = UNLIMITED
    for account, limit, near in bounds:
        if limit - account.spent - account.held < free:
            free = limit - account.spent - account.held
        if near - account.spent < headroom:
            headroom = near - account.spent
    return free, headroom


def cost(candidate: Candidate, cap: int) -> int:
    return (candidate.fixed or 0) - (-cap * candidate.per_million // 1_000_000)


def least_cost(candidate: Candidate, policy: Policy) -> int:
    """With the lowest output cap that it could ever be given."""
    return min(MAX_CHARGE, cost(candidate, max(policy.min_output_on_evidence, candidate.least_cap)))


def affordable(candidate: Candidate, nanos: int) -> int:
    """The largest output cap that this much pays for."""
    return (nanos - (candidate.fixed or 0)) * 1_000_000 // candidate.per_million


def out_of_room(balances: list[Balance], need: int) -> Balance | None:
    """Of the budgets that cannot pay `need` however long the call waits, the one that resets last."""
    short = [one for one in balances if one.account.stopped or (need and need > one.room)]
    return max(short, key=lambda b: (b.account.stopped, b.meter.resets_at or float("inf"), -b.room), default=None)

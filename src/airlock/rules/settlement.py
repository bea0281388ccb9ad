"""A hold ends once: as its real cost, or, when that is in doubt, as an estimate that may be corrected once."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from airlock.rules import alerts, breaker, budgets, fitting, history, keys, pacing, plans
from airlock.rules.calls import Outcome, Run, Verdict
from airlock.rules.ledger import entry_for
from airlock.rules.policy import BreakerRule, Client
from airlock.rules.records import STORE, Account, Breakers, Estimate, Hold, Note
from airlock.rules.transaction import Transaction

Ended = list[tuple[Hold, Outcome]]  # calls that were admitted at one moment

IN_DOUBT = Outcome(Verdict.UNKNOWN, known=False, counted=None, running=True)
NEVER_SENT = Outcome(Verdict.UNKNOWN)
_ACCEPTED = Outcome(Verdict.OK, counted=None)
_NEAR_LIMIT = 1 - 1 / budgets.NEAR_LIMIT


def keys_for(hold: Hold) -> tuple[str, ...]:
    others = (keys.breakers(hold.provider, hold.account), keys.answers(hold.client, hold.model))
    return (keys.hold(hold.call), *others, *hold.accounts, *hold.paces)


def settle(
    txn: Transaction, call: str, outcome: Outcome, rule: BreakerRule, alert_at: tuple[float, ...], now: int
) -> int:
    """Returns the cooldown that the call's client faces if it struck."""
    hold: Hold | None = txn.records[keys.hold(call)]
    if hold is None:
        if outcome.known:  # the hold lapsed first and was charged; usage puts that right
            correct_attempt(txn, call, outcome, alert_at)
        return 0
    txn.put(keys.hold(call), None)
    if hold.owner != STORE:
        _charge(txn, [(hold, outcome)], 1, alert_at)
        fitting.note_answers(txn, [(hold, outcome)], now)
        return _leave(txn, hold, outcome, rule, now)
    _charge(txn, [(hold, outcome)], 0, alert_at)
    for key in hold.accounts:
        txn.edit(key).detached -= hold.nanos
    txn.put(keys.expiry(hold.expires_at, call), None)
    return 0


def settle_all(txn: Transaction, endings: list[tuple[str, Outcome, Client]], now: int) -> dict[str, int]:
    """As `settle` for each, with one pass over the accounts for all calls that share them, and one over the gates for
    all that passed them together. Returns the cooldowns of those that struck."""
    records, changed, cooldowns = txn.records, txn.changed, dict[str, int]()
    groups: dict[tuple[Any, ...], Ended] = defaultdict(list)
    apart = []
    for call, outcome, client in endings:
        hold: Hold | None = records[key := keys.HOLDS + call]
        if hold is None or hold.shadow is not None or hold.owner == STORE:
            apart.append((call, outcome, client))
            continue
        records[key] = None
        changed.add(key)
        groups[client, hold.at, hold.accounts, hold.paces, hold.provider, hold.account, hold.model].append(
            (hold, outcome)
        )
    passed: dict[tuple[Any, ...], Ended] = defaultdict(list)
    for group, ended in groups.items():
        client, first = group[0], ended[0][0]
        _charge(txn, ended, len(ended), client.policy.alert_at)
        fitting.note_answers(txn, ended, now)
        _report(txn, ended, client.breaker, cooldowns, now)
        passed[first.at, first.paces] += ended
    for ended in passed.values():
        _leave_gates(txn, ended, now)
    for call, outcome, client in apart:
        if cooldown := settle(txn, call, outcome, client.breaker, client.policy.alert_at, now):
            cooldowns[call] = cooldown
    return cooldowns


def _charge(txn: Transaction, ended: Ended, slots: int, alert_at: tuple[float, ...]) -> None:
    """Of calls that are held in the same accounts."""
    spent = held = overruns = 0
    for hold, outcome in ended:
        spent += (nanos := outcome.charge(hold) if outcome.running else outcome.nanos)
        held += hold.nanos
        overruns += (overrun := nanos - hold.nanos if nanos > hold.nanos else 0)
        kind, estimated, shadow = "charge", 0, "" if hold.shadow is None else _shadow(txn, hold, nanos)
        if not outcome.known:
            kind, estimated = "estimate", nanos
            txn.put(keys.estimate(hold.call), Estimate(hold=hold, nanos=nanos))
        txn.entries.append(
            entry_for(hold, outcome, kind=kind, nanos=nanos, estimated=estimated, overrun=overrun, shadow=shadow)
        )
    _post(txn, hold, alert_at, spent, overruns, held, slots)


def _leave(txn: Transaction, hold: Hold, outcome: Outcome, rule: BreakerRule, now: int) -> int:
    """The call is no longer in flight, as far as rate limits and breakers go. Returns its cooldown."""
    _leave_gates(txn, [(hold, outcome)], now)
    return breaker.report(txn, hold, outcome, rule, now)


def _leave_gates(txn: Transaction, ended: Ended, now: int) -> None:
    paces = ended[0][0].paces
    for key in paces:
        pacing.finish(txn.edit(key), ended, now)
    txn.freed += paces


def _report(txn: Transaction, ended: Ended, rule: BreakerRule, cooldowns: dict[str, int], now: int) -> None:
    """Good news is no news to a breaker that has never had any other."""
    first = ended[0][0]
    breakers: Breakers = txn.records[keys.breakers(first.provider, first.account)]
    quiet = not (breakers.tick or breakers.circuits)
    for hold, outcome in ended:
        if not (quiet := quiet and outcome.verdict is Verdict.OK):
            cooldowns[hold.call] = breaker.report(txn, hold, outcome, rule, now)


def detach(txn: Transaction, call: str, rule: BreakerRule, expires_at: int, now: int) -> bool:
    """The provider has accepted work that will outlast its call. Free the call's slots, and give its money to the store
    to hold. False if the hold has already been charged."""
    hold: Hold | None = txn.records[keys.hold(call)]
    if hold is None or hold.owner == STORE:
        return hold is not None
    for key in hold.accounts:
        account: Account = txn.edit(key)
        account.open -= 1
        account.detached += hold.nanos
    txn.freed += hold.accounts
    _leave(txn, hold, _ACCEPTED, rule, now)
    txn.put(keys.hold(call), replace(hold, owner=STORE, expires_at=expires_at, paces=()))
    txn.put(keys.expiry(expires_at, call), Note())
    return True


def settle_detached(txn: Transaction, call: str, outcome: Outcome, alert_at: tuple[float, ...], now: int) -> None:
    """From any process. If the hold has expired, this corrects its estimate."""
    settle(txn, call, outcome, BreakerRule(), alert_at, now)


def record(
    call: str,
    client: Client,
    run: Run,
    model: str,
    nanos: int,
    txn: Transaction,
    now: int,
    user: str = "",
    tags: tuple[str, ...] = (),
) -> None:
    """Money that was spent without a hold."""
    plan = plans.plan_for(txn, client, plans.unrouted(model), model, tags, now)
    stakes = plan.stakes(txn, run, user, now)
    stakes.take(txn, nanos=0, calls=0)
    hold = replace(plan.hold, call=call, at=now, pipeline=run.pipeline, task=run.task, user=user, accounts=stakes.keys)
    _enter(txn, hold, NEVER_SENT, "charge", nanos, 0, 0, client.policy.alert_at)


def correct_attempt(txn: Transaction, call: str, outcome: Outcome, alert_at: tuple[float, ...] = ()) -> int | None:
    """Replace an estimate by a further entry. Returns what the estimate was, or None if there is none."""
    estimate: Estimate | None = txn.records[keys.estimate(call)]
    if estimate is None:
        return None
    _restate(txn, estimate.hold, estimate.nanos, outcome.nanos, -estimate.nanos, outcome, alert_at)
    txn.put(keys.estimate(call), None)
    return estimate.nanos


def uncorrect(txn: Transaction, estimate: Estimate, charged: int) -> None:
    """Go back from a correction to `charged` to the estimate, by a further entry."""
    _restate(txn, estimate.hold, charged, estimate.nanos, estimate.nanos, NEVER_SENT, ())
    txn.put(keys.estimate(estimate.hold.call), estimate)


def _restate(
    txn: Transaction, hold: Hold, old: int, new: int, estimated: int, outcome: Outcome, alert_at: tuple[float, ...]
) -> None:
    hold = history.with_later_books(txn, hold)
    overrun = max(0, new - hold.nanos) - max(0, old - hold.nanos)
    _enter(txn, hold, outcome, "correction", new - old, estimated, overrun, alert_at)
    for key in hold.accounts if new < old else ():
        budgets.rearm(txn.records[key])


def _enter(
    txn: Transaction,
    hold: Hold,
    outcome: Outcome,
    kind: str,
    nanos: int,
    estimated: int,
    overrun: int,
    alert_at: tuple[float, ...],
) -> None:
    """A change of spend that ends no hold."""
    shadow = "" if hold.shadow is None else _shadow(txn, hold, nanos)
    txn.entries.append(
        entry_for(hold, outcome, kind=kind, nanos=nanos, estimated=estimated, overrun=overrun, shadow=shadow)
    )
    _post(txn, hold, alert_at, nanos, overrun)


def _shadow(txn: Transaction, hold: Hold, nanos: int) -> str:
    """Enforcement would also have refused, after a wait, a call that takes a budget past its limit."""
    for key in () if hold.shadow or not nanos else hold.accounts:
        account: Account = txn.records[key]
        if (limit := budgets.limit_of(account.limit, account)) and account.spent + nanos > limit:
            return keys.kind(key)
    return hold.shadow or ""


def _post(
    txn: Transaction, hold: Hold, alert_at: tuple[float, ...], spent: int, overrun: int, held: int = 0, slots: int = 0
) -> None:
    """The only place where calls change `spent`. Each caller has written the ledger entries that say so."""
    records = txn.records
    first_alert = alert_at[0] if alert_at and alert_at[0] < _NEAR_LIMIT else _NEAR_LIMIT
    for key in hold.accounts:
        account: Account = records[key]
        account.spent += spent
        account.held -= held
        account.open -= slots
        if account.cap is None and (account.limit is None or account.spent < first_alert * account.limit):
            continue  # a cheap test first: nearly always nothing is news
        if spent and (limit := budgets.limit_of(account.limit, account)):
            alerts.announce(txn, key, limit, hold.least, hold.team, alert_at)
    for key in hold.accounts if overrun else ():
        records[key].overrun += overrun
    txn.changed.update(hold.accounts)
    txn.freed += hold.accounts

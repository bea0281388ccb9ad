"""The budgets that follow from a run. They are the same for all of a team's clients, so recent ones are kept."""

from msgspec import Struct

from airlock.rules import runs
from airlock.rules.budgets import Bound, bounds_of
from airlock.rules.calls import Refusal, Run
from airlock.rules.policy import TASK_RULE, Meter
from airlock.rules.records import Account
from airlock.rules.runs import RunTerms, Stake
from airlock.rules.transaction import Transaction

MOST_KEPT = 256

NO_ACCOUNT = Account()  # of a call that is a task of its own; never changed


class Lineage(Struct, gc=False):
    stakes: tuple[Stake, ...]  # its pipeline's and tasks'
    keys: tuple[str, ...]
    lone: tuple[Stake, ...]  # that of a call which is a task of its own
    bounds: tuple[Bound, ...]
    amended: bool = False  # some of the accounts are copies, with a cap or parent that is not stored yet
    refusal: Refusal | None = None  # what is wrong with the run


NO_LINEAGE = Lineage(stakes=(), keys=(), lone=(), bounds=())


def lineage_of(txn: Transaction, terms: RunTerms, run: Run) -> Lineage:
    found: Lineage | None = txn.lineages.get((terms, run))
    if found is None:
        found = _read(txn, terms, run)
        if len(txn.lineages) >= MOST_KEPT:
            txn.lineages.clear()
        if not found.amended:  # a copy would not follow its account
            txn.lineages[terms, run] = found
    return found


def _read(txn: Transaction, terms: RunTerms, run: Run) -> Lineage:
    stakes, named, amended = tuple(runs.lineage(txn, terms, run)), tuple[str, ...](), False
    for meter, account in stakes:
        named += (meter.key,)
        amended = amended or account is not txn.records[meter.key]
    limit = None if run.task else runs.tighter(terms.task_limit, run.task_cap)
    lone = () if limit is None else ((Meter("", "task", "", limit, None, TASK_RULE), NO_ACCOUNT),)
    return Lineage(
        stakes=stakes,
        keys=named,
        lone=lone,
        bounds=bounds_of(*stakes, *lone),
        amended=amended,
        refusal=runs.check(terms, run, stakes),
    )

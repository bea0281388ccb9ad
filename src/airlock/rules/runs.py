"""The accounts of a call's pipeline, its task and the task's ancestors."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from airlock.rules import keys
from airlock.rules.calls import Refusal, Run
from airlock.rules.policy import PIPELINE_RULE, TASK_RULE, Client, Meter
from airlock.rules.records import Account
from airlock.rules.transaction import Transaction

Stake = tuple[Meter, Account]


class RunTerms(Struct, frozen=True, cache_hash=True):
    """All that a run's budgets take from its client."""

    team: str
    pipeline_limit: int | None
    task_limit: int | None
    max_task_depth: int
    require_pipeline: bool


_shared_terms = lru_cache(maxsize=1024)(RunTerms)


def terms_of(client: Client) -> RunTerms:
    return _shared_terms(
        team=client.team,
        pipeline_limit=client.pipeline_limit,
        task_limit=client.task_limit,
        max_task_depth=client.policy.max_task_depth,
        require_pipeline=client.policy.require_pipeline,
    )


def tighter(one: int | None, other: int | None) -> int | None:
    return other if one is None or (other is not None and other < one) else one


def named_keys(team: str, run: Run) -> list[str]:
    """The accounts that the run itself names. Those of earlier ancestors are in the store."""
    found = [keys.pipeline(team, run.pipeline)] if run.pipeline else []
    if run.task:
        found.append(keys.task(team, run.pipeline, run.task))
    if run.parent:
        found.append(keys.task(team, run.pipeline, run.parent))
    if run.above:
        found += named_keys(team, run.above)
    if run.outer:
        found += named_keys(team, run.outer)
    return found


def fetch_ancestors(txn: Transaction, fetched: list[str]) -> None:
    """Load the ancestors of the tasks among these records, a generation at a time."""
    records = txn.records
    while fetched:
        children = [key for key in fetched if getattr(records[key], "parent", "")]
        names = [(keys.read_account(key), records[key].parent) for key in children]
        fetched = txn.fetch([keys.task(child.team, child.pipeline, parent) for child, parent in names])


def lineage(txn: Transaction, terms: RunTerms, run: Run) -> list[Stake]:
    """The pipeline first. Where the run names a new cap or parent, the account is an amended copy, which is stored
    only if the call is admitted."""
    stakes: list[Stake] = []
    records, team = txn.records, terms.team
    if run.pipeline:
        account: Account = records[key := keys.pipeline(team, run.pipeline)]
        if run.pipeline_cap is not None:
            account = _amended(account, run.pipeline_cap, run.sets_caps, "")
        stakes.append((Meter(key, "pipeline", run.pipeline, terms.pipeline_limit, None, PIPELINE_RULE), account))
    task, said = run.task or run.parent, run if run.task else run.above
    seen: tuple[str, ...] = ()
    while task and task not in seen and len(seen) <= terms.max_task_depth:  # a cycle just ends the line
        seen += (task,)
        account = records[key := keys.task(team, run.pipeline, task)]
        if said and said.task == task:
            if said.parent or said.task_cap is not None:
                account = _amended(account, said.task_cap, said.sets_caps, said.parent)
            said = said.above
        stakes.append((Meter(key, "task", task, terms.task_limit, None, TASK_RULE), account))
        task = account.parent
    return _merged(stakes + lineage(txn, terms, run.outer)) if run.outer else stakes


def _merged(stakes: list[Stake]) -> list[Stake]:
    """An account that is named twice has the tighter cap."""
    found: dict[str, Stake] = {}
    for meter, account in stakes:
        first = found.get(meter.key, (meter, account))[1]
        found[meter.key] = (meter, _amended(first, account.cap, False, account.parent))
    return list(found.values())


def _amended(account: Account, cap: int | None, sets_cap: bool, parent: str) -> Account:
    if cap is None or not sets_cap:
        cap = tighter(account.cap, cap)
    parent = account.parent or parent  # the first parent named is for good, so a task cannot leave its ancestors' caps
    return account if (cap, parent) == (account.cap, account.parent) else replace(account, cap=cap, parent=parent)


def check(terms: RunTerms, run: Run, stakes: Sequence[Stake]) -> Refusal | None:
    if not run.pipeline and terms.require_pipeline:
        return Refusal("request", "pipeline_required", "Every call must name its run. Send X-Airlock-Pipeline.")
    most = terms.max_task_depth
    if len(stakes) >= most and sum(meter.scope == "task" for meter, _ in stakes) + (not run.task) > most:
        advice = "Stop the recursion, or raise rate_limits.max_task_depth."
        return Refusal(
            "request", "max_task_depth", f"This task is nested deeper than max_task_depth ({most}). {advice}"
        )
    return None

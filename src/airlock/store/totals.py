"""Daily totals: rolled up from the ledger in the background, and what spend reports read."""

from collections.abc import Sequence

from msgspec import Struct

from airlock.store.base import DIMENSIONS, MEASURES, Row, Store

ROLL_AT_ONCE = 2000
GROUPINGS = (*DIMENSIONS, "task", "day", "minute")

_FROM_LEDGER = {
    "calls": "CASE WHEN kind = 'correction' THEN 0 ELSE 1 END",
    "shadow_calls": "CASE WHEN shadow = '' OR kind = 'correction' THEN 0 ELSE 1 END",
    "shadow_nanos": "CASE WHEN shadow = '' THEN 0 ELSE nanos END",
}
_LEDGER_SUMS = ", ".join(f"CAST(SUM({_FROM_LEDGER.get(name, name)}) AS BIGINT) AS {name}" for name in MEASURES)
_SUMS = ", ".join(f"CAST(SUM({name}) AS BIGINT) AS {name}" for name in MEASURES)
_NAMES = ", ".join(DIMENSIONS)
# Pipelines can be as many as calls, so they have rows of their own and slow no other report.
_ROLL = f"""
    WITH sums AS MATERIALIZED (
        SELECT day, {_NAMES}, {_LEDGER_SUMS}, MIN(seq) AS first_seq, MAX(seq) AS last_seq
        FROM ledger WHERE seq > $1 AND seq <= $2 GROUP BY pipeline, client, team, model, provider, day
    )
    INSERT INTO totals
    SELECT 0, day, team, client, provider, model, '', {_SUMS}, MIN(first_seq), MAX(last_seq)
    FROM sums GROUP BY day, team, client, provider, model
    UNION ALL
    SELECT 1, day, team, '', '', '', pipeline, {_SUMS}, MIN(first_seq), MAX(last_seq)
    FROM sums WHERE pipeline <> '' GROUP BY day, team, pipeline
    ON CONFLICT (by_pipeline, day, {_NAMES}) DO UPDATE SET last_seq = excluded.last_seq,
    {", ".join(f"{name} = totals.{name} + excluded.{name}" for name in MEASURES)}"""


def roll_up(store: Store, most: int = ROLL_AT_ONCE) -> int:
    """Add the next entries to the totals, under the store's lock. Returns how many."""
    [(rolled, last)] = store.query("SELECT rolled, (SELECT MAX(seq) FROM ledger) FROM meta")
    upto: int = min(last or 0, rolled + most)
    if upto <= rolled:
        return 0
    store.query(_ROLL, rolled, upto)
    store.query("UPDATE meta SET rolled = $1", upto)
    return int(upto - rolled)


def retire(store: Store, before: int, most: int = ROLL_AT_ONCE) -> int:
    """Delete the oldest entries that are in the totals already, carrying their sums forward. Returns how many."""
    oldest = "SELECT seq, at, nanos, accounts FROM ledger WHERE seq < (SELECT rolled FROM meta) ORDER BY seq LIMIT $1"
    if not any(at < before for _, at, _, _ in store.query(oldest, 1)):
        return 0
    carried: dict[str, int] = {}
    count = upto = 0
    for seq, at, nanos, accounts in store.query(oldest, most):
        if at >= before:
            break
        count, upto = count + 1, seq
        for account in accounts.split("\n"):
            carried[account] = carried.get(account, 0) + nanos
    add = "ON CONFLICT (account) DO UPDATE SET nanos = carried.nanos + excluded.nanos"
    store.insert("carried", ("account", "nanos"), list(carried.items()), add)
    store.query("DELETE FROM ledger WHERE seq <= $1", upto)
    return count


class SpendQuery(Struct, frozen=True):
    by: str
    first_day: str
    last_day: str
    since: int | None = None  # exact times, for a range that does not start or end at midnight
    until: int | None = None
    team: str | None = None
    limit: int = 100
    offset: int = 0

    def names(self) -> tuple[str, ...]:
        return {"pipeline": ("team", "pipeline"), "task": ("team", "pipeline", "task")}.get(self.by, (self.by,))


def spend(store: Store, query: SpendQuery) -> Sequence[Row]:
    """Rows of `query.names()` then `MEASURES`: times in order, anything else dearest first."""
    names = ", ".join(query.names())
    selected = "at / 60000000000 AS minute" if query.by == "minute" else names
    arguments: list[object] = [query.first_day, query.last_day, query.limit, query.offset]
    where, during = "day >= $1 AND day <= $2", ""
    if query.team is not None:
        arguments.append(query.team)
        where += f" AND team = ${len(arguments)}"
    for comparison, at in ((">=", query.since), ("<", query.until)):
        if at is not None:
            arguments.append(at)
            during += f" AND at {comparison} ${len(arguments)}"
    named = f" AND {query.by} <> ''" if query.by in ("pipeline", "task") else ""
    ledger = f"SELECT {selected}, {_LEDGER_SUMS} FROM ledger WHERE {{seq}} AND {where}{during}{named} GROUP BY {names}"
    totals = f"FROM totals WHERE by_pipeline = {{}} AND {where}"

    if during or query.by in ("task", "minute"):  # finer than the totals, which still say where in the ledger to look
        span = totals.format(0)
        older = ledger.format(seq=f"seq >= (SELECT MIN(first_seq) {span}) AND seq <= (SELECT MAX(last_seq) {span})")
    else:
        older = f"SELECT {names}, {', '.join(MEASURES)} {totals.format(int(query.by == 'pipeline'))}"
    newer = ledger.format(seq="seq > (SELECT rolled FROM meta)")
    order = names if query.by in ("day", "minute") else f"nanos DESC, {names}"
    return store.query(
        f"SELECT {names}, {_SUMS} FROM ({older} UNION ALL {newer}) AS parts GROUP BY {names} "
        f"ORDER BY {order} LIMIT $3 OFFSET $4",
        *arguments,
    )


def last_entry(store: Store) -> int:
    return int(store.query("SELECT MAX(seq) FROM ledger")[0][0] or 0)


def receipt(pipeline: str, after: int, store: Store) -> Sequence[Row]:
    """One run's calls, tokens, cost and estimated cost, by model."""
    inner = f"SELECT model, {_LEDGER_SUMS} FROM ledger WHERE seq > $1 AND pipeline = $2 GROUP BY model"
    columns = "model, calls, input_tokens, output_tokens, nanos, estimated"
    return store.query(f"SELECT {columns} FROM ({inner}) AS sums ORDER BY nanos DESC", after, pipeline)

"""Totals: sums of the ledger by day or month, rolled up in the background so that reports need not read it."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from airlock.store import index
from airlock.store.base import Row, Store
from airlock.store.labels import column, each_tag

MEASURES = (
    *("calls", "nanos", "estimated", "overrun", "shadow_calls", "shadow_nanos"),
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "truncated", "saved"),
)

_FROM_LEDGER = {
    "calls": "CASE WHEN kind = 'correction' THEN 0 ELSE final END",
    "shadow_calls": "CASE WHEN shadow = '' OR kind = 'correction' THEN 0 ELSE final END",
    "shadow_nanos": "CASE WHEN shadow = '' THEN 0 ELSE nanos END",
}
LEDGER_SUMS = ", ".join(f"CAST(SUM({_FROM_LEDGER.get(name, name)}) AS BIGINT) AS {name}" for name in MEASURES)
SUMS = ", ".join(f"CAST(SUM({name}) AS BIGINT) AS {name}" for name in MEASURES)

BLOCKS_TOGETHER, SAMPLE = 2, 256

_LABELS = "client, end_user, pipeline, team, model, model_name, provider, tags, day, outcome"
_LABELS += f", substr(call, 1, {index.ID_PREFIX})"
_UNGROUPED = f"""(
    SELECT {_LABELS} AS prefix, {", ".join(f"{_FROM_LEDGER.get(name, name)} AS {name}" for name in MEASURES)},
        seq AS first_seq, seq AS last_seq, at AS first_at, at AS last_at
    FROM ledger WHERE seq >= $1 AND seq <= $2) AS entries"""

_MODEL = ("provider", "model", "model_name")


class Grain(NamedTuple):
    """One way of summing. Its number is stored. Every grain is by team, and counts the calls that lack its labels."""

    number: int
    monthly: bool
    labels: tuple[str, ...] = ()
    detail: str = ""  # a label whose values callers choose, so that it may have as many as there are calls

    def covers(self, labels: set[str]) -> bool:
        return labels <= {"team", "month", "" if self.monthly else "day", self.detail, *self.labels}


GRAINS = (  # smallest first
    Grain(0, monthly=False, labels=_MODEL),
    Grain(1, monthly=True, labels=("client", *_MODEL)),
    Grain(2, monthly=False, labels=("client", *_MODEL)),
    Grain(3, monthly=False, detail="pipeline"),
    Grain(4, monthly=False, detail="tag"),  # a call counts in full under each of its tags
    Grain(5, monthly=True, detail="user"),
)


# Rows that mostly differ take one step for each of these, so that the lock is never held for all of them.
PASSES = tuple([GRAINS[number] for number in numbers] for numbers in ((0, 3, 4), (1,), (2,), (5,)))


class Progress(NamedTuple):
    rolled: int  # the last entry that is in every grain
    rolling: int  # and in the grains of the first `passes`
    passes: int
    indexed: int

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls(*store.query(f"SELECT {', '.join(cls._fields)} FROM meta")[0])

    def save(self, store: Store) -> None:
        store.query(f"UPDATE meta SET {', '.join(f'{name} = ${n}' for n, name in enumerate(self._fields, 1))}", *self)

    def last_in(self, grain: Grain) -> int:
        return self.rolling if any(grain in grains for grains in PASSES[: self.passes]) else self.rolled


def _select(grain: Grain, store: Store, rows: str) -> str:
    period = "substr(day, 1, 7)" if grain.monthly else "day"
    labels = [name if name in grain.labels else "''" for name in ("client", *_MODEL)]
    labels.append(column(grain.detail) or "''")
    groups = store.dialect.together.format(", ".join([period, "team", *(name for name in labels if name != "''")]))
    select = f"SELECT {grain.number}, {period}, team, {', '.join(labels)}"
    if grain in PASSES[0]:
        rows = f"by_team CROSS JOIN {each_tag(store)}" if grain.detail == "tag" else "by_team"
    elif store.dialect.name == "sqlite":  # whose upsert may change a row twice, and beats a sort
        return f"{select}, {', '.join(MEASURES)} FROM {rows} WHERE 1"
    return f"{select}, {SUMS} FROM {rows} GROUP BY {groups}"


def _insert(store: Store, grains: Sequence[Grain], rows: str) -> str:
    shared = "pipeline, team, model, model_name, provider, tags, day"
    return f"""
        WITH by_team AS MATERIALIZED (
            SELECT {shared}, {SUMS} FROM {rows} GROUP BY {store.dialect.together.format(shared)}
        )
        INSERT INTO totals {" UNION ALL ".join(_select(grain, store, rows) for grain in grains)}
        ON CONFLICT {store.dialect.totals_key} DO UPDATE SET
        {", ".join(f"{name} = totals.{name} + excluded.{name}" for name in MEASURES)}"""


def _grouped(store: Store) -> str:
    """The one sort of a block that both the totals and the index are made from."""
    return f"""
        SELECT {_LABELS} AS prefix, {LEDGER_SUMS},
            MIN(seq) AS first_seq, MAX(seq) AS last_seq, MIN(at) AS first_at, MAX(at) AS last_at
        FROM ledger WHERE seq >= $1 AND seq <= $2 GROUP BY {store.dialect.together.format(_LABELS)}"""


def roll_up(store: Store, most: int = index.BLOCK, least: int = 1) -> bool:
    """Take one step in adding entries to the totals and the index, under the store's lock. False if none is due.

    Where rows mostly differ, grouping them gains nothing, and each lands on a page of its own in the totals. So they
    are taken several blocks at a time, which share pages, and indexed afterwards, as are those of a migrated store.
    """
    now, last = Progress.of(store), last_entry(store)
    waiting = last - now.rolled
    if now.passes:
        after = _next_pass(store, now)
    elif waiting >= least and not _mostly_differ(store, now.rolled):
        after = _add_grouped(store, now, _end_of(store, now.rolled, last, most))
    elif waiting > (least - 1) * BLOCKS_TOGETHER:
        after = _next_pass(store, now._replace(rolling=_end_of(store, now.rolled, last, most * BLOCKS_TOGETHER)))
    elif now.indexed < now.rolled:
        after = _add_to_index(store, now, _end_of(store, now.indexed, now.rolled, most))
    else:
        return False
    after.save(store)
    return True


def _mostly_differ(store: Store, after: int) -> bool:
    sample = f"SELECT client, end_user, pipeline FROM ledger WHERE seq > $1 ORDER BY seq LIMIT {SAMPLE}"
    [(kinds,)] = store.query(f"SELECT COUNT(DISTINCT client || end_user || pipeline) FROM ({sample}) AS sample", after)
    return bool(kinds > SAMPLE * 3 // 4)


def _first_after(store: Store, seq: int) -> int:
    """Retention may have taken the next ones, and PostgreSQL skips the numbers of a failed commit."""
    return int(store.query("SELECT MIN(seq) FROM ledger WHERE seq > $1", seq)[0][0] or index.END)


def _end_of(store: Store, after: int, last: int, most: int) -> int:
    return min(last, _first_after(store, after) + most - 1)


def _add_grouped(store: Store, now: Progress, upto: int) -> Progress:
    inserts = [_insert(store, GRAINS, "grouped")]
    if now.indexed == now.rolled:
        inserts += index.inserts(store, "grouped")
        index.add_tasks(store, _first_after(store, now.rolled), upto)
        now = now._replace(indexed=upto)
    store.write_from("grouped", _grouped(store), inserts, now.rolled + 1, upto)
    return now._replace(rolled=upto)


def _next_pass(store: Store, now: Progress) -> Progress:
    store.query(_insert(store, PASSES[now.passes], _UNGROUPED), now.rolled + 1, now.rolling)
    passes = (now.passes + 1) % len(PASSES)
    return now._replace(passes=passes, rolled=now.rolled if passes else now.rolling)


def _add_to_index(store: Store, now: Progress, upto: int) -> Progress:
    if (first := _first_after(store, now.indexed)) <= upto:
        for insert in index.inserts(store, _UNGROUPED):
            store.query(insert, first, upto)
        index.add_tasks(store, first, upto)
    return now._replace(indexed=upto)


def last_entry(store: Store) -> int:
    return int(store.query("SELECT MAX(seq) FROM ledger")[0][0] or 0)


def first_entry_since(store: Store, at: int) -> int:
    """No entry before this one was admitted at or after that time."""
    return index.spans(store, {}, "at", at, index.END)[0].first_seq


def receipt(pipeline: str, after: int, store: Store) -> Sequence[Row]:
    """One run's calls, input and output tokens, cost and estimated cost, by model."""
    spans = index.spans(store, {"pipeline": pipeline}, "at", 0, index.END)
    source = index.rows_in(span for span in spans if span.last_seq > after).format("")
    inner = f"SELECT model, {LEDGER_SUMS} FROM {source} AND seq > $1 AND pipeline = $2 GROUP BY model"
    columns = "model, calls, input_tokens, output_tokens, nanos, estimated"
    return store.query(f"SELECT {columns} FROM ({inner}) AS sums ORDER BY nanos DESC", after, pipeline)

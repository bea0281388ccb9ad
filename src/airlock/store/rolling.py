"""Adds new ledger entries to the totals and the index, a short step at a time under the store's lock.

A block of rows that are alike is grouped once, and takes one step. Where rows mostly differ, each would land on a page
of its own in the totals. So several blocks are taken as one window, which is passed over once for each label, in slices
of that label's values: the rows of a slice share their pages. Such blocks are indexed afterwards, as are those of a
migrated store.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from airlock.store import index
from airlock.store.base import Store
from airlock.store.labels import Arguments, column, each_tag
from airlock.store.totals import GRAINS, LEDGER_SUMS, MEASURES, MODEL, SUMS, Grain, last_entry

SAMPLE = 256
BLOCKS_IN_A_WINDOW = 4
STRIDE = 31  # one row in this many is read to find where a slice ends


class Pass(NamedTuple):
    """Its place in `PASSES` is stored."""

    sliced_by: str
    others: tuple[str, ...]  # the other columns that its grains tell apart, beside the team and the day
    grains: tuple[Grain, ...]

    def value(self, store: Store) -> str:
        """In an order that every database agrees on, since a store may be copied to another in the middle of a pass."""
        return self.sliced_by + store.dialect.bytewise


PASSES = (
    Pass("tags", MODEL, (GRAINS[0], GRAINS[4])),
    Pass("pipeline", (), (GRAINS[3],)),
    Pass("client", MODEL, (GRAINS[1], GRAINS[2])),
    Pass("end_user", (), (GRAINS[5],)),
)

_LABELS = "client, end_user, pipeline, team, model, model_name, provider, tags, day, outcome"
_LABELS += f", substr(call, 1, {index.ID_PREFIX})"
_UNGROUPED = f"""(
    SELECT {_LABELS} AS prefix, seq AS first_seq, seq AS last_seq, at AS first_at, at AS last_at
    FROM ledger WHERE seq >= $1 AND seq <= $2) AS entries"""


class Progress(NamedTuple):
    rolled: int  # the last entry that is in every grain
    rolling: int  # the last of the window, if that is later
    passes: int  # how many have ended
    reached: str  # the least value that the next has not added
    indexed: int

    @classmethod
    def of(cls, store: Store) -> Self:
        return cls(*store.query(f"SELECT {', '.join(cls._fields)} FROM meta")[0])

    def save(self, store: Store) -> None:
        store.query(f"UPDATE meta SET {', '.join(f'{name} = ${n}' for n, name in enumerate(self._fields, 1))}", *self)

    def left_out_of(self, grain: Grain, store: Store, mark: Arguments) -> tuple[index.Span, list[str]]:
        """Where the entries are that a grain lacks, and any conditions that pick them."""
        place = next(place for place, one in enumerate(PASSES) if grain in one.grains)
        span = index.Span((self.rolling if place < self.passes else self.rolled) + 1, index.END)
        if place != self.passes or not self.reached:
            return span, []
        return span, [f"(seq > {self.rolling} OR {PASSES[place].value(store)} >= {mark(self.reached)})"]


def roll_up(store: Store, most: int = index.BLOCK, least: int = 1) -> bool:
    """Take the next step, with blocks of `least` to `most` entries. False if none is due."""
    now, last = Progress.of(store), last_entry(store)
    waiting = last - now.rolled
    if now.rolling > now.rolled:
        after = _add_slice(store, now, most)
    elif waiting >= least and not _mostly_differ(store, now.rolled):
        after = _add_block(store, now, _end_of(store, now.rolled, last, most))
    elif waiting > (least - 1) * BLOCKS_IN_A_WINDOW:
        now = now._replace(rolling=_end_of(store, now.rolled, last, most * BLOCKS_IN_A_WINDOW))
        after = _add_slice(store, now, most)
    elif now.indexed < now.rolled:
        after = _index_block(store, now, _end_of(store, now.indexed, now.rolled, most))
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


def _select(store: Store, grain: Grain, sums: str) -> str:
    period = "substr(day, 1, 7)" if grain.monthly else "day"
    labels = [name if name in grain.labels else "''" for name in ("client", *MODEL)]
    labels.append(column(grain.detail) or "''")
    select = f"SELECT {grain.number}, {period}, team, {', '.join(labels)}"
    sums += f" CROSS JOIN {each_tag(store)}" if grain.detail == "tag" else ""
    if store.dialect.name == "sqlite":  # whose upsert may change a row twice, and beats a sort
        return f"{select}, {', '.join(MEASURES)} FROM {sums} WHERE 1"
    groups = ", ".join([period, "team", *(name for name in labels if name != "''")])
    return f"{select}, {SUMS} FROM {sums} GROUP BY {groups}"


def _insert(store: Store, sums: str, selects: Sequence[str]) -> str:
    return f"""
        WITH sums AS MATERIALIZED ({sums})
        INSERT INTO totals {" UNION ALL ".join(selects)}
        ON CONFLICT {store.dialect.totals_key} DO UPDATE SET
        {", ".join(f"{name} = totals.{name} + excluded.{name}" for name in MEASURES)}"""


def _add_block(store: Store, now: Progress, upto: int) -> Progress:
    """One sort of the block gives both the totals and the index."""
    together, by_team = store.dialect.together.format, "pipeline, team, model, model_name, provider, tags, day"
    grouped = f"""
        SELECT {_LABELS} AS prefix, {LEDGER_SUMS},
            MIN(seq) AS first_seq, MAX(seq) AS last_seq, MIN(at) AS first_at, MAX(at) AS last_at
        FROM ledger WHERE seq > $1 AND seq <= $2 GROUP BY {together(_LABELS)}"""
    selects = [
        _select(store, one, "grouped" if "client" in one.labels or one.detail == "user" else "sums") for one in GRAINS
    ]
    inserts = [_insert(store, f"SELECT {by_team}, {SUMS} FROM grouped GROUP BY {together(by_team)}", selects)]
    if now.indexed == now.rolled:
        inserts += index.inserts(store, "grouped")
        index.add_tasks(store, _first_after(store, now.rolled), upto)
        now = now._replace(indexed=upto)
    store.write_from("grouped", grouped, inserts, now.rolled, upto)
    return now._replace(rolled=upto)


def _add_slice(store: Store, now: Progress, most: int) -> Progress:
    """Of about `most` values."""
    this = PASSES[now.passes]
    value, arguments = this.value(store), [now.rolled, now.rolling, now.reached]
    rows = f"FROM ledger WHERE seq > $1 AND seq <= $2 AND {value} >= $3"
    sample = f"SELECT DISTINCT {value} {rows} AND seq % {STRIDE} = 0 ORDER BY 1 LIMIT 1 OFFSET {most // STRIDE + 1}"
    if ends := [end for (end,) in store.query(sample, *arguments)]:
        rows += f" AND {value} < $4"
    columns = ", ".join(["team", this.sliced_by, *this.others, "day"])
    sums = f"SELECT {columns}, {LEDGER_SUMS} {rows} GROUP BY {store.dialect.together.format(columns)}"
    store.query(_insert(store, sums, [_select(store, grain, "sums") for grain in this.grains]), *arguments, *ends)
    if ends:
        return now._replace(reached=ends[0])
    passes = (now.passes + 1) % len(PASSES)
    return now._replace(passes=passes, reached="", rolled=now.rolled if passes else now.rolling)


def _index_block(store: Store, now: Progress, upto: int) -> Progress:
    if (first := _first_after(store, now.indexed)) <= upto:
        for insert in index.inserts(store, _UNGROUPED):
            store.query(insert, first, upto)
        index.add_tasks(store, first, upto)
    return now._replace(indexed=upto)

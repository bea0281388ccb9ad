"""Where in the ledger each label's values are.

An ordinary index would cost every call a write for each label. Instead the ledger is cut into blocks in the background,
and each value that occurs in a block gets one posting, with its first and last row there. Postings are only ever
appended, and a search probes each block once.
"""

from collections.abc import Iterable
from typing import NamedTuple

from airlock.rules.ledger import split_attempt
from airlock.store.base import Store
from airlock.store.labels import Arguments, Filters, column, each_tag

BLOCK = 2048
END = 2**63 - 1

ID_PREFIX = 18  # a process's ids share this much, 4,096 at a time

_SEQS = "MIN(first_seq), MAX(last_seq)"


class Span(NamedTuple):
    """A run of ledger rows, none of which was admitted after `last_at`."""

    first_seq: int
    last_seq: int
    last_at: int = END


def inserts(store: Store, rows: str) -> list[str]:
    """What indexes a block from its rows or groups, but for its tasks. Labels with few values are sorted together."""
    few = "team, provider, model, model_name, outcome, tags, prefix"
    sources = [(name, name, "few") for name in ("team", "provider", "outcome")] + [("id", "prefix", "few")]
    sources += [(label, column(label), rows) for label in ("client", "pipeline", "user")]
    selects = [f"'{label}', {n}, {_SEQS} FROM {table} WHERE {n} <> '' GROUP BY {n}" for label, n, table in sources]
    selects += [
        f"'tag', tag.value, {_SEQS} FROM few CROSS JOIN {each_tag(store)} WHERE tags <> '' GROUP BY tag.value",
        f"""'model', model, {_SEQS} FROM (SELECT model, first_seq, last_seq FROM few
            UNION ALL SELECT model_name, first_seq, last_seq FROM few) AS names WHERE model <> '' GROUP BY model""",
    ]
    postings = " UNION ALL ".join(f"SELECT (SELECT MIN(first_seq) FROM few), {select}" for select in selects)
    return [
        f"""WITH few AS MATERIALIZED (
            SELECT {few}, MIN(first_seq) AS first_seq, MAX(last_seq) AS last_seq FROM {rows}
            GROUP BY {store.dialect.together.format(few)}
        ) INSERT INTO postings {postings}""",
        f"INSERT INTO blocks SELECT {_SEQS}, MIN(first_at), MAX(last_at), MIN(day), MAX(day) FROM {rows}",
    ]


def add_tasks(store: Store, first_seq: int, last_seq: int) -> None:
    """Apart, since a task is often a single call, and would leave nothing to group."""
    store.query(
        """INSERT INTO postings SELECT CAST($1 AS BIGINT), 'task', task, MIN(seq), MAX(seq)
        FROM ledger WHERE seq >= $1 AND seq <= $2 AND task <> '' GROUP BY task""",
        first_seq,
        last_seq,
    )


def drop(store: Store, upto: int) -> None:
    """What points to no row after `upto`."""
    for table in ("postings", "blocks"):
        store.query(f"DELETE FROM {table} WHERE block <= $1 AND last_seq <= $1", upto)


def spans(store: Store, filters: Filters, measure: str, first: int | str, last: int | str) -> list[Span]:
    """Every row that passes the filters, and whose `at` or `day` is from `first` to `last`, is in one of these."""
    mark, joins, names, wanted = Arguments(), "", "b.last_at, b.block, b.last_seq", ""
    for n, (label, value) in enumerate(item for item in filters.items() if item[1]):
        value = split_attempt(value)[0][:ID_PREFIX] if label == "id" else value
        posting = f"p{n}.label = {mark('model' if label == 'model_name' else label)} AND p{n}.value = {mark(value)}"
        joins += f" LEFT JOIN postings AS p{n} ON p{n}.block = b.block AND {posting}"
        names += f", p{n}.first_seq, p{n}.last_seq"
        wanted += f" AND COALESCE(p{n}.first_seq, 0) > 0"  # as an inner join, a planner might start from the postings
    during = f"b.last_{measure} >= {mark(first)} AND b.first_{measure} <= {mark(last)}"
    rows = store.query(f"SELECT {names} FROM blocks AS b {joins} WHERE {during}{wanted} ORDER BY b.block", *mark)
    found = [Span(max(row[1::2]), min(row[2::2]), row[0]) for row in rows]
    [(indexed,)] = store.query("SELECT indexed FROM meta")
    return [*(span for span in found if span.first_seq <= span.last_seq), Span(indexed + 1, END)]


def rows_in(some: Iterable[Span]) -> str:
    """A FROM clause with the start of its WHERE."""
    values = ", ".join(f"({span.first_seq}, {span.last_seq})" for span in some)
    return f"(VALUES {values}) AS spans CROSS JOIN ledger {{}} WHERE seq >= spans.column1 AND seq <= spans.column2"

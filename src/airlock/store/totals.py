"""Totals: sums of the ledger by day or month, so that reports need not read it. `rolling.py` keeps them up."""

from collections.abc import Sequence
from typing import NamedTuple

from airlock.store import index
from airlock.store.base import Row, Store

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

MODEL = ("provider", "model", "model_name")


class Grain(NamedTuple):
    """One way of summing. Its number is stored. Every grain is by team, and counts the calls that lack its labels."""

    number: int
    monthly: bool
    labels: tuple[str, ...] = ()
    detail: str = ""  # a label whose values callers choose, so that it may have as many as there are calls

    def covers(self, labels: set[str]) -> bool:
        return labels <= {"team", "month", "" if self.monthly else "day", self.detail, *self.labels}


GRAINS = (  # smallest first
    Grain(0, monthly=False, labels=MODEL),
    Grain(1, monthly=True, labels=("client", *MODEL)),
    Grain(2, monthly=False, labels=("client", *MODEL)),
    Grain(3, monthly=False, detail="pipeline"),
    Grain(4, monthly=False, detail="tag"),  # a call counts in full under each of its tags
    Grain(5, monthly=True, detail="user"),
)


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

"""Spend by any labels. Whole months and days come from the totals where one fits, and the rest from the ledger."""

from collections.abc import Iterator, Sequence
from datetime import date, timedelta, tzinfo

from msgspec import Struct

from airlock.rules.periods import HOUR, MINUTE, midnight
from airlock.store import index
from airlock.store.base import Row, Store
from airlock.store.labels import Arguments, Filters, column, conditions, each_tag, equals
from airlock.store.rolling import Progress
from airlock.store.totals import GRAINS, LEDGER_SUMS, MEASURES, SUMS, Grain

TIMES = ("month", "day", "hour", "minute")

_ONE_DAY = timedelta(1)
EARLIEST, LATEST = date(1970, 1, 1), date(2199, 12, 31)

Days = tuple[date, date]  # both included


class Range(Struct, frozen=True):
    """Days in the budgets' time zone, and exact times where it does not start or end at midnight."""

    zone: tzinfo
    first: date = EARLIEST
    last: date = LATEST
    since: int | None = None
    until: int | None = None  # not included

    def times(self) -> tuple[int, int]:
        start = midnight(self.first, self.zone) if self.since is None else self.since
        return start, midnight(self.last + _ONE_DAY, self.zone) if self.until is None else self.until

    def hours_start_at(self) -> int:
        """In some zones an hour starts part of the way through UTC's."""
        return midnight(self.last, self.zone) % HOUR


class Query(Struct, frozen=True):
    by: tuple[str, ...]
    during: Range
    filters: Filters = {}
    limit: int = 10**9
    offset: int = 0


def spend(store: Store, query: Query) -> Sequence[Row]:
    """Rows of `query.by` then `MEASURES`: times in order, anything else dearest first. An hour or minute is a time."""
    mark, keys = Arguments(), [f"k{n}" for n in range(len(query.by))]
    parts = " UNION ALL ".join(_parts(store, query, mark))
    if not keys:
        return [[value or 0 for value in store.query(f"SELECT {SUMS} FROM ({parts}) AS parts", *mark)[0]]]
    names, times = ", ".join(keys), [key for key, label in zip(keys, query.by, strict=True) if label in TIMES]
    return store.query(
        f"SELECT {names}, {SUMS} FROM ({parts}) AS parts GROUP BY {names} "
        f"ORDER BY {', '.join([*times, 'nanos DESC', *keys])} LIMIT {query.limit} OFFSET {query.offset}",
        *mark,
    )


def _parts(store: Store, query: Query, mark: Arguments) -> Iterator[str]:
    during = query.during
    whole = (during.first + (during.since is not None) * _ONE_DAY, during.last - (during.until is not None) * _ONE_DAY)
    summed = _summed({*query.by, *query.filters}, whole)
    unsummed = [(during.first, during.last)]
    if summed:
        progress = Progress.of(store)
        for grain, days in summed:
            yield _from_totals(query, grain, days, mark)
            span, lacking = progress.left_out_of(grain, store, mark)
            yield _from_ledger(store, query, days, [span], mark, lacking)
        inside = min(days[0] for _, days in summed), max(days[1] for _, days in summed)
        unsummed = _around(inside, unsummed[0])
    for days in unsummed:
        yield _from_ledger(store, query, days, _spans(store, query, days), mark)


def _spans(store: Store, query: Query, days: Days) -> list[index.Span]:
    """The last few minutes of a busy day are a small part of it."""
    since, until = query.during.since, query.during.until
    spans = index.spans(store, query.filters, "day", days[0].isoformat(), days[1].isoformat())
    if since is None and until is None:
        return spans
    timely = set(index.spans(store, query.filters, "at", since or 0, until or index.END))
    return [span for span in spans if span in timely]


def _summed(labels: set[str], whole: Days) -> list[tuple[Grain, Days]]:
    """The totals that answer for these days, or for the whole months among them."""
    fitting = [grain for grain in GRAINS if grain.covers(labels) and (grain.detail != "tag" or "tag" in labels)]
    daily = next((grain for grain in fitting if not grain.monthly), None)
    months = _whole_months(whole)
    if fitting and fitting[0].monthly and months[0] <= months[1]:
        return [(fitting[0], months), *((daily, days) for days in _around(months, whole) if daily)]
    return [(daily, whole)] if daily and whole[0] <= whole[1] else []


def end_of_month(day: date) -> date:
    return (day.replace(day=1) + 31 * _ONE_DAY).replace(day=1) - _ONE_DAY


def _whole_months(days: Days) -> Days:
    first, last = days
    start = first if first.day == 1 else end_of_month(first) + _ONE_DAY
    return start, (last + _ONE_DAY).replace(day=1) - _ONE_DAY


def _around(inner: Days, outer: Days) -> list[Days]:
    sides = (outer[0], inner[0] - _ONE_DAY), (inner[1] + _ONE_DAY, outer[1])
    return [(first, last) for first, last in sides if first <= last]


def _from_totals(query: Query, grain: Grain, days: Days, mark: Arguments) -> str:
    names = {grain.detail: "detail", "day": "period", "month": "substr(period, 1, 7)"}
    first, last = (day.isoformat()[: 7 if grain.monthly else 10] for day in days)
    during = f"period >= {mark(first)} AND period <= {mark(last)}"
    where = [f"grain = {grain.number}", during]
    if "client" in query.filters and not grain.monthly:  # a seek for each day and team, not a scan of every key's days
        where[1] = f"(period, team) IN (SELECT period, team FROM totals WHERE grain = {GRAINS[0].number} AND {during})"
    where += [equals(label, names.get(label, label), mark(value)) for label, value in query.filters.items()]
    keys = [f"{names.get(label, label)} AS k{n}" for n, label in enumerate(query.by)]
    return f"SELECT {', '.join([*keys, *MEASURES])} FROM totals WHERE {' AND '.join(where)}"


def _from_ledger(
    store: Store, query: Query, days: Days, spans: list[index.Span], mark: Arguments, only: Sequence[str] = ()
) -> str:
    during, by_tag = query.during, "tag" in query.by
    names = {"month": "substr(day, 1, 7)", "minute": f"at - at % {MINUTE}"}
    names["hour"] = f"at - (at - {during.hours_start_at()}) % {HOUR}"
    where = [f"day >= {mark(days[0].isoformat())}", f"day <= {mark(days[1].isoformat())}"]
    where += [f"at {sign} {mark(at)}" for sign, at in ((">=", during.since), ("<", during.until)) if at is not None]
    where += [*only, *conditions(store, query.filters, mark)]
    if by_tag and "tag" in query.filters:
        where.append(f"tag.value = {mark(query.filters['tag'])}")
    keys = [f"{names.get(label) or column(label)} AS k{n}" for n, label in enumerate(query.by)]
    source = index.rows_in(spans).format(f"CROSS JOIN {each_tag(store)}" if by_tag else "")
    groups = f"GROUP BY {', '.join(str(n + 1) for n in range(len(keys)))}" if keys else ""
    return f"SELECT {', '.join([*keys, LEDGER_SUMS])} FROM {source} AND {' AND '.join(where)} {groups}"

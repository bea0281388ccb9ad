"""A spend report: from a range as people write it, to rows in dollars."""

from datetime import date, datetime, timedelta, tzinfo
from typing import Any

import msgspec

from airlock.errors import InvalidValue
from airlock.money import to_usd
from airlock.rules.periods import MINUTE, SECOND, iso
from airlock.store import totals
from airlock.store.base import MEASURES, Store
from airlock.store.verify import verify

_IN_USD = {"nanos": "spent_usd", "estimated": "estimated_usd", "overrun": "overrun_usd", "shadow_nanos": "shadow_usd"}
_AGO = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _bound(text: str, name: str, now: datetime) -> tuple[date, int | None]:
    """A day, and the exact time if one was given."""
    try:
        if text in ("today", "yesterday"):
            return now.date() - timedelta(text == "yesterday"), None
        if text[:-1].isdigit() and text[-1] in _AGO:
            moment = now - timedelta(**{_AGO[text[-1]]: int(text[:-1])})
            return moment.date(), None if text[-1] in "dw" else int(moment.timestamp() * SECOND)
        if len(text) <= 10:
            return date.fromisoformat(text), None
        moment = datetime.fromisoformat(text)
        moment = moment.replace(tzinfo=moment.tzinfo or now.tzinfo).astimezone(now.tzinfo)
        return moment.date(), min(max(0, int(moment.timestamp() * SECOND)), 2**63 - 1)
    except (ValueError, OverflowError):
        raise InvalidValue(
            f"{name} must be a date (2027-01-31), a time (2027-01-31T09:00), an age (90m, 12h, 7d), today or yesterday."
        ) from None


def plan(
    zone: tzinfo, by: str, since: str | None, until: str | None, team: str | None, limit: int, offset: int
) -> totals.SpendQuery:
    """By default, this month. A date as `until` includes that day."""
    if by not in totals.GROUPINGS:
        raise InvalidValue(f"by must be one of {', '.join(totals.GROUPINGS)}.")
    now = datetime.now(zone)
    last, end = _bound(until, "until", now) if until else (now.date(), None)
    first, start = _bound(since, "since", now) if since else (last.replace(day=1), None)
    if first > last:
        raise InvalidValue("since is after until.")
    return totals.SpendQuery(by, first.isoformat(), last.isoformat(), start, end, team, limit, offset)


def report(query: totals.SpendQuery, store: Store) -> dict[str, Any]:
    names, rows = (*query.names(), *MEASURES), []
    for found in totals.spend(store, query):
        pairs = zip(names, found, strict=True)
        rows.append({_IN_USD.get(name, name): to_usd(value) if name in _IN_USD else value for name, value in pairs})
        if query.by == "minute":
            rows[-1]["minute"] = iso(found[0] * MINUTE)
    return {
        "by": query.by,
        "since": query.first_day,
        "until": query.last_day,
        "spend": rows,
        "next": str(query.offset + query.limit) if len(rows) == query.limit else None,
    }


def verification(store: Store) -> dict[str, Any]:
    result = verify(store)
    return {"ok": not result.mismatches, **msgspec.to_builtins(result)}

"""Deleting what is older than the retention period, a little at a time and under the store's lock."""

from datetime import UTC, datetime, timedelta
from typing import Any

from airlock.rules import remains
from airlock.rules.periods import DAY, SECOND
from airlock.rules.records import Account
from airlock.rules.transaction import decode
from airlock.store import index, rolling, totals
from airlock.store.base import Store, as_list

AT_ONCE = 2000
CLIENT_TOTALS_OUTLAST = timedelta(400)  # so that a year can still be compared with the one before

_TOTALS_KEY = "grain, period, team, client, provider, model, model_name, detail"


def retire(store: Store, before: int, most: int = AT_ONCE) -> int:
    """Delete the oldest ledger entries, carrying their sums forward for `verify`. Returns how many."""
    # The last entry stays, or SQLite would use its number again.
    oldest = (
        "SELECT seq, at, nanos, accounts FROM ledger WHERE seq < (SELECT MAX(seq) FROM ledger) ORDER BY seq LIMIT $1"
    )
    expired = [seq for seq, at, _, _ in store.query(oldest, 1) if at < before]
    if not expired:
        return 0
    if expired[0] > rolling.Progress.of(store).rolled:  # traffic is so light that it never filled a block
        rolling.roll_up(store)
    rolled = rolling.Progress.of(store).rolled
    carried: dict[str, int] = {}
    count = upto = 0
    for seq, at, nanos, accounts in store.query(oldest, most):
        if at >= before or seq > rolled:
            break
        count, upto = count + 1, seq
        for account in accounts.split("\n") if nanos else ():
            carried[account] = carried.get(account, 0) + nanos
    add = "ON CONFLICT (account) DO UPDATE SET nanos = carried.nanos + excluded.nanos"
    store.insert("carried", ("account", "nanos"), list(carried.items()), add)
    store.query("DELETE FROM ledger WHERE seq <= $1", upto)
    index.drop(store, upto)
    return count


def thin_totals(store: Store, before: int, most: int = AT_ONCE) -> int:
    """Delete old totals but those by team and model, which grow only with the calendar. Returns how many."""
    ended = datetime.fromtimestamp(max(0, before) // SECOND, UTC).date() - timedelta(1)  # in every time zone
    count = 0
    for grain in totals.GRAINS[1:]:
        kept_from = (ended if grain.detail else ended - CLIENT_TOTALS_OUTLAST).isoformat()[: 7 if grain.monthly else 10]
        row = _TOTALS_KEY if store.dialect.clustered else "ctid"
        old = f"SELECT {row} FROM totals WHERE grain = {grain.number} AND period < $1 LIMIT {most - count}"
        count += len(store.query(f"DELETE FROM totals WHERE ({row}) IN ({old}) RETURNING 1", kept_from))
    return count


def drop_refusals(store: Store, before: int) -> None:
    store.query("DELETE FROM refusals WHERE at < $1", before)


def idle(store: Store, after: str, before: int) -> tuple[dict[str, Any], str]:
    """Of the next records after a key, those last written before a time; and where to go on, or "" at the end.

    An account is not idle while the ledger has an entry for it.
    """
    rows = store.query(
        f"""SELECT key, CASE WHEN written < $2 THEN record END,
            CASE WHEN written < $2 THEN (SELECT nanos FROM carried WHERE account = key) END
        FROM records WHERE key > $1 ORDER BY key LIMIT {AT_ONCE}""",
        after,
        before // DAY,
    )
    newer = store.journaled()
    old = [(key, decode(key, stored), carried or 0) for key, stored, carried in rows if stored and key not in newer]
    found = {key: one for key, one, carried in old if not isinstance(one, Account) or one.spent - one.seeded == carried}
    return found, rows[-1][0] if len(rows) == AT_ONCE else ""


def delete(store: Store, gone: list[str], left: list[remains.Remains]) -> None:
    """What some of the records leave takes the place of anything that they left before."""
    store.query(f"DELETE FROM records WHERE key IN ({store.listed()})", as_list(gone))
    store.query(f"DELETE FROM carried WHERE account IN ({store.listed()})", as_list(gone))
    earlier = [remains.digest(key) for key in gone if remains.may_leave(key)]
    store.query(f"DELETE FROM remains WHERE digest IN ({store.listed('BIGINT')})", as_list(earlier))
    store.insert("remains", remains.Remains._fields, left)


def lacks_calls_since(store: Store, day: str) -> bool:
    """Whether the totals know of a day from this one on that the ledger no longer has."""
    first = "SELECT day FROM ledger ORDER BY seq LIMIT 1"
    return bool(
        store.query(f"SELECT 1 FROM totals WHERE grain = 0 AND period >= $1 AND period < ({first}) LIMIT 1", day)
    )

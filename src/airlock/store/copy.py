"""Copy one store into another, whole: to move to PostgreSQL, to back up, or to restore."""

from airlock.errors import ConfigError
from airlock.store.base import DIMENSIONS, LEDGER_COLUMNS, MEASURES, Store
from airlock.store.verify import PAGE, pages

_TOTALS_KEY = ("by_pipeline", "day", *DIMENSIONS)
_TOTALS = (*_TOTALS_KEY, *MEASURES, "first_seq", "last_seq")


def copy_store(source: Store, target: Store) -> int:
    """One moment of `source`, in one transaction of `target`. Returns the number of ledger entries."""
    source.snapshot()
    target.snapshot()
    try:
        target.query("UPDATE meta SET rolled = $1", source.query("SELECT rolled FROM meta")[0][0])  # takes the lock
        if target.query("SELECT 1 FROM ledger LIMIT 1") or target.query("SELECT 1 FROM records LIMIT 1"):
            raise ConfigError(f"{target.name} is not empty. Airlock copies only into a store that was never used.")
        entries = 0
        for table, columns, start in (
            ("records", ("key", "value"), ""),
            ("carried", ("account", "nanos"), ""),
            ("ledger", ("seq", *LEDGER_COLUMNS), 0),
        ):
            for rows in pages(source, table, ", ".join(columns), start):
                target.insert(table, columns, [tuple(row) for row in rows])
                entries += len(rows) if table == "ledger" else 0

        key, after = ", ".join(_TOTALS_KEY), (-1, *[""] * (len(_TOTALS_KEY) - 1))
        marks = ", ".join(f"${n + 1}" for n in range(len(after)))
        sql = f"SELECT {', '.join(_TOTALS)} FROM totals WHERE ({key}) > ({marks}) ORDER BY {key} LIMIT {PAGE}"
        while totals := [tuple(row) for row in source.query(sql, *after)]:
            target.insert("totals", _TOTALS, totals)
            after = totals[-1][: len(after)]
        target.commit([], [], [])
        return entries
    finally:
        source.rollback()
        target.rollback()

"""Copy one store into another, whole: to move to PostgreSQL, to back up, or to restore."""

from airlock.errors import ConfigError
from airlock.rules.transaction import key_range
from airlock.store import refusals
from airlock.store.base import LEDGER_COLUMNS, Store
from airlock.store.rolling import Progress
from airlock.store.totals import MEASURES

TABLES = {
    "records": ("key", "record", "written"),
    "carried": ("account", "nanos"),
    "remains": ("digest", "spent", "terms"),
    "ledger": ("seq", *LEDGER_COLUMNS),
    "totals": ("grain", "period", "team", "client", "provider", "model", "model_name", "detail", *MEASURES),
    "blocks": ("block", "last_seq", "first_at", "last_at", "first_day", "last_day"),
    "postings": ("block", "label", "value", "first_seq", "last_seq"),
    "refusals": ("seq", *refusals.COLUMNS),
}


def copy_store(source: Store, target: Store) -> int:
    """One moment of `source`, in one transaction of `target`. Returns the number of ledger entries."""
    try:
        source.snapshot()
        target.snapshot()
        Progress.of(source).save(target)  # takes the lock
        if target.query("SELECT 1 FROM ledger LIMIT 1") or target.scan(*key_range(""), 1):
            raise ConfigError(f"{target.name} is not empty. Airlock copies only into a store that was never used.")
        entries = 0
        for table, columns in TABLES.items():
            order = "ORDER BY seq" if "seq" in columns else ""
            for rows in source.pages(f"SELECT {', '.join(columns)} FROM {table} {order}"):
                target.insert(table, columns, rows)
                entries += len(rows) if table == "ledger" else 0
        target.commit(list(source.journaled().items()), [], [])
        return entries
    finally:
        source.rollback()
        target.rollback()

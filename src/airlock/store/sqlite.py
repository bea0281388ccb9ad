"""The embedded store: one file, shared by any number of processes on one host."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import apsw

from airlock.errors import ConfigError, StoreUnavailable
from airlock.rules.ledger import Entry
from airlock.rules.periods import DAY, MILLISECOND
from airlock.store.base import (
    LEDGER_COLUMNS,
    PAGE,
    SCHEMA_VERSION,
    START_UP_SECONDS,
    TIMEOUT_SECONDS,
    Dialect,
    Identity,
    Row,
    Store,
)
from airlock.store.entries import LITERALS, to_bind
from airlock.store.journal import JOURNALED, Journal, Line, Step, Stored
from airlock.store.migrations import migrate
from airlock.store.sqlite_file import APPLICATION_ID, FileWatch, inode

ROWS_PER_STATEMENT = 32  # each statement gives up the GIL, and each size of statement is compiled once
BUSY, CHECK_WHEN_BUSY = 16, 50 * MILLISECOND  # after smaller batches, each looks whether the file is still there

# An automatic index would read the whole ledger to answer a search that has been narrowed to a few of its rows.
_SETTINGS = "PRAGMA journal_size_limit=67108864; PRAGMA cache_size=-12000; PRAGMA automatic_index=OFF"


@lru_cache(maxsize=512)
def _insert_sql(table: str, columns: tuple[str, ...], rows: int, width: int, on_conflict: str) -> str:
    """OR FAIL spares SQLite a journal for the statement. Any failure rolls the whole transaction back."""
    rest = "" if width == len(columns) else LITERALS[width]
    values = ",".join([f"({','.join('?' * width)}{rest})"] * rows)
    return f"INSERT OR FAIL INTO {table} ({','.join(columns)}) VALUES {values} {on_conflict}"


@lru_cache(maxsize=128)
def _put_sql(rows: int, today: int) -> str:
    values = ",".join([f"(?,?,{today})"] * rows)
    return (
        f"INSERT OR FAIL INTO records (key, record, written) VALUES {values} "
        f"ON CONFLICT DO UPDATE SET record = excluded.record, written = {today}"
    )


class SqliteStore(Store):
    in_process = True
    dialect = Dialect(
        name="sqlite",
        serial="INTEGER",
        key="TEXT",
        bytewise="",
        blob="BLOB",
        clustered="WITHOUT ROWID",
        each="json_each({})",
        totals_key="",
        together="concat_ws(char(9), {})",  # one text sorts faster than several
    )

    def __init__(
        self,
        path: Path | None,
        clock: Callable[[], int] = time.time_ns,
        identity: Identity | None = None,
        synced: bool = True,
    ) -> None:
        """With no path it is a temporary file, which keeps memory flat and is gone when the store closes."""
        self.name = str(path or "memory://")
        self.private = path is None
        self.identity = identity
        self._path, self._clock, self._synced = path, clock, synced
        self._watch = path and FileWatch(path)
        self._db: apsw.Connection | None = None
        self._version: int | None = None  # SQLite's count of others' commits, as last reported
        self._checked_version: int | None = None  # and when `meta` was last read
        self._journal = Journal()
        self._replayed_version: int | None = None  # and when the journal was last read under the lock
        self._locked = self._busy = False
        self._file_checked_at = 0
        self._patience = TIMEOUT_SECONDS
        self._give_up_at = 0.0

    def _connect(self) -> apsw.Connection:
        self._check_file()
        self._watch = self._path and FileWatch(self._path)  # until we connect, the log is another's to delete
        flags = apsw.SQLITE_OPEN_READWRITE | (0 if self._path else apsw.SQLITE_OPEN_CREATE)
        db = apsw.Connection(str(self._path or ""), flags, statementcachesize=256)
        db.set_busy_handler(self._wait_for_lock)
        syncing = "PRAGMA synchronous=FULL; PRAGMA fullfsync=ON" if self._synced else "PRAGMA synchronous=OFF"
        db.execute(f"{syncing}; {_SETTINGS}").fetchall()
        self._db, self._version, self._checked_version = db, None, None
        return db

    def _check_file(self) -> None:
        if self._watch and self.identity and not self._watch.is_same(self.identity.file, self.identity.number):
            raise self.gone()

    def _check_meta(self) -> None:
        self.check_same(*self._run("SELECT schema_version, identity FROM meta")[0])

    def _wait_for_lock(self, tries: int) -> bool:
        """Poll at a steady rate. SQLite's own growing back-off starves whoever has waited longest."""
        if not tries:
            self._give_up_at = time.monotonic() + self._patience
        time.sleep(random.uniform(0.0001, 0.001))
        return time.monotonic() < self._give_up_at

    def _run(self, sql: str, arguments: Sequence[Any] = ()) -> list[Any]:
        try:
            return (self._db or self._connect()).execute(sql, arguments).fetchall()
        except apsw.Error as error:
            self._replayed_version = None
            self.rollback()
            raise StoreUnavailable(f"{self.name}: {error}") from error

    def prepare(self, upgrade: bool = True) -> None:
        if self._path and not self.identity:
            self._make_file(self._path)
        self._patience = TIMEOUT_SECONDS if self.identity else START_UP_SECONDS
        self._run("BEGIN IMMEDIATE")
        version = self._stored_version()
        self.outdated = version < SCHEMA_VERSION and not upgrade
        if self.outdated:
            self.rollback()
            return
        self._migrate(version)
        self._check_meta()
        [(number,)] = self._run("SELECT identity FROM meta; COMMIT")
        if self._path:
            self._use_write_ahead_log()
        self.identity = Identity(number, inode(self._path) if self._path else None)
        self._patience = TIMEOUT_SECONDS

    def _make_file(self, path: Path) -> None:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():  # closing any descriptor of an open database would drop its locks
                path.touch(mode=0o600)
        except OSError as error:
            raise StoreUnavailable(f"{self.name}: {error.strerror}") from error

    def _stored_version(self) -> int:
        version = 0
        if self._run("SELECT 1 FROM sqlite_schema LIMIT 1"):
            if self._run("PRAGMA application_id") != [(APPLICATION_ID,)]:
                raise ConfigError(f"{self.name} is another program's database. Give Airlock a file of its own.")
            [(version,)] = self._run("SELECT schema_version FROM meta")
        self.check_openable(version)
        return version

    def _migrate(self, version: int) -> None:
        if version < SCHEMA_VERSION:
            migrate(self, version, self._clock() // DAY)
            [(number,)] = self._run("SELECT identity FROM meta")
            self._run(f"PRAGMA application_id={APPLICATION_ID}; PRAGMA user_version={number}")

    def _use_write_ahead_log(self) -> None:
        tries = 0
        while True:  # this switch reports a busy file at once, without asking the busy handler
            try:
                self._run("PRAGMA journal_mode=WAL")
                return
            except StoreUnavailable as error:
                if not isinstance(error.__cause__, apsw.BusyError) or not self._wait_for_lock(tries):
                    raise
                tries += 1

    def begin(self) -> int:
        [(version,)] = self._run("BEGIN IMMEDIATE; PRAGMA data_version")
        now = self._clock()
        if not (self._busy and 0 <= now - self._file_checked_at < CHECK_WHEN_BUSY):
            self._busy = False
            self._check_file()
            self._file_checked_at = now
        if version != self._checked_version:
            self._check_meta()
        self._checked_version, self._locked = version, True
        return now

    def written_by_others(self) -> bool:
        version = self._checked_version if self._locked else self._run("PRAGMA data_version")[0][0]
        changed, self._version = version != self._version, version
        return changed

    def _where_key_in(self, sql: str, keys: Sequence[str]) -> list[Any]:
        rows = []
        for start in range(0, len(keys), ROWS_PER_STATEMENT):
            some = keys[start : start + ROWS_PER_STATEMENT]
            rows += self._run(f"{sql} FROM records WHERE key IN (?{',?' * (len(some) - 1)})", some)
        return rows

    def _read_journal(self) -> Journal:
        journal, version = self._journal, self._checked_version if self._locked else None
        if version is None or version != self._replayed_version:
            for row in self._run("SELECT * FROM journal WHERE seq > ? ORDER BY seq", (journal.last.seq,)):
                journal.replay(Line(*row))
            self._replayed_version = version
        return journal

    def journaled(self) -> Mapping[str, bytes]:
        return self._read_journal().records

    def journal_predates(self, day: int) -> bool:
        return self._read_journal().predates(day)

    def load(self, keys: Sequence[str]) -> list[tuple[str, bytes]]:
        found, rest = self._read_journal().load(keys)
        return found + self._where_key_in("SELECT key, record", rest)

    def scan(self, after: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        journal = self._read_journal()
        return journal.over(super().scan(after, before, limit), after, before, limit)

    def commit(self, puts: list[tuple[str, bytes]], deletes: list[str], entries: list[Entry]) -> None:
        """Deleting first frees the room that new holds take, and keys in order touch each page once."""
        self._where_key_in("DELETE", deletes)
        today, journal = self._clock() // DAY, self._read_journal()
        changes = {key: record for key, record in puts if key.startswith(JOURNALED)}
        self._put(sorted([put for put in puts if put[0] not in changes], key=itemgetter(0)), today)
        if step := journal.next_step(changes, today):
            self._write_journal(step)
        self.insert("ledger", LEDGER_COLUMNS, to_bind(entries))
        self._run("COMMIT")
        self._locked, self._busy = False, len(entries) >= BUSY
        if step:
            journal.replay(step.line, changes)

    def _put(self, puts: list[Stored], day: int) -> None:
        for start in range(0, len(puts), ROWS_PER_STATEMENT):
            some = puts[start : start + ROWS_PER_STATEMENT]
            self._run(_put_sql(len(some), day), list(chain.from_iterable(some)))

    def _write_journal(self, step: Step) -> None:
        self._put(step.fold, step.written)
        if step.drop_to:
            self._run("DELETE FROM journal WHERE seq <= ?", (step.drop_to,))
        self._run("INSERT OR FAIL INTO journal VALUES (?,?,?,?,?)", step.line)

    def rollback(self) -> None:
        self._locked = False
        try:
            if self._db and self._db.in_transaction:
                self._db.execute("ROLLBACK")
        except apsw.Error:
            self.close()

    def snapshot(self) -> None:
        if self.outdated:
            self._run("BEGIN IMMEDIATE")
            self._migrate(self._stored_version())
        else:
            self._run("BEGIN")
            self._check_meta()

    def query(self, sql: str, *arguments: object) -> Sequence[Row]:
        return self._run(sql.replace("$", "?"), arguments)

    def pages(self, sql: str) -> Iterator[Sequence[Row]]:
        try:
            cursor = (self._db or self._connect()).execute(sql)
            while rows := list(islice(cursor, PAGE)):
                yield rows
        except apsw.Error as error:
            raise StoreUnavailable(f"{self.name}: {error}") from error

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = "") -> None:
        for start in range(0, len(rows), ROWS_PER_STATEMENT):
            some = rows[start : start + ROWS_PER_STATEMENT]
            sql = _insert_sql(table, tuple(columns), len(some), len(some[0]), on_conflict)
            self._run(sql, list(chain.from_iterable(some)))

    def write_from(self, name: str, select: str, inserts: Sequence[str], *arguments: int) -> None:
        self.query(f"CREATE TEMP TABLE IF NOT EXISTS {name} AS {select} LIMIT 0", *arguments)
        self.query(f"INSERT OR FAIL INTO {name} {select}", *arguments)
        self._run(";".join([*inserts, f"DELETE FROM {name}"]))

    def twin(self) -> Self:
        twin = type(self)(self._path, self._clock, self.identity, self._synced)
        twin._journal = self._journal.fork()
        return twin

    def close(self) -> None:
        db, self._db, self._locked = self._db, None, False
        self._journal, self._replayed_version = Journal(), None
        self._watch = self._path and FileWatch(self._path)
        if db:
            db.close(force=True)

"""What every store owes the engine.

Every method raises `StoreUnavailable` when the database does not answer in time, or is no longer the one that was
opened. After that the transaction is over, and the next call reconnects. SQL outside the two stores is written once,
in what both dialects accept, with `$1`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import msgspec

from airlock.errors import ConfigError, StoreUnavailable
from airlock.rules.ledger import Entry
from airlock.rules.remains import Remains

SCHEMA_VERSION = 3
TIMEOUT_SECONDS = 1.5  # leaves time to answer 503 within 2 s
START_UP_SECONDS = 60.0  # another process may be migrating

PAGE = 5000

LEDGER_COLUMNS = Entry.__struct_fields__

Row = Sequence[Any]


def as_list(items: Sequence[int | str]) -> str:
    return msgspec.json.encode(items).decode()


class Dialect(NamedTuple):
    """The little that SQLite and PostgreSQL spell differently."""

    name: str
    serial: str
    key: str  # text that sorts by its bytes
    bytewise: str  # makes other text sort so
    blob: str
    clustered: str
    each: str  # a table of the strings in a JSON array, in a column named `value`
    totals_key: str
    together: str  # groups by a list of columns


class Identity(NamedTuple):
    """What tells a store from one that has taken its place."""

    number: int
    file: tuple[int, int] | None = None  # the device and inode


class Store(ABC):
    name: str  # for messages: holds no password
    dialect: Dialect
    identity: Identity | None = None  # once it is known, no other store is accepted and none is created
    outdated = False  # opened only to read, so each snapshot migrates it and `rollback` takes that back
    in_process = False  # a read is a function call, not a round trip
    private = False  # no other connection can reach it
    up_since = 0  # when the database last started, by its own clock

    @abstractmethod
    def prepare(self, upgrade: bool = True) -> None:
        """Create or migrate the schema if need be. Safe when several processes start together."""

    @abstractmethod
    def begin(self) -> int:
        """Take the store-wide lock. Returns the time, by the one clock that all the store's users share."""

    @abstractmethod
    def written_by_others(self) -> bool:
        """Whether anyone else may have committed since this was last asked."""

    @abstractmethod
    def load(self, keys: Sequence[str]) -> list[tuple[str, bytes]]: ...

    @abstractmethod
    def commit(self, puts: list[tuple[str, bytes]], deletes: list[str], entries: list[Entry]) -> None:
        """Write, and return once it is on disk. If this raises, the writes may or may not have been applied.

        No balance is among `deletes`: only retention deletes those.
        """

    @abstractmethod
    def rollback(self) -> None:
        """Never raises."""

    @abstractmethod
    def snapshot(self) -> None:
        """Begin a read that sees one moment, blocks nobody and may take long. `rollback` ends it."""

    @abstractmethod
    def query(self, sql: str, *arguments: object) -> Sequence[Row]: ...

    @abstractmethod
    def pages(self, sql: str) -> Iterator[Sequence[Row]]:
        """An answer of any size, a part at a time."""

    @abstractmethod
    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = "") -> None: ...

    @abstractmethod
    def write_from(self, name: str, select: str, inserts: Sequence[str], *arguments: int) -> None:
        """Run a query once, then several inserts that read its answer under a name."""

    @abstractmethod
    def twin(self) -> Self:
        """Another connection to the same store. Ask on the thread that uses this one."""

    @abstractmethod
    def close(self) -> None: ...

    def scan(self, after: str, before: str, limit: int) -> list[tuple[str, bytes]]:
        sql = "SELECT key, record FROM records WHERE key > $1 AND key < $2 ORDER BY key LIMIT $3"
        return [(key, record) for key, record in self.query(sql, after, before, limit)]

    def journaled(self) -> Mapping[str, bytes]:
        """The records that the `records` table lacks or has an older value of. `load` and `scan` allow for them."""
        return {}

    def journal_predates(self, day: int) -> bool:
        """Whether some of those were changed before this day. A few more commits will have moved them to the table."""
        return False

    def load_remains(self, digests: Sequence[int]) -> list[Remains]:
        sql = f"SELECT digest, spent, terms FROM remains WHERE digest IN ({self.listed('BIGINT')})"
        return [Remains(*row) for row in self.query(sql, as_list(digests))]

    def listed(self, kind: str = "TEXT") -> str:
        """A query for the items of `$1`, which is given `as_list`."""
        return f"SELECT CAST(value AS {kind}) FROM {self.dialect.each.format('$1')} AS items"

    def check_openable(self, version: int) -> None:
        """`version` is 0 where there is no schema yet."""
        if version > SCHEMA_VERSION:
            raise ConfigError(self._too_new(version))
        if version < SCHEMA_VERSION and self.identity:
            raise self.gone()

    def check_same(self, version: int, number: int) -> None:
        """Part of every transaction, so that a process stops writing as soon as the store is no longer its own."""
        if self.identity and number != self.identity.number:
            raise self.gone()
        if version != SCHEMA_VERSION:
            self.rollback()
            raise StoreUnavailable(self._too_new(version))

    def gone(self) -> StoreUnavailable:
        self.rollback()
        return StoreUnavailable(
            f"{self.name} was deleted or replaced while Airlock was using it. Put it back, or restart Airlock to use "
            "what is there now, which forgets any spend that it lacks."
        )

    def _too_new(self, version: int) -> str:
        return (
            f"{self.name} has schema version {version}, and this Airlock reads version {SCHEMA_VERSION}. "
            "Upgrade Airlock."
        )

"""What a rule is handed: the records, and a place to say what it changed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, Protocol

import msgspec

from airlock.rules import keys, remains
from airlock.rules.ledger import Entry
from airlock.rules.policy import Audience, BudgetRule
from airlock.rules.records import BLANKS, KINDS

MOST_KEPT = 200_000
MOST_PASSING = 8192
PAGE = 2000

_DECODERS = {kind: msgspec.json.Decoder(record) for kind, record in KINDS.items()}
_PAST_EVERY_ID = "\U0010ffff"


class Source(Protocol):
    def load(self, keys: Sequence[str]) -> Iterable[tuple[str, bytes]]: ...

    def scan(self, after: str, before: str, limit: int) -> Iterable[tuple[str, bytes]]: ...

    def load_remains(self, digests: Sequence[int]) -> Iterable[remains.Remains]: ...


def decode(key: str, stored: bytes) -> Any:
    return _DECODERS[keys.kind(key)].decode(stored)


def key_range(prefix: str, after: str = "") -> tuple[str, str]:
    return max(prefix, after), prefix + _PAST_EVERY_ID


class Records(dict[str, Any]):
    """A cache that fills itself."""

    def __init__(self, fetch: Callable[[Sequence[str]], object]) -> None:
        self._fetch = fetch

    def __missing__(self, key: str) -> Any:
        self._fetch((key,))
        return self[key]


class Transaction:
    """A rule checks first and changes records only once it has decided, so a refusal writes nothing."""

    def __init__(self, source: Source, node: str = "") -> None:
        self._source, self.node = source, node
        self.audience: Audience = "gateway"
        self.used = ""  # the highest of this process's ids that an earlier batch may have stored
        self.records = Records(self.fetch)
        self.limits: dict[object, Any] = {}  # by gate or meter; they refer to records too
        self.lineages: dict[object, Any] = {}  # those of recent runs, until any of their records is replaced
        self.rulebook: Any = None
        self.undeclared: set[BudgetRule] = set()  # rules of this process's file that need a book
        self.changed: set[str] = set()
        self.entries: list[Entry] = []
        self.freed: list[str] = []  # keys whose waiters should look again
        self.notices: list[dict[str, Any]] = []  # events for the operator
        self.refusing: dict[str, Any] = {}  # budgets that have refused a call, and admitted none since
        self.kept: set[str] = set()  # records that stay cached until `unbind`
        self._trimmed = 0  # how many of the oldest records are known to be kept
        self._stamps = count(1)

    def fetch(self, wanted: Iterable[str]) -> list[str]:
        """Load those that are not cached, at once, and return their keys. A cached record is never replaced."""
        records = self.records
        if not (missing := list({key for key in wanted if key not in records})):
            return missing
        edition = [] if keys.EDITION in records or keys.EDITION in missing else [keys.EDITION]
        stored = dict(self._source.load(missing + edition))
        absent = []
        for key in missing + edition:
            if key in stored:
                records[key] = decode(key, stored[key])
            else:
                blank = BLANKS.get(keys.kind(key))
                records[key] = blank and blank()
                absent.append(key)
        if absent and records[keys.EDITION].has_remains:
            self._revive(absent)
        return missing

    def _revive(self, absent: list[str]) -> None:
        if runs := {remains.digest(key): key for key in absent if remains.may_leave(key)}:
            blanks = {key: self.records.pop(key) for key in runs.values()}  # none stays cached if the store fails
            found = {runs[one.digest]: remains.revive(one) for one in self._source.load_remains(list(runs))}
            self.records.update(blanks | found)

    def keep(self, wanted: Sequence[str]) -> None:
        """Load records, and keep them cached until `unbind`."""
        self.fetch(wanted)
        self.kept.update(wanted)

    def trim(self) -> None:
        """Bound the cache, between batches. Records of ids that come and go make way for those that plans use."""
        records = self.records
        if len(self.kept) > MOST_KEPT:
            self.forget()
        elif len(records) > len(self.kept) + MOST_PASSING:
            newer = [records.popitem() for _ in range(len(records) - self._trimmed)]
            records.update([item for item in newer if item[0] in self.kept])
            self._trimmed = len(records)
            self.lineages.clear()

    def forget(self) -> None:
        self.records.clear()
        self.unbind()

    def evict(self, unchanged: Iterable[str]) -> None:
        """These records were deleted behind the cache."""
        self.lineages.clear()
        for key in unchanged:
            self.records.pop(key, None)
            if key in self.kept:
                self.unbind()

    def unbind(self) -> None:
        """Have plans read their records and limits afresh."""
        if self.rulebook:
            self.rulebook.release_plans()
        self.kept.clear()
        self._trimmed = 0
        self.limits.clear()
        self.lineages.clear()

    def new_stamp(self) -> str:
        """Never repeats, even after a transaction that was rolled back."""
        return f"{self.node}-{next(self._stamps)}"

    def edit(self, key: str) -> Any:
        """A record that is about to be changed in place."""
        self.changed.add(key)
        return self.records[key]

    def put(self, key: str, record: object) -> None:
        """Store a record, or with None delete it."""
        if key in self.kept and record is not self.records.get(key):
            self.unbind()
        self.records[key] = record
        self.changed.add(key)

    def scan(self, prefix: str, limit: int = 10_000, after: str = "", before: str = "") -> list[tuple[str, Any]]:
        """The records under a prefix in key order, with this transaction's changes."""
        low, high = key_range(prefix, after)
        high = before or high
        mine = {key for key in self.changed if low < key < high}
        for key, stored in self._source.scan(low, high, limit + len(mine)):
            if key not in self.records:
                self.records[key] = decode(key, stored)
            mine.add(key)
        return [(key, self.records[key]) for key in sorted(mine) if self.records[key] is not None][:limit]

    def scan_all(self, prefix: str, after: str = "") -> Iterator[tuple[str, Any]]:
        while True:
            yield from (page := self.scan(prefix, PAGE, after))
            if len(page) < PAGE:
                return
            after = page[-1][0]

    def drop_changes(self) -> None:
        self.changed, self.entries, self.freed, self.notices = set(), [], [], []

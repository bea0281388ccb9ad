"""Lets a SQLite commit write one row for all the balances that it changes.

Each caller's balances are on a different page of `records`, and SQLite writes whole pages. So a commit appends them to
the `journal` table instead, and every connection keeps what the journal says in memory, ahead of `records`. The rows
fall into eras. When one ends, the next commits each fold a slice of it into `records`, in key order, so that a page is
written once for many calls. The commit that folds the last slice deletes the era's rows.

The rows alone give all the state, so any process can go on from where another was killed.
"""

from bisect import bisect_right
from collections import ChainMap
from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple, Self

import msgspec

from airlock.rules import keys
from airlock.rules.records import SCOPES
from airlock.rules.transaction import key_range

# What calls change and never delete, and of which there may be many.
JOURNALED = (*map(keys.under, (*SCOPES, "answers")), keys.pace("client", ""), keys.pace("team", ""))

# An era ends once folding it is cheap beside having written it, or it would be slow for a new process to read.
LEAST_BYTES, BYTES_FOR_EACH_KEY, MOST_BYTES = 32 << 10, 1 << 10, 6 << 20
LEAST_SLICE = 512

_RANGES = tuple(map(key_range, JOURNALED))
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(dict[str, bytes]).decode

Stored = tuple[str, bytes]


class Line(NamedTuple):
    """A row of the table."""

    seq: int
    era: int
    day: int  # of the latest change
    folded: str | None  # the last key of the era before that is in `records`. None when they all are.
    changes: bytes


class Step(NamedTuple):
    """What one commit writes."""

    line: Line
    fold: list[Stored]
    written: int  # the day to give those
    drop_to: int  # the last row to delete, or 0


class Journal:
    def __init__(self) -> None:
        self.last = Line(seq=0, era=0, day=0, folded=None, changes=b"")
        self._newer: dict[str, bytes] = {}
        self._size = 0
        self._ended = self.last  # the last row of the era that is being folded
        self._older: dict[str, bytes] = {}  # what that era says; never changed
        self._order: list[str] = []

    def fork(self) -> Self:
        """For another connection, which then has only later rows to read."""
        other = copy(self)
        other._newer = self._newer.copy()
        return other

    @property
    def records(self) -> Mapping[str, bytes]:
        return ChainMap(self._newer, self._older)

    def predates(self, day: int) -> bool:
        """Whether an era that was last written to before this day has yet to be folded."""
        return bool((self._older and self._ended.day < day) or (self._newer and self.last.day < day))

    def replay(self, line: Line, changes: dict[str, bytes] | None = None) -> None:
        """Rows come in order. Any that were missed are of eras that a later row says are folded."""
        if line.era != self.last.era:
            self._ended, self._older, self._order = self.last, self._newer, []
            self._newer, self._size = {}, 0
        if line.folded is None:
            self._older, self._order = {}, []
        self._newer.update(_decode(line.changes) if changes is None else changes)
        self._size += len(line.changes)
        self.last = line

    def next_step(self, changes: dict[str, bytes], today: int) -> Step | None:
        """Changes nothing that a failed commit would have to undo."""
        last = self.last
        era, folded, fold, drop_to = last.era, last.folded, [], 0
        if folded is not None:
            self._order = order = self._order or sorted(self._older)
            start = bisect_right(order, folded)
            end = start + max(LEAST_SLICE, len(changes))
            fold = [(key, self._older[key]) for key in order[start:end]]
            folded, drop_to = (order[end - 1], 0) if end < len(order) else (None, self._ended.seq)
        elif self._newer and (today != last.day or self._is_long()):
            era, folded = era + 1, ""
        elif not changes:
            return None
        line = Line(last.seq + 1, era, today if changes else last.day, folded, _encode(changes))
        return Step(line, fold, self._ended.day, drop_to)

    def _is_long(self) -> bool:
        return self._size >= min(MOST_BYTES, LEAST_BYTES + BYTES_FOR_EACH_KEY * len(self._newer))

    def load(self, wanted: Sequence[str]) -> tuple[list[Stored], list[str]]:
        """Those that it has, and the keys of the rest."""
        found, rest = [], []
        for key in wanted:
            if record := self._newer.get(key) or self._older.get(key):
                found.append((key, record))
            else:
                rest.append(key)
        return found, rest

    def over(self, rows: list[Stored], after: str, before: str, limit: int) -> list[Stored]:
        """The answer to a scan, from that of `records`."""
        if not any(after < high and low < before for low, high in _RANGES):
            return rows
        if rows and len(rows) == limit:
            before = rows[-1][0] + "\0"
        merged = dict(rows)
        for era in (self._older, self._newer):
            merged.update([(key, era[key]) for key in era if after < key < before])
        return sorted(merged.items())[:limit]

"""What the store says of budget rules and pauses, which every process therefore sees in the same order.

Each rule has a *book* of accounts. Every process charges every book that is open, also those of rules that only another
process's file has, so a book is whole wherever it is enforced. A file's limits stay in the file; a rule made at run
time keeps its limit in its book. A book is tied to which calls it counts, so a rule that comes to count other calls
gets a new one. It opens once the ledger has been counted into it (`engine/counting.py`).

Any change gives the store's `Edition` a new stamp, so a process needs one record to know that its copy is current.
"""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any
from zoneinfo import ZoneInfo

from msgspec.structs import replace

from airlock.rules import keys
from airlock.rules.labels import Index, Labels, may_match
from airlock.rules.periods import DAY, Period
from airlock.rules.policy import BudgetRule, Client
from airlock.rules.records import Book, Edition
from airlock.rules.transaction import Transaction

NOT_BEGUN = -1
_RENEW_AFTER = DAY
_CLOSE_AFTER = 40 * DAY
_CLOSE_ENDLESS_AFTER = 400 * DAY  # the ledger may no longer hold what it would take to count one again


def rule_of(book: Book) -> BudgetRule:
    return BudgetRule(
        name=book.name,
        limit=book.limit,
        per=book.per,
        match=book.match,
        period=Period.parse(book.period, ZoneInfo(book.zone)) if book.period else None,
        shadow=book.shadow,
    )


class Rulebook:
    """One edition, arranged for admission."""

    def __init__(self, stamp: str = "", books: Iterable[Book] = (), paused: Iterable[str] = ()) -> None:
        self.stamp, self.paused = stamp, set(paused)
        self.books = {book.serial: book for book in books}
        self.rules = {serial: rule_of(book) for serial, book in self.books.items()}
        self.unopened = {serial for serial, book in self.books.items() if not book.opened_at}
        self.index = Index(self.rules)
        self.by_user = {name: tuple(found) for (label, name), found in self.index.filed.items() if label == "user"}
        self.names_runs = any(label in ("pipeline", "task") for label, _ in self.index.filed)
        self.declared = {self.rules[n].shape: book for n, book in self.books.items() if not book.run_time}
        self.closes_at = min(map(_closes_at, self.declared.values()), default=None)
        self.plans: dict[object, Any] = {}
        self.bound: dict[object, Any] = {}  # those of them that refer to records
        self._policies: dict[tuple[int, int], tuple[object, dict[int, BudgetRule], list[BudgetRule]]] = {}

    def release_plans(self) -> None:
        """At once, or each idle client would keep its own old copy of the records that all clients share."""
        while self.bound:
            self.bound.popitem()[1].release()

    def _sort_out(self, rules: Iterable[BudgetRule], now: int) -> tuple[dict[int, BudgetRule], list[BudgetRule]]:
        books = [(self.declared.get(rule.shape), rule) for rule in rules]
        return (
            {book.serial: rule for book, rule in books if book},
            [rule for book, rule in books if not book or now > book.seen_at + _RENEW_AFTER],
        )

    def from_file(self, client: Client, now: int) -> tuple[Mapping[int, BudgetRule], list[BudgetRule]]:
        """The client's rules by their books' serials, and those that need `declare`."""
        shared = client.policy.rules
        if (key := (id(shared), now // DAY)) not in self._policies:
            if len(self._policies) > 16:
                self._policies.clear()
            self._policies[key] = (shared, *self._sort_out(shared, now))
        _, known, undeclared = self._policies[key]
        if not client.rules:
            return known, undeclared
        own, more = self._sort_out(client.rules, now)
        return ChainMap(own, known), undeclared + more  # not a copy of the file's rules for each client

    def in_force(self, client: Client, known: Labels, now: int) -> dict[int, BudgetRule]:
        """The rules that limit a client's calls, as far as these labels tell."""
        rules = {n: self.rules[n] for n, book in self.books.items() if book.run_time}
        rules.update(self.from_file(client, now)[0])
        return {n: rule for n, rule in rules.items() if n not in self.unopened and may_match(rule, known)}

    def made_at_run_time(self, name: str) -> list[Book]:
        """The book in force, and after it any that is being counted to replace it."""
        return sorted((b for b in self.books.values() if b.run_time and b.name == name), key=lambda b: b.serial)


def _closes_at(book: Book) -> int:
    return book.seen_at + (_CLOSE_AFTER if book.period else _CLOSE_ENDLESS_AFTER)


def last_known(txn: Transaction) -> Rulebook:
    """Reads nothing, so it may be out of date."""
    if txn.rulebook is None:
        txn.rulebook = Rulebook()
    found: Rulebook = txn.rulebook
    return found


def current(txn: Transaction) -> Rulebook:
    found: Rulebook | None = txn.rulebook
    stamp = txn.records[keys.EDITION].stamp
    if found is None or found.stamp != stamp:
        books = [book for _, book in txn.scan_all(keys.BOOKS)] if stamp else []
        paused = [key for key, _ in txn.scan_all(keys.PAUSES)] if stamp else []
        found = txn.rulebook = Rulebook(stamp, books, paused)
    return found


def revise(txn: Transaction) -> Edition:
    """Make every process read the rules again, and judge its waiting calls by them."""
    edition: Edition = txn.edit(keys.EDITION)
    edition.stamp = txn.new_stamp()
    return edition


def _begin_book(txn: Transaction, rule: BudgetRule, run_time: bool, now: int) -> None:
    edition = revise(txn)
    edition.serial += 1
    edition.counting[edition.serial] = NOT_BEGUN
    book = Book(
        serial=edition.serial,
        name=rule.name,
        per=rule.per,
        match=rule.match,
        period=rule.period.text if rule.period else "",
        zone=str(rule.period.zone) if rule.period else "",
        run_time=run_time,
        limit=rule.limit if run_time else None,
        shadow=rule.shadow and run_time,
        seen_at=now,
    )
    txn.put(keys.book(book.serial), book)


def _close_book(txn: Transaction, book: Book) -> None:
    revise(txn).counting.pop(book.serial, None)
    txn.put(keys.book(book.serial), None)


def declare(txn: Transaction, rules: Iterable[BudgetRule], now: int) -> None:
    """See that each of a file's rules has a book, and that the book is known to be in use."""
    declared = current(txn).declared
    for shape, rule in {rule.shape: rule for rule in rules}.items():
        if (book := declared.get(shape)) is None:
            _begin_book(txn, rule, False, now)
        elif now > book.seen_at + _RENEW_AFTER:
            txn.put(keys.book(book.serial), replace(book, seen_at=now))
            revise(txn)


def all_open(txn: Transaction, rules: Iterable[BudgetRule]) -> bool:
    declared = current(txn).declared
    return all(rule.shape in declared and declared[rule.shape].opened_at for rule in rules)


def close_unused(txn: Transaction, now: int) -> None:
    for book in current(txn).declared.values():
        if now >= _closes_at(book):
            _close_book(txn, book)


def open_books(txn: Transaction, serials: Iterable[int], now: int) -> None:
    """They are counted. Each takes over from the book of any run-time rule that it replaces."""
    rulebook = current(txn)
    for book in (rulebook.books[serial] for serial in serials):
        del revise(txn).counting[book.serial]
        txn.put(keys.book(book.serial), replace(book, opened_at=now))
        for older in rulebook.made_at_run_time(book.name)[:-1] if book.run_time else ():
            _close_book(txn, older)


def put_rule(txn: Transaction, rule: BudgetRule, now: int) -> None:
    """Make or change a rule at run time. Where it needs a new book, the old rule holds until that is counted."""
    rulebook, kept = current(txn), False
    for book in rulebook.made_at_run_time(rule.name):
        if rulebook.rules[book.serial].shape == rule.shape:
            txn.put(keys.book(book.serial), replace(book, limit=rule.limit, shadow=rule.shadow))
            revise(txn)
            kept = True
        elif not book.opened_at:
            _close_book(txn, book)
    if not kept:
        _begin_book(txn, rule, True, now)


def delete_rule(txn: Transaction, name: str) -> None:
    for book in current(txn).made_at_run_time(name):
        _close_book(txn, book)

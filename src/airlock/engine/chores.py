"""Upkeep that rides along with batches: leases, refusals, totals and retention. Each step is small, as calls wait."""

from collections import deque

from airlock.rules import alerts, keys, leases
from airlock.rules.periods import DAY, HOUR, SECOND
from airlock.rules.retention import ledger_starts, may_forget, remains_of
from airlock.rules.transaction import Transaction
from airlock.store import index, refusals, retention, rolling
from airlock.store.base import Store

EVERY = SECOND
SWEEP_EVERY = 6 * HOUR


class Chores:
    def __init__(self, store: Store, node: str) -> None:
        self.retention: int | None = None  # how long what is past is kept; None is for ever
        self.due = 0
        self.wrote = False  # to tables that the transaction does not track
        self.leaving = False
        self.refused = deque[refusals.RefusedCall](maxlen=refusals.MOST_AT_ONCE)  # any thread may add to it
        self._store, self._node = store, node
        self._entries = self._entries_due = 0
        self._renewed_at: int | None = None
        self._reap_after = self._sweep_after = 0
        self._sweep: Sweep | None = None

    def run(self, txn: Transaction, now: int, monotonic: int) -> None:
        self._entries += len(txn.entries)
        self.wrote = self.leaving
        if self.leaving:
            while not leases.charge_holds(txn, self._node, now):
                pass
        if self.refused:
            refusals.add(self._store, [self.refused.popleft() for _ in range(len(self.refused))])
            self.wrote = True
        if monotonic < self.due and self._entries < self._entries_due:
            return
        self._entries = 0
        # After an outage every lease looks lapsed, so each process gets one lease's time to come back.
        if monotonic >= self._reap_after and now >= self._store.up_since + leases.LEASE:
            leases.reap(txn, self._node, now)
        alerts.announce_stalls(txn, now)
        behind = self._roll_up()
        if self.retention is not None:
            behind |= self._forget(txn, now - self.retention, now)
        self.due = monotonic + (EVERY // 20 if behind else EVERY)
        self._entries_due = index.BLOCK // (8 if behind else 2)
        self.wrote |= self._renewed_at is not None and not 0 <= now - self._renewed_at < leases.RENEW_EVERY

    def _roll_up(self) -> bool:
        """Only whole blocks: reports read what is left over from the ledger."""
        rolled = rolling.roll_up(self._store, least=index.BLOCK)
        self.wrote |= rolled
        return rolled

    def _forget(self, txn: Transaction, before: int, now: int) -> bool:
        """Whether there is more to do. The ledger goes first, since an account stays while it has entries."""
        retired = retention.retire(self._store, ledger_starts(before, now))
        self.wrote |= retired > 0
        if retired >= retention.AT_ONCE // 2:
            return True
        if self._sweep is None and now >= self._sweep_after:
            self._sweep, self._sweep_after = Sweep(self._store), now + SWEEP_EVERY
        if self._sweep is None:
            return False
        self.wrote = True
        if not self._sweep.step(txn, before, now):
            self._sweep = None
        return True

    def committed(self, now: int) -> None:
        """Every commit renews the lease."""
        self._renewed_at = now

    def lost_contact(self, monotonic: int) -> None:
        self._reap_after = monotonic + leases.LEASE
        self.due = monotonic + EVERY


class Sweep:
    """One pass over everything but the ledger."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._after: str | None = None

    def step(self, txn: Transaction, before: int, now: int) -> bool:
        """Whether there is more to do."""
        if self._after is None:
            if retention.thin_totals(self._store, ledger_starts(before, now)) < retention.AT_ONCE:
                retention.drop_refusals(self._store, before)
                self._after = ""
            return True
        if self._store.journal_predates(before // DAY):
            return True
        idle, self._after = retention.idle(self._store, self._after, before)
        if gone := {key: one for key, one in idle.items() if key not in txn.changed and may_forget(txn, key, one, now)}:
            retention.delete(self._store, list(gone), left := remains_of(txn, gone))
            if left:
                txn.edit(keys.EDITION).has_remains = True
            txn.evict(gone)
        return bool(self._after)

"""The engine's thread, and the ways to ask it things from threads and event loops.

Batches run on a thread of their own, so a commit that waits for a lock or a disk stalls no stream.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from airlock.engine.batches import Batches, Reply, give_up
from airlock.engine.operations import Job, Operation, Recall, Settle, Ticket
from airlock.errors import StoreUnavailable
from airlock.rules.calls import Grant, Refusal
from airlock.rules.periods import MILLISECOND, SECOND
from airlock.rules.policy import Audience
from airlock.rules.settlement import NEVER_SENT
from airlock.rules.transaction import Transaction
from airlock.store.base import Store

T = TypeVar("T")

BATCH_SIZE = 512
GATHER_SIZE, GATHER_TURNS = 128, 24
LINGER = 2 * MILLISECOND  # how long a settlement that nobody waits for may wait for a call to share its commit
POLL = 15 * MILLISECOND  # how often a process with waiters looks for what others have freed
RETRY = 100 * MILLISECOND
STALL = 1700 * MILLISECOND
CLOSE_WITHIN = 5 * SECOND

log = logging.getLogger("airlock")


class Engine:
    def __init__(self, store: Store) -> None:
        self.batches = Batches(store)
        self.store = store
        self._numbers = count(1)
        self._inbox: deque[Operation] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._gathering: set[asyncio.AbstractEventLoop] = set()
        self._lingers_until = 0
        self._mutex = threading.Lock()  # held while the store's connection is in use
        self._running: tuple[int, list[Operation]] | None = None
        self._close_by: int | None = None
        self._closed = threading.Event()
        self._broken = False
        self._thread = threading.Thread(target=self._guard, args=(self._work,), name="airlock-engine", daemon=True)
        self._thread.start()
        threading.Thread(target=self._guard, args=(self._watch,), name="airlock-watchdog", daemon=True).start()

    @property
    def alive(self) -> bool:
        """False once either thread has failed. Nothing is admitted from then on, and only a restart helps."""
        return not self._broken

    @property
    def audience(self) -> Audience:
        """Who reads this engine's refusals."""
        return self.batches.txn.audience

    @audience.setter
    def audience(self, audience: Audience) -> None:
        self.batches.txn.audience = audience

    def new_id(self) -> str:
        """Starts with the process's name, which is how its holds are found when its lease lapses."""
        return f"{self.batches.node}-{next(self._numbers):08x}"

    def post(self, operation: Operation, loop: asyncio.AbstractEventLoop | None = None) -> None:
        """Queue an operation. From a loop, the batch starts once the loop has no more to add."""
        self._inbox.append(operation)
        if loop is None:
            self._ring()
        elif loop in self._gathering:
            return
        elif operation.future or not operation.durable or self.batches.queue.size:
            self._gathering.add(loop)
            loop.call_soon(self._gather, loop, [0, 0])
        elif (now := time.monotonic_ns()) >= self._lingers_until:
            self._lingers_until = now + LINGER
            loop.call_later(LINGER / SECOND, self._stop_lingering, loop)

    def _stop_lingering(self, loop: asyncio.AbstractEventLoop) -> None:
        self._lingers_until = 0
        if self._inbox and not self._gathering:
            self._gathering.add(loop)
            self._gather(loop, [0, 0])

    def _gather(self, loop: asyncio.AbstractEventLoop, sizes: list[int]) -> None:
        """A request takes two turns of the loop to get here, so two that add nothing mean that none is on its way."""
        sizes.append(len(self._inbox))
        if sizes[-1] <= sizes[-3] or sizes[-1] >= GATHER_SIZE or len(sizes) >= GATHER_TURNS:
            self._gathering.discard(loop)
            self._ring()
        else:
            loop.call_soon(self._gather, loop, sizes)

    def _ring(self) -> None:
        self._bell.put(None)
        if self._closed.is_set():
            self._deliver(give_up(list(self._inbox)))

    def submit(self, operation: Operation, loop: asyncio.AbstractEventLoop) -> asyncio.Future[Any]:
        future = operation.future = loop.create_future()
        operation.loop = loop
        self.post(operation, loop)
        return future

    def wait(self, operation: Operation) -> Any:
        future = operation.future = concurrent.futures.Future[Any]()
        self.post(operation)
        return future.result()

    async def ask(self, work: Callable[[Transaction, int], T]) -> T:
        answer: T = await self.submit(Job(work), asyncio.get_running_loop())
        return answer

    def look(self, work: Callable[[Transaction, int], T]) -> T:
        """Run a function that changes nothing. It sees every operation that was posted before."""
        if self.store.in_process and self._mutex.acquire(blocking=False):
            try:
                if not (self._inbox or self.batches.unfinished or self._closed.is_set()):
                    if self.batches.refresh() and self.batches.queue.size:
                        self._bell.put(None)
                    return work(self.batches.txn, time.time_ns())
            finally:
                self._mutex.release()
        answer: T = self.wait(Job(work))
        return answer

    async def report(self, read: Callable[[Store], T]) -> T:
        """Run a long read on a connection of its own, after every operation that was posted before."""
        if self.store.private:  # it is read inside a batch, and must not miss what that batch has yet to commit
            await self.ask(lambda txn, now: None)
            return await self.ask(lambda txn, now: read(self.store))
        twin = await self.ask(lambda txn, now: self.store.twin())

        def apart() -> T:
            with contextlib.closing(twin):
                twin.snapshot()
                return read(twin)

        return await asyncio.to_thread(apart)

    def withdraw(self, ticket: Ticket) -> None:
        """The caller has gone. Whatever it was or will be granted is given back."""
        future = ticket.future
        assert future is not None
        if future.cancel() or future.cancelled():
            ticket.abandoned = True
            self.post(Job(lambda txn, now: self.batches.queue.remove(ticket)))
        elif not future.exception():
            self._release(ticket, future.result())

    def turn_away(self, refusal: Refusal, which: Callable[[Ticket], bool] = lambda ticket: True) -> None:
        """Answer every waiting call with this, or those that `which` picks."""
        self.post(Recall(which, refusal))

    def recall(self, which: Callable[[Ticket], bool]) -> None:
        """Answer the waiting calls that `which` picks with `RECALLED`. It runs on the engine's thread."""
        self.post(Recall(which))

    @contextlib.contextmanager
    def disconnected(self) -> Iterator[None]:
        """For a fork: a SQLite connection that a child inherits would corrupt the file's locking."""
        with self._mutex:
            if self.store.in_process and not self.store.private:
                self.store.close()
            yield

    def close(self) -> None:
        """Commit what is queued, charge what is still held, and give up the lease."""
        self._close_by = self._close_by or time.monotonic_ns() + CLOSE_WITHIN
        self._bell.put(None)
        if threading.current_thread() is not self._thread:  # the collector can run a finalizer anywhere
            self._closed.wait(2 * CLOSE_WITHIN / SECOND)

    def _guard(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except Exception:
            log.exception("%s failed, so no more calls are admitted", threading.current_thread().name)
            self._broken = True
            self._close_by = time.monotonic_ns()  # the engine's own loop ends, if it is the other that failed
            self._bell.put(None)

    def _work(self) -> None:
        batches = self.batches
        waiting: list[Ticket] = []
        try:
            while self._close_by is None or (
                (self._inbox or batches.unfinished) and time.monotonic_ns() < self._close_by
            ):
                self._sleep()
                self._step()
            with self._mutex:
                batches.chores.leaving = True
                for ticket in (waiting := batches.queue.waiting()):
                    batches.queue.remove(ticket)
                self._deliver(batches.run([]))
        finally:
            self._shut(waiting)

    def _shut(self, waiting: list[Ticket]) -> None:
        """Leave nobody waiting. After a failure the lease lapses, and whatever is held is charged."""
        batches, running = self.batches, self._running[1] if self._running else []
        try:
            with self._mutex:
                self.store.close()
        finally:
            self._closed.set()
            unanswered = [*running, *batches.retries, *batches.later, *batches.queue.waiting(), *self._inbox]
            self._deliver(give_up(list(dict.fromkeys([*waiting, *unanswered]))))

    def _sleep(self) -> None:
        batches = self.batches
        if (self._inbox and (self._close_by or not self._gathering)) or (batches.unfinished and batches.failures < 2):
            timeout = 0
        elif batches.failures:
            timeout = RETRY
        else:
            timeout = self._upkeep_due() - time.monotonic_ns()
            if batches.queue.size:
                with self._mutex:
                    due = batches.queue.next_time()
                timeout = min(timeout, POLL, POLL if due is None else due - time.monotonic_ns())
        with contextlib.suppress(Empty):
            self._bell.get(timeout=max(0, timeout) / SECOND)
        while not self._bell.empty():
            self._bell.get()

    def _upkeep_due(self) -> int:
        due, count_at = self.batches.chores.due, self.batches.count_at
        return due if count_at is None else min(due, count_at)

    def _step(self) -> None:
        batches, inbox = self.batches, self._inbox
        replies: list[Reply] = []
        with self._mutex:
            now = time.monotonic_ns()
            operations = [inbox.popleft() for _ in range(min(len(inbox), BATCH_SIZE))]
            self._running = (now, batches.retries + batches.later + operations)
            if (
                operations
                or batches.unfinished
                or batches.failures
                or now >= self._upkeep_due()
                or self._waiter_due(now)
            ):
                replies = batches.run(operations)
            if batches.queue.size:
                replies += batches.queue.expire(now)
            if batches.failures > 1 and time.monotonic_ns() - now > RETRY:
                replies += give_up(list(inbox))  # they have waited for the same dead store
            self._running = None
        self._deliver(replies)

    def _waiter_due(self, now: int) -> bool:
        queue = self.batches.queue
        if not queue.size:
            return False
        try:
            self.batches.refresh()
        except StoreUnavailable:
            return True
        due = queue.next_time()
        return due is not None and due <= now

    def _watch(self) -> None:
        """A disk can hang for longer than any timeout, and callers must still hear within 2 s."""
        while not self._closed.wait(RETRY / SECOND):
            if self._gathering:  # a loop may have stopped, or be blocked, before it could ring
                self._gathering -= {loop for loop in self._gathering.copy() if not loop.is_running()}
                self._bell.put(None)
            if (running := self._running) and time.monotonic_ns() - running[0] > STALL:
                self._deliver(give_up([*running[1], *self._inbox.copy()]))

    def _deliver(self, replies: list[Reply]) -> None:
        by_loop: dict[asyncio.AbstractEventLoop | None, list[Reply]] = {}
        for reply in replies:
            if reply[0].future is not None:
                by_loop.setdefault(reply[0].loop, []).append(reply)
        for loop, some in by_loop.items():
            if loop is None:
                self._resolve(some)
                continue
            try:
                loop.call_soon_threadsafe(self._resolve, some)
            except RuntimeError:  # the loop has closed
                for operation, answer in some:
                    self._release(operation, answer)

    def _resolve(self, replies: list[Reply]) -> None:
        for operation, answer in replies:
            assert operation.future is not None
            try:
                if isinstance(answer, Exception):
                    operation.future.set_exception(answer)
                else:
                    operation.future.set_result(answer)
            except (asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
                self._release(operation, answer)

    def _release(self, operation: Operation, answer: object) -> None:
        if isinstance(operation, Ticket) and isinstance(answer, Grant):
            self.post(Settle(answer, operation.call.client, NEVER_SENT))

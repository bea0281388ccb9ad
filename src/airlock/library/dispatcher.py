"""Runs many tasks as one pipeline run, under a policy."""

import asyncio
import contextlib
import contextvars
import inspect
import secrets
import signal
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, Literal, Self, TypeVar

from airlock.errors import BudgetExceeded, InvalidValue, Refused, StoreUnavailable
from airlock.http.background import Background
from airlock.library.enforcer import BudgetEnforcer
from airlock.library.policy import BudgetPolicy, amount, identifier
from airlock.library.progress import progress_bar
from airlock.money import Usd

Item = TypeVar("Item")
Value = TypeVar("Value")

READ_AHEAD = 256  # tasks taken from the input beyond those that run
INTERRUPTED = "interrupted"


@dataclass(frozen=True, slots=True)
class Result(Generic[Item, Value]):
    index: int
    item: Item
    status: Literal["done", "failed", "not_run"]
    value: Value | None = None
    error: BaseException | None = None
    reason: str = ""  # why it failed or did not run

    @property
    def ok(self) -> bool:
        return self.status == "done"


@dataclass(frozen=True, slots=True)
class _Terms:
    work: Callable[[Any], Any]
    max_usd: Usd | Callable[[Any], Usd] | None
    cost: Callable[[Any], Usd] | None
    model: str | None
    tokens: int | Callable[[Any], int]


def _for(item: object, setting: Any) -> Any:
    return setting(item) if callable(setting) else setting


def _budget_scope(error: BaseException) -> str | None:
    """The budget that refused, whether Airlock raised the error or an SDK raised Airlock's answer."""
    if isinstance(error, BudgetExceeded):
        return error.scope
    body = getattr(error, "body", None)
    inner = body.get("error", body) if isinstance(body, dict) else None
    facts = inner.get("airlock") if isinstance(inner, dict) else None
    return facts.get("scope") if isinstance(facts, dict) and facts.get("source") == "budget" else None


class Dispatcher:
    """A task is a function, plain or async, of one item.

    Give `max_usd` and the dispatcher holds that much for each task, then charges `cost(value)`, or the whole hold if
    there is no `cost` or the task fails. Calls that a task makes through the enforcer's `http_client` need no `cost`:
    they are held and charged one by one instead, and `max_usd` caps them together.
    """

    def __init__(
        self,
        enforcer: BudgetEnforcer | BudgetPolicy,
        team: str | None = None,
        *,
        pipeline: str | None = None,
        max_usd: Usd | None = None,
        max_parallel: int = 8,
        progress: bool | None = None,
    ) -> None:
        """`max_usd` caps the whole run. `progress` is on by default when standard error is a terminal."""
        if not (isinstance(max_parallel, int) and max_parallel >= 1):
            raise InvalidValue("max_parallel must be a whole number, 1 or more")
        if max_usd is not None:
            amount(max_usd, "max_usd")
        self._token = secrets.token_hex(4)  # a run that is resumed under its name gets new tasks
        self.enforcer = enforcer if isinstance(enforcer, BudgetEnforcer) else BudgetEnforcer(enforcer)
        self.team = None if team is None else identifier(team, "team")
        self.pipeline = f"run-{self._token}" if pipeline is None else identifier(pipeline, "pipeline")
        self.counts: Counter[str] = Counter()  # results so far, by status
        self.stopped = ""  # why no more tasks start
        self._max_usd, self._progress, self._window = max_usd, progress, max_parallel + READ_AHEAD
        self._numbers, self._tasks = count(), count()
        self._room = threading.Semaphore(self._window)
        self._slots = asyncio.Semaphore(max_parallel)
        self._waiting: set[asyncio.Task[Any]] = set()
        self._threads = ThreadPoolExecutor(max_parallel, "airlock-task")
        self._background = Background()
        self._closed = False

    @property
    def spent_usd(self) -> float:
        return self.enforcer.pipeline_spend(self.pipeline, self.team)

    def submit(
        self,
        work: Callable[[Item], Awaitable[Value]] | Callable[[Item], Value],
        item: Item,
        *,
        max_usd: Usd | None = None,
        cost: Callable[[Value], Usd] | None = None,
        model: str | None = None,
        tokens: int = 0,
    ) -> Future[Result[Item, Value]]:
        """Start one task. This blocks while too many are pending."""
        return self._start(self._terms(work, max_usd, cost, model, tokens), next(self._numbers), item)

    def map(
        self,
        work: Callable[[Item], Awaitable[Value]] | Callable[[Item], Value],
        items: Iterable[Item],
        *,
        max_usd: Usd | Callable[[Item], Usd] | None = None,
        cost: Callable[[Value], Usd] | None = None,
        model: str | None = None,
        tokens: int | Callable[[Item], int] = 0,
    ) -> Iterator[Result[Item, Value]]:
        """One result per item, in order, as you iterate.

        When the budget runs out or on Ctrl-C, running tasks finish and the rest come back as `not_run`. An input with
        no length may be endless, so it is left where reading stopped.
        """
        return self._map(self._terms(work, max_usd, cost, model, tokens), items)

    def _terms(self, work: Any, max_usd: Any, cost: Any, model: str | None, tokens: Any) -> _Terms:
        if cost and max_usd is None:
            raise InvalidValue("cost needs max_usd: a ceiling holds only if each task's worst case is held first")
        if not (max_usd is None or callable(max_usd)):
            amount(max_usd, "max_usd")
        return _Terms(work, max_usd, cost, model, tokens)

    def _map(self, terms: _Terms, items: Iterable[Any]) -> Iterator[Result[Any, Any]]:
        total = len(items) if isinstance(items, Sized) else None
        pending: deque[Future[Result[Any, Any]]] = deque()
        numbered, failure = enumerate(items), None
        with self._catching_interrupts(), progress_bar(self, total, self._progress):
            try:
                while not self.stopped:
                    try:
                        index, item = next(numbered)
                    except StopIteration:
                        break
                    except Exception as error:  # what has been paid for is handed over first
                        failure = error
                        break
                    pending.append(self._start(terms, index, item))
                    while pending and (len(pending) >= self._window or pending[0].done()):
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()
            finally:
                for future in pending:  # the caller stopped iterating, so nothing more should start
                    future.cancel()
        if failure:
            raise failure
        for index, item in numbered if total is not None else ():
            self.counts["not_run"] += 1
            yield Result(index, item, "not_run", reason=self.stopped)

    @contextlib.contextmanager
    def _catching_interrupts(self) -> Iterator[None]:
        """The first Ctrl-C stops the run in good order. A second is the usual KeyboardInterrupt."""
        if threading.current_thread() is not threading.main_thread() or not callable(
            before := signal.getsignal(signal.SIGINT)
        ):
            yield
            return

        def interrupted(number: int, frame: object) -> None:
            signal.signal(signal.SIGINT, before)
            self.stop(INTERRUPTED)

        signal.signal(signal.SIGINT, interrupted)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def stop(self, reason: str = "stopped") -> None:
        """Start no more tasks. Those that are running finish."""
        self.stopped = self.stopped or reason
        if not self._closed:
            self._background.loop.call_soon_threadsafe(lambda: [task.cancel() for task in list(self._waiting)])

    def _start(self, terms: _Terms, index: int, item: object) -> Future[Result[Any, Any]]:
        if self._closed:
            raise InvalidValue("This dispatcher is closed.")
        self._room.acquire()
        future = Future[Result[Any, Any]]()
        self._background.submit(self._run(terms, index, item, future))
        return future

    async def _run(self, terms: _Terms, index: int, item: object, future: Future[Result[Any, Any]]) -> None:
        task, enforcer, result = asyncio.current_task(), self.enforcer, None
        assert task is not None
        self._waiting.add(task)
        try:
            with (
                enforcer.pipeline(self.pipeline, self._max_usd, team=self.team),
                enforcer.task(f"{self._token}-{next(self._tasks)}", (usd := _for(item, terms.max_usd)) or None),
            ):
                async with self._slots:
                    if not (self.stopped or future.cancelled()):
                        result = await self._attempt(terms, index, item, usd, future, task)
        except asyncio.CancelledError:
            pass
        except (Refused, StoreUnavailable) as error:
            result = Result(index, item, "not_run", error=error, reason=str(error))
        except Exception as error:
            result = Result(index, item, "failed", error=error, reason=f"{type(error).__name__}: {error}")
        self._waiting.discard(task)
        result = result or Result(index, item, "not_run", reason=self.stopped or "cancelled")
        if result.error and not self.stopped and _budget_scope(result.error) not in (None, "task"):
            self.stop(result.reason)
        self.counts[result.status] += 1
        if future.running() or future.set_running_or_notify_cancel():
            future.set_result(result)
        self._room.release()

    async def _attempt(
        self, terms: _Terms, index: int, item: object, usd: Usd | None, future: Future[Any], task: asyncio.Task[Any]
    ) -> Result[Any, Any] | None:
        async with contextlib.AsyncExitStack() as stack:
            hold = None
            if terms.max_usd is not None or terms.model:
                team, tokens = self.enforcer.team, _for(item, terms.tokens)
                hold = await stack.enter_async_context(
                    self.enforcer.reserve(team, usd or 0, model=terms.model, tokens=tokens)
                )
                hold.stands_in = terms.cost is None
            self._waiting.discard(task)
            if hold and (self.stopped == INTERRUPTED or future.cancelled()):
                hold.settle(0)
                return None
            value = None
            try:
                if inspect.iscoroutinefunction(terms.work):
                    value = terms.work(item)
                else:
                    run = contextvars.copy_context().run
                    value = await self._background.loop.run_in_executor(self._threads, run, terms.work, item)
                value = await value if inspect.isawaitable(value) else value
                if hold and (terms.cost or terms.max_usd is None):
                    hold.settle(terms.cost(value) if terms.cost else 0)
            except BaseException as error:
                kept = None if inspect.isawaitable(value) else value
                return Result(index, item, "failed", kept, error, f"{type(error).__name__}: {error}")
            return Result(index, item, "done", value)

    def close(self) -> None:
        """Wait for every task that was submitted."""
        if not self._closed:
            for _ in range(self._window):
                self._room.acquire()
            self._closed = True
            self._threads.shutdown()
            self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if kind:
            self.stop(INTERRUPTED)
        self.close()

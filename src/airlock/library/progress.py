"""A dispatcher's progress bar."""

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from airlock.errors import StoreUnavailable
from airlock.money import show_usd
from airlock.text import plain

REFRESH_SECONDS = 0.2


class Running(Protocol):
    pipeline: str
    counts: Counter[str]
    stopped: str

    @property
    def spent_usd(self) -> float: ...


@contextlib.contextmanager
def progress_bar(run: Running, total: int | None, wanted: bool | None) -> Iterator[None]:
    if not (sys.stderr.isatty() if wanted is None else wanted):
        yield
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    name, spend = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[note]}", markup=False)
    columns = (name, BarColumn(), MofNCompleteColumn(), spend, TimeRemainingColumn(), "left")
    before, finished = run.counts.copy(), threading.Event()

    def update() -> None:
        counts = run.counts.copy() - before
        with contextlib.suppress(StoreUnavailable):
            note = f"{show_usd(run.spent_usd)} spent" + (f", {counts['failed']} failed" if counts["failed"] else "")
            bar.update(task, completed=counts["done"] + counts["failed"], note=note, refresh=True)

    def keep_updating() -> None:
        while not finished.wait(REFRESH_SECONDS):
            update()

    with Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task(plain(run.pipeline), total=total, note="")
        updater = threading.Thread(target=keep_updating, daemon=True)
        updater.start()
        try:
            yield
        finally:
            finished.set()
            updater.join()
            update()
    if run.stopped:
        print(f"Stopped early: {plain(run.stopped)}", file=sys.stderr)

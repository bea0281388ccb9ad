"""What the console knows: the gateway's latest answers, and enough history for burn rates and the plot."""

import time
from collections import deque
from datetime import datetime
from itertools import pairwise
from typing import Any

from airlock.admin.client import AdminClient

TOP_PIPELINES = 8
SLOW_SECONDS = 3  # how often to ask for what reads the ledger
BURN_SECONDS = 300
PLOT_SECONDS = 3600
RECOVERED_SECONDS = 60  # a client's row stays this long after its quarantine ends

Row = dict[str, Any]
Samples = deque[tuple[float, float]]  # times, and what had been spent by then


def _moment(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


class Watch:
    def __init__(self, admin: AdminClient) -> None:
        self.admin = admin
        self.budgets: list[Row] = []
        self.pipelines: list[Row] = []
        self.breakers: list[Row] = []
        self.limits: Row = {"limits": [], "queued": 0}
        self.refusals: list[Row] = []
        self._history: Samples = deque()
        self._samples: dict[tuple[str, str], Samples] = {}
        self._seen_blocked: dict[tuple[str, str], float] = {}
        self._slow_at = 0.0

    def poll(self) -> None:
        now, get = time.time(), self.admin.call
        budgets = [row for row in get("GET", "budgets")["budgets"] if row["scope"] != "pipeline"]
        self._follow(budgets, now)
        self.budgets = [
            row
            for row in budgets
            if row["limit_usd"] is not None or row["scope"] == "system" or (row["scope"] == "team" and row["spent_usd"])
        ]
        self.breakers = self._breakers(get("GET", "providers")["providers"], get("GET", "circuits")["circuits"], now)
        self.limits, self.refusals = get("GET", "limits", limit=200), get("GET", "refusals")["refusals"]
        if now - self._slow_at >= SLOW_SECONDS:
            top = get("GET", "spend", by="pipeline", since="today", limit=TOP_PIPELINES)["spend"]
            pages = (get("GET", "budgets", scope="pipeline", id=row["pipeline"], team=row["team"]) for row in top)
            self.pipelines, self._slow_at = [row for page in pages for row in page["budgets"]], now

    def hurry(self) -> None:
        self._slow_at = 0

    def _follow(self, budgets: list[Row], now: float) -> None:
        spent = next(row["spent_usd"] for row in budgets if row["scope"] == "system")
        if not self._history:  # the last hour, counted back from now
            before = spent
            for row in reversed(self.admin.call("GET", "spend", by="minute", since="1h")["spend"]):
                start = _moment(row["minute"])
                self._history.extendleft([(min(now, start + 60), before), (min(now, start), before - row["spent_usd"])])
                before -= row["spent_usd"]
        _sample(self._history, now, spent, PLOT_SECONDS)
        for row in budgets:
            samples = self._samples.setdefault((row["scope"], row["id"]), deque())
            _sample(samples, now, row["spent_usd"], BURN_SECONDS)
            first_at, first = samples[0]
            row["usd_per_second"] = (row["spent_usd"] - first) / (now - first_at) if now > first_at else None
            row["resets_in"] = _moment(row["resets_at"]) - now

    def _breakers(self, providers: dict[str, Row], circuits: list[Row], now: float) -> list[Row]:
        """Blocked rows first, so that the one to act on is already highlighted."""
        rows = []
        for name, provider in providers.items():
            self._seen_blocked |= {(name, client): now for client in provider["pairs"]}
            recent = [c for (p, c), at in self._seen_blocked.items() if p == name and now - at < RECOVERED_SECONDS]
            rows += [{"provider": name, "client": client, **provider["pairs"].get(client, {})} for client in recent]
            rows.append({"provider": name, **provider})
        for circuit in circuits:
            states = [circuit, *circuit["clients"].values()]
            rows += [circuit | state for state in states if state["cause"]][:1]
        return sorted(rows, key=lambda row: (not row.get("quarantined"), not row.get("half_open")))

    def plot(self, points: int) -> tuple[list[float], float]:
        """Dollars an hour in equal steps of time, and the seconds that they span."""
        history = list(self._history)
        span = history[-1][0] - history[0][0] if history else 0
        rates, step = [0.0] * points, span / points
        for (start, before), (end, after) in pairwise(history if span else ()):
            first, last = (min(points - 1, int((at - history[0][0]) / step)) for at in (start, end))
            for n in range(first, last + 1) if end > start else ():
                low = history[0][0] + n * step
                rates[n] += (
                    (after - before) * max(0, min(end, low + step) - max(start, low)) / (end - start) * 3600 / step
                )
        return rates, span


def _sample(samples: Samples, now: float, spent: float, keep: float) -> None:
    if samples and spent < samples[-1][1] - 1e-9:  # the budget reset, or an estimate was corrected
        samples.clear()
    samples.append((now, spent))
    while samples[0][0] < now - keep:
        samples.popleft()

"""The three ways in which providers enforce a limit per minute."""

from typing import Literal

Kind = Literal["bucket", "window", "slices"]


class Limit:
    """`bucket` refills continuously, `window` resets each minute, and `slices` allows a sixtieth in each second."""

    def __init__(self, per_minute: int, kind: Kind, capacity: float | None = None) -> None:
        self.per_minute, self.kind = per_minute, kind
        self._capacity = capacity or per_minute
        self._used = self._used_in_second = self._at = 0.0

    def _advance(self, now: float) -> None:
        if self.kind == "bucket":
            self._used = max(0.0, self._used - (now - self._at) * self.per_minute / 60)
        elif now // 60 != self._at // 60:
            self._used = 0
        if now // 1 != self._at // 1:
            self._used_in_second = 0
        self._at = now

    def wait(self, amount: int, now: float) -> float:
        """Seconds until `amount` fits."""
        self._advance(now)
        if (excess := self._used + amount - self._capacity) > 0:
            return excess * 60 / self.per_minute if self.kind == "bucket" else 60 - now % 60
        if self.kind == "slices" and self._used_in_second + amount > self.per_minute / 60:
            return 1 - now % 1
        return 0

    def take(self, amount: int, now: float) -> None:
        self._advance(now)
        self._used += amount
        self._used_in_second += amount

    def headers(self, name: str) -> dict[str, str]:
        reset = self._used * 60 / self.per_minute if self.kind == "bucket" else 60 - self._at % 60
        return {
            f"x-ratelimit-limit-{name}": str(self.per_minute),
            f"x-ratelimit-remaining-{name}": str(max(0, int(self._capacity - self._used))),
            f"x-ratelimit-reset-{name}": f"{reset:.3f}s",
        }

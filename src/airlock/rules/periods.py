"""Calendar periods. Times are nanoseconds since the epoch."""

import re
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Self

from msgspec import Struct

MILLISECOND = 10**6
SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_CLOCK_UNITS = {"s": SECOND, "m": MINUTE, "h": HOUR}


class Period(Struct, frozen=True):
    """Days, weeks and months turn at local midnight; shorter periods are counted from the epoch."""

    unit: str
    count: int = 1
    zone: tzinfo = UTC

    @classmethod
    def parse(cls, text: str, zone: tzinfo) -> Self:
        if match := re.fullmatch(r"([1-9]\d{0,3}) ?(s|m|h|d|w|mo)", text):
            return cls(match[2], int(match[1]), zone)
        raise ValueError(f"{text!r} is not a period: write a number and s, m, h, d, w or mo, such as 1d")

    def around(self, now: int) -> tuple[str, int, int]:
        """The label, start and end of the period that holds `now`."""
        if self.unit in _CLOCK_UNITS:
            length = self.count * _CLOCK_UNITS[self.unit]
            start = now - now % length
            return f"{iso(start)}/{self.count}{self.unit}", start, start + length
        today = datetime.fromtimestamp(now // SECOND, self.zone).date()
        if self.unit == "mo":
            month = (today.year * 12 + today.month - 1) // self.count * self.count
            first, after = (date(m // 12, m % 12 + 1, 1) for m in (month, month + self.count))
            label = f"{first:%Y-%m}"
        else:
            days = self.count * (7 if self.unit == "w" else 1)
            first = today - timedelta((today.toordinal() - 1) % days)  # day 1 was a Monday
            after, label = first + timedelta(days), first.isoformat()
        if self.count > 1 or self.unit == "w":
            label += f"/{self.count}{self.unit}"
        return label, midnight(first, self.zone), midnight(after, self.zone)


def midnight(day: date, zone: tzinfo) -> int:
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp()) * SECOND


def iso(at: int) -> str:
    return datetime.fromtimestamp(at // SECOND, UTC).isoformat().replace("+00:00", "Z")


def whole_seconds(duration: int) -> int:
    """Rounded up and at least 1, so that a client that sleeps this long has waited enough."""
    return max(1, -(-duration // SECOND))

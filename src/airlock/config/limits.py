"""Settings as the rules want them."""

from datetime import tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from airlock.config.schema import Rates
from airlock.errors import ConfigError
from airlock.money import to_nanos
from airlock.rules.periods import SECOND
from airlock.rules.policy import Gate
from airlock.text import nearest

RATE_NAMES = ("rpm", "tpm", "itpm", "otpm", "max_parallel_requests")


def nanos(*choices: float | None) -> int | None:
    """The first amount that is set."""
    return next((to_nanos(usd) for usd in choices if usd is not None), None)


def duration(seconds: float) -> int:
    return round(seconds * SECOND)


def zone(name: str, setting: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigError(f"{setting}: {name!r} is not a time zone.{nearest(name, available_timezones())}") from None


def gate(scope: str, name: str, limits: Rates) -> Gate:
    return Gate(
        scope,
        name,
        f"pace\t{scope}\t{name}",
        limits.rpm or 0,
        limits.tpm or 0,
        limits.itpm or 0,
        limits.otpm or 0,
        limits.max_parallel_requests or 0,
        limits.burst or 1,
        bool(limits.spread_tokens),
    )


def gates(scope: str, name: str, limits: Rates) -> tuple[Gate, ...]:
    return (gate(scope, name, limits),) if any(getattr(limits, rate) for rate in RATE_NAMES) else ()

"""Turns a key or a name into a `Client` that carries all of its limits."""

from hashlib import sha256
from typing import Any

import msgspec

from airlock.config import limits
from airlock.config.limits import duration, nanos
from airlock.config.schema import BreakerOverrides, ClientSettings, Settings, Team
from airlock.errors import ConfigError
from airlock.rules.periods import Period
from airlock.rules.policy import PRIORITIES, BreakerRule, Budget, Calendar, Client, Policy, ThreatRule

SHORTEST_SHOWN_KEY = 16
SYSTEM = "system"

_BREAKER_FIELDS = {
    "rate_limit_threshold": "threshold",
    "rate_limit_window_seconds": "window",
    "client_cooldown_seconds": "cooldown",
    "provider_cooldown_seconds": "provider_cooldown",
    "provider_escalation_client_threshold": "escalation_threshold",
    "probe_timeout_seconds": "probe_timeout",
    "follow_provider_hint": "follow_hint",
    "escalation_exempt": "exempt",
    "disabled": "disabled",
}


def digest(key: bytes) -> bytes:
    return sha256(key).digest()


def client_id(key: bytes, name: str | None = None) -> str:
    """Eight characters of a short key would give too much of it away."""
    if len(key) >= SHORTEST_SHOWN_KEY and (tail := key[-8:].decode("latin-1")).isprintable():
        return f"key:{tail}"
    return name or f"key:{digest(key).hex()[:12]}"


class Callers:
    def __init__(self, settings: Settings, master_key: str | None, overrides: BreakerOverrides) -> None:
        budgets, rates, threat = settings.budgets, settings.rate_limits, settings.threat_backoff
        self.settings, self.overrides = settings, overrides
        self.policy = Policy(
            budgets.mode == "shadow",
            budgets.min_output_tokens,
            budgets.default_output_tokens,
            budgets.require_pipeline,
            rates.per_pipeline_max_parallel or 0,
            rates.max_task_depth,
            duration(rates.max_wait_seconds),
            tuple(sorted(settings.alerts.at)),
        )
        self.threat = None
        if threat.enabled:
            times = (threat.window_seconds, threat.first_backoff_seconds, threat.max_backoff_seconds)
            self.threat = ThreatRule(threat.invalid_threshold, threat.repeat_threshold, *map(duration, times))
        self.zone = limits.zone(budgets.timezone, "airlock_settings.budgets.timezone")
        self._zones = {
            name: limits.zone(team.timezone, f"airlock_settings.budgets.teams.{name}.timezone")
            for name, team in budgets.teams.items()
            if team.timezone
        }
        self.system = Budget(SYSTEM, SYSTEM, nanos(budgets.monthly_system_max_usd), Period("mo", zone=self.zone))

        self.by_digest: dict[bytes, Client] = {}
        self.by_name: dict[str, Client] = {}  # and by id
        self.entries: dict[str, ClientSettings] = {}  # by id
        self.master = self._add(master_key, ClientSettings(name="master"), "the master key") if master_key else None
        for n, entry in enumerate(settings.clients):
            self._add(entry.key, entry, f"airlock_settings.clients[{n}]")

    def _add(self, key: str, entry: ClientSettings, where: str) -> Client:
        client = self.client(client_id(key.encode(), entry.name), entry)
        if other := self.by_digest.get(digest(key.encode())):
            raise ConfigError(f"{where} has the same key as client '{other.name}'. Give each its own.")
        for name in (client.id, client.name):
            if other := self.by_name.get(name):
                raise ConfigError(
                    f"{where} and client '{other.name}' would both be '{name}'. Change one's key or name."
                )
        self.by_digest[digest(key.encode())] = self.by_name[client.id] = self.by_name[client.name] = client
        self.entries[client.id] = entry
        return client

    def team(self, name: str) -> Team:
        return self.settings.budgets.teams.get(name) or Team()

    def team_budget(self, name: str) -> Budget:
        limit = nanos(self.team(name).daily_team_max_usd, self.settings.budgets.daily_team_max_usd)
        return Budget("team", name, limit, Period("d", zone=self._zones.get(name, self.zone)))

    def client(self, identity: str, entry: ClientSettings) -> Client:
        budgets, team, daily = self.settings.budgets, self.team(entry.team), self.team_budget(entry.team)
        name, exempt = entry.name or identity, self.settings.threat_backoff.exempt
        own = Budget("client", identity, nanos(entry.daily_max_usd), daily.period)
        return Client(
            identity,
            name,
            entry.team,
            self.policy,
            Calendar(own, daily, self.system, zone=self.zone),
            nanos(team.per_task_max_usd, budgets.per_task_max_usd),
            nanos(team.per_pipeline_max_usd, budgets.per_pipeline_max_usd),
            PRIORITIES.index(entry.priority),
            limits.gates("client", identity, entry) + limits.gates("team", entry.team, team),
            self._breaker(identity, name),
            None if identity in exempt or name in exempt else self.threat,
        )

    def _breaker(self, identity: str, name: str) -> BreakerRule:
        in_file, in_variable = self.settings.circuit_breaker, self.overrides
        layers = [in_file, in_variable.defaults]
        rule: dict[str, Any] = {}
        for layer in (*layers, *(by.clients.get(who) for by in (in_file, in_variable) for who in (name, identity))):
            for setting, value in msgspec.structs.asdict(layer).items() if layer else ():
                if value is not None and setting in _BREAKER_FIELDS:
                    rule[_BREAKER_FIELDS[setting]] = duration(value) if setting.endswith("_seconds") else value
        return BreakerRule(**rule)

"""Everything Airlock raises.

AirlockError
├── ConfigError           a configuration that cannot be enforced as written
├── InvalidValue          a bad amount or id (also a ValueError)
├── StoreUnavailable      the store did not answer, so nothing was admitted
└── Refused               a call was turned away; `.facts` is the `airlock` object of the gateway's answer
    ├── BudgetExceeded
    ├── WaitedTooLong
    ├── ProviderBlocked
    └── InvalidRequest
"""

from typing import Any


class AirlockError(Exception):
    pass


class ConfigError(AirlockError):
    pass


class InvalidValue(AirlockError, ValueError):
    pass


class StoreUnavailable(AirlockError):
    pass


class Refused(AirlockError):
    def __init__(self, message: str, code: str, facts: dict[str, Any]) -> None:
        super().__init__(message, code, facts)
        self.message = message
        self.code = code
        self.facts = facts
        self.retry_after: int | None = facts.get("retry_after")

    def __str__(self) -> str:
        return self.message


class BudgetExceeded(Refused):
    def __init__(self, message: str, code: str, facts: dict[str, Any]) -> None:
        super().__init__(message, code, facts)
        self.scope: str = facts["scope"]
        self.limit_usd: float = facts["limit_usd"]
        self.spent_usd: float = facts["spent_usd"]
        self.needed_usd: float = facts["needed_usd"]
        self.resets_at: str | None = facts["resets_at"]


class WaitedTooLong(Refused):
    pass


class ProviderBlocked(Refused):
    pass


class InvalidRequest(Refused):
    def __init__(self, message: str, code: str = "invalid_request", facts: dict[str, Any] | None = None) -> None:
        super().__init__(message, code, facts or {"source": "request"})

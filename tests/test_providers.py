import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airlock.providers.classify import classify, error_in
from airlock.providers.hints import LONGEST, limits_heard, parse_wait
from airlock.providers.table import PROVIDERS
from airlock.rules.calls import Verdict

NOW = 1_798_891_200 * 10**9  # 2027-01-02T12:00:00Z
THROTTLED, CREDIT, LARGE, FAILED, CALLER = (
    Verdict.THROTTLED,
    Verdict.OUT_OF_CREDIT,
    Verdict.TOO_LARGE,
    Verdict.FAILED,
    Verdict.CALLER_FAULT,
)
EXHAUSTED = {"status": "RESOURCE_EXHAUSTED", "message": "You exceeded your current quota, check billing."}


@pytest.mark.parametrize(
    ("provider", "status", "error", "verdict"),
    [
        ("openai", 429, {"type": "tokens", "code": "rate_limit_exceeded"}, THROTTLED),
        ("openai", 503, {"type": "rate_limit_error", "code": "slow_down"}, THROTTLED),
        ("openai", 429, {"code": "rate_limit_exceeded", "message": "Request too large for gpt-4o"}, LARGE),
        ("openai", 429, {"type": "insufficient_quota", "code": "project_spend_limit_exceeded"}, CREDIT),
        ("openai", 503, {"code": "server_is_overloaded"}, FAILED),
        ("openai", 401, {"code": "invalid_api_key"}, CALLER),
        ("openai", 200, {"code": "rate_limit_exceeded"}, THROTTLED),
        ("openai", 200, {"code": "server_error"}, FAILED),
        ("anthropic", 429, {"type": "rate_limit_error"}, THROTTLED),
        (
            "anthropic",
            429,
            {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
            CREDIT,
        ),
        ("anthropic", 400, {"message": "You have reached your specified API usage limits."}, CREDIT),
        ("anthropic", 400, {"message": "Your credit balance is too low to access the API."}, CREDIT),
        ("anthropic", 400, {"message": "tools.0.name: 'credit balance is too low' is not valid"}, CALLER),
        ("anthropic", 402, {"type": "billing_error"}, CREDIT),
        ("anthropic", 529, {"type": "overloaded_error"}, FAILED),
        ("anthropic", 200, {"type": "overloaded_error"}, FAILED),
        ("gemini", 429, EXHAUSTED, THROTTLED),
        ("gemini", 429, EXHAUSTED | {"details": [{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]}, CREDIT),
        ("gemini", 429, EXHAUSTED | {"message": "Quota exceeded, limit: 0, model: x"}, CREDIT),
        ("gemini", 402, EXHAUSTED | {"message": "Your prepayment credits are depleted."}, CREDIT),
        ("azure", 429, {"code": "429"}, THROTTLED),
        ("openrouter", 200, {"code": 429}, THROTTLED),
        ("openrouter", 402, {"metadata": {"limit_source": "openrouter_credits"}}, CREDIT),
        ("openrouter", 402, {"message": "This request requires more credits, or fewer max_tokens."}, LARGE),
        ("openrouter", 402, {"metadata": {"limit_source": "openrouter_in_flight_budget"}}, THROTTLED),
        ("openrouter", 403, {"metadata": {"limit_source": "key_budget", "resets_at": "x"}}, CREDIT),
        ("openrouter", 403, {"metadata": {"reasons": ["moderation"]}}, CALLER),
        ("groq", 413, {"code": "rate_limit_exceeded"}, LARGE),
        ("groq", 400, {"code": "blocked_api_access"}, CREDIT),
        ("groq", 498, {"code": "capacity_exceeded"}, FAILED),
        ("groq", 200, {"status_code": 400, "code": "tool_use_failed"}, CALLER),
        ("deepseek", 402, {}, CREDIT),
    ],
)
def test_errors_are_classified(provider, status, error, verdict):
    assert classify(PROVIDERS[provider], status, error, {}, NOW).verdict is verdict


@pytest.mark.parametrize(
    "body", [b'{"error":{"code":"x"}}', b'[{"error":{"code":"x"}}]', b'{"object":"error","code":"x"}']
)
def test_an_error_is_found_in_any_wrapping(body):
    assert error_in(body)["code"] == "x"


@pytest.mark.parametrize(
    ("headers", "error", "seconds"),
    [
        ({"retry-after": "30"}, {}, 30),
        ({"retry-after": "1.5"}, {}, 1.5),
        ({"retry-after": "Sat, 02 Jan 2027 12:00:45 GMT"}, {}, 45),
        ({"retry-after": "Sat, 02 Jan 2027 11:00:00 GMT"}, {}, 0),
        ({"retry-after": "9", "retry-after-ms": "250"}, {}, 0.25),
        ({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1m26.4s"}, {}, 86.4),
        ({"x-ratelimit-remaining-requests": "7", "x-ratelimit-reset-requests": "6m0s"}, {}, None),
        ({"anthropic-ratelimit-tokens-reset": "2027-01-02T12:00:20Z"}, {}, 20),
        ({"anthropic-ratelimit-unified-reset": "1798891260"}, {}, 60),
        ({}, {"metadata": {"headers": {"X-RateLimit-Reset": "1798891210000"}}}, 10),
        ({}, {"details": [{"retryDelay": "21.5s"}]}, 21.5),
        ({}, {"message": "Please try again in 120ms."}, 0.12),
        *(
            ({"retry-after": nonsense}, {}, None)
            for nonsense in ("soon", "-5", "nan", "inf", "1e9", "", "9" * 400, "999999999")
        ),
    ],
)
def test_wait_hints(headers, error, seconds):
    hint = classify(PROVIDERS["openai"], 429, error, {k.encode(): v.encode() for k, v in headers.items()}, NOW).hint
    assert hint is None if seconds is None else hint == pytest.approx(seconds * 1e9, abs=1000)


@given(st.text() | st.text("0123456789.:-+TZ hmsµ,GMTJan") | st.datetimes().map(str))
def test_any_hint_is_a_sane_wait_or_nothing(text):
    assert 0 <= (parse_wait(text, NOW) or 0) <= LONGEST


NAMES = st.sampled_from(
    ["error", "code", "type", "message", "details", "metadata", "headers", "violations", "retryDelay", "status_code"]
)


@given(
    st.sampled_from(list(PROVIDERS.values())),
    st.sampled_from([200, 400, 429, 500]),
    st.recursive(st.none() | st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner)),
)
def test_any_error_body_is_classified(provider, status, body):
    assert classify(provider, status, error_in(json.dumps(body).encode()), {}, NOW).verdict is not Verdict.OK


def test_each_providers_limit_headers():
    openai = {
        b"x-ratelimit-limit-requests": b"500",
        b"x-ratelimit-remaining-requests": b"499",
        b"x-ratelimit-reset-requests": b"120ms",
    }
    anthropic = {b"anthropic-ratelimit-input-tokens-limit": b"30000"}
    assert limits_heard(PROVIDERS["openai"].dialect, openai, NOW) == {"rpm": (500, 499, 120 * 10**6)}
    assert limits_heard(PROVIDERS["groq"].dialect, openai, NOW) == {}  # there it means per day
    assert limits_heard(PROVIDERS["anthropic"].dialect, anthropic, NOW) == {"itpm": (30_000, -1, -1)}
    assert limits_heard(PROVIDERS["azure"].dialect, {b"x-ratelimit-limit-tokens": b"-1"}, NOW) == {"tpm": (-1, -1, -1)}

import difflib
from zoneinfo import available_timezones

import pytest

from airlock.text import MOST_COMPARED, nearest

NAMES = [f"support-agent-{n:04}" for n in range(10_000)] + ["nightly-report", *available_timezones()]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("suport-agent-4242", "support-agent-4242"),
        ("support-agent-4242x", "support-agent-4242"),
        ("Nightly-Reprot", "nightly-report"),
        ("mightly-report", "nightly-report"),
        ("Europe/Berlim", "Europe/Berlin"),
        ("other-17", None),
    ],
)
def test_a_slip_is_found_among_many_names_by_comparing_a_few(typed, meant, monkeypatch):
    compared, compare = [], difflib.get_close_matches
    monkeypatch.setattr(
        difflib, "get_close_matches", lambda word, names, *rest: compared.extend(names) or compare(word, names, *rest)
    )
    assert nearest(typed, NAMES, 0.7) == (f" Did you mean '{meant}'?" if meant else "")
    assert len(compared) <= MOST_COMPARED

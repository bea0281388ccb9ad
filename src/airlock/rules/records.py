"""Everything that is stored, apart from the ledger: one record per key.

`keys.py` builds the keys. Records are stored as JSON arrays, so a new field goes last and has a
default; any other change needs a new schema version.
"""

from typing import Any

from msgspec import Struct

STORE = "store"  # the owner of a hold that no process keeps, and that counts as open nowhere


class Record(Struct, array_like=True, gc=False):
    pass


class Account(Record):
    """The balance of one budget in one period."""

    spent: int = 0
    held: int = 0
    open: int = 0  # calls in flight
    overrun: int = 0
    limit: int | None = None  # as configured where the last call was admitted
    cap: int | None = None  # a tighter limit that a caller set
    topped_up: int = 0
    parent: str = ""  # the task that spawned this one
    stopped: bool = False
    alerted: float = 0.0  # the highest share of the limit that has been announced
    seeded: int = 0  # the part of `spent` that was counted from ledger rows which are older than the account
    detached: int = 0  # the part of `held` that the store holds, which may not come back for hours
    stalled_at: int = 0  # the limit under which it was announced that it refuses every call


class Hold(Record):
    """An admitted call that has not ended."""

    call: str
    at: int
    day: str
    team: str
    client: str
    pipeline: str
    task: str
    provider: str
    model: str
    nanos: int
    accounts: tuple[str, ...]
    paces: tuple[str, ...] = ()
    input_tokens: int = 0  # what pacing was told to expect
    output_tokens: int = 0
    tick: int = 0  # the provider's `Breakers.tick` at admission
    shadow: str | None = None  # in shadow mode: the scope that would have refused, or ""
    account: str = ""  # which of the provider's accounts
    user: str = ""
    tags: tuple[str, ...] = ()
    name: str = ""  # the model's name as the client asked for it
    owner: str = ""  # the process whose lease it lasts for, or STORE
    expires_at: int = 0  # when one that the store owns is charged as an estimate
    cap: int = 0  # the output cap, where output is charged for
    cap_is_ours: bool = False
    least: int = 0  # what a budget needs left to admit another call like this one
    bystander: bool = False  # its ending says nothing of the model


class Estimate(Record):
    """A call that was charged without usage, kept so that the charge can be corrected once."""

    hold: Hold
    nanos: int


class LearnedLimit(Record):
    """What a provider last said of one of its limits."""

    limit: int = 0
    up_to: int = 0  # our running total may reach this ...
    until: int = 0  # ... before this time
    spacing: int = 0  # the pace that makes the remainder last until then
    others: int = 0  # what others on the account seem to use in a minute
    heard_at: int = 0
    high: tuple[int, int] = (0, 0)  # when what remains last rose or held, net of our own calls, and its level then


class Pace(Record):
    """The recent use of one gate."""

    seen_at: int = 0
    next_at: int = 0
    interval: int = 0
    open: int = 0
    calls: int = 0  # running totals
    sent_input: int = 0
    sent_output: int = 0
    window: list[list[int]] = []  # [end of slot, input, output], for the last minute
    input: int = 0  # the window's sums
    output: int = 0
    open_input: int = 0  # estimates that usage has yet to correct
    open_output: int = 0
    mean_output: int = 0
    second: list[tuple[int, int]] = []  # (time, tokens), when tokens are spread
    tokens_next_at: int = 0
    first_at: int = 0
    heard: int = 0  # `calls` at the latest call whose headers were read
    learned: dict[str, LearnedLimit] = {}


class Block(Record):
    since: int
    until: int
    tick: int
    cause: str  # throttled, out_of_credit, failures or manual
    reason: str
    half_open: bool = False  # once `until` has passed, one probe decides
    probe: str = ""
    probe_until: int = 0


class Pair(Record):
    strikes: list[int] = []
    escalating_at: int = 0  # the last strike that counts towards a provider-wide quarantine
    block: Block | None = None
    cleared: int = 0
    touched_at: int = 0


class Circuit(Record):
    failures: list[str] = []  # the client of each consecutive failure
    blocks: dict[str, Block] = {}  # by client, or "" for everyone
    cleared: int = 0
    touched_at: int = 0


class Breakers(Record):
    """Every breaker of one account at a provider."""

    tick: int = 0
    block: Block | None = None
    cleared: int = 0
    pairs: dict[str, Pair] = {}
    circuits: dict[str, Circuit] = {}
    last_reason: str = ""


class Conduct(Record):
    until: int = 0
    backoff: int = 0
    offences: dict[str, list[int]] = {}  # times, by fingerprint; "" for invalid requests


class Lease(Record):
    until: int
    batch: int = 0  # the last batch that this process committed
    lapsed: bool = False


class Answers(Record):
    """The most output tokens that one client has had from one model, in a span of time and in the span before."""

    since: int = 0
    largest: int = 0
    before: int = 0


class Book(Record):
    """Which calls a budget rule counts. Its accounts' keys hold its serial."""

    serial: int
    name: str
    per: str
    match: tuple[tuple[str, str], ...]
    period: str
    zone: str
    run_time: bool  # made through the admin API, and so the next two are kept here and not in a file
    limit: int | None
    shadow: bool
    seen_at: int  # when a process last had it in its file
    opened_at: int = 0  # 0 while the ledger is being counted into it


class Edition(Record):
    stamp: str = ""  # changes with any book, pause or tightened budget
    serial: int = 0  # the last that a book was given
    counting: dict[int, int] = {}  # for each book that is not open yet, the last ledger row that it has counted
    has_remains: bool = False  # retention has deleted runs' accounts, so one that is missing may not be new


class Secret(Record):
    digest: str
    id: str  # `key:` and the key's last characters
    until: int | None = None  # set once a rotation has replaced it


class StoredKey(Record):
    """A client's name and id, and the keys that were made for it. One from the config file has no secrets here."""

    id: str
    settings: dict[str, Any]
    secrets: list[Secret]
    created_at: int
    expires_at: int | None = None
    revoked_at: int | None = None
    sponsor: str = ""  # the id of the lead who was shown the key


class Note(Record):
    """A record that no rule reads: the audit trail, counters."""

    body: dict[str, Any] = {}


SCOPES = ("task", "pipeline", "client", "team", "provider", "system", "rule")

# A key of these kinds that was never written reads as a blank record; of the others, as None.
BLANKS: dict[str, type[Record]] = {
    **dict.fromkeys(SCOPES, Account),
    "pace": Pace,
    "standing": Breakers,
    "conduct": Conduct,
    "note": Note,
    "answers": Answers,
    "edition": Edition,
}
KINDS: dict[str, type[Record]] = {
    **BLANKS,
    "hold": Hold,
    "estimate": Estimate,
    "lease": Lease,
    "key": StoredKey,
    "book": Book,
    "pause": Note,
    "expiry": Note,
    "object": Note,
    "job": Note,
    "due": Note,
}

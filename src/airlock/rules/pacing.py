"""When a gate will take a call.

Requests are spaced evenly by one timestamp per gate. Tokens are counted in a sliding minute, first as an estimate and
then as reported. A provider counts a call when it arrives, a little after we do, so its gates keep a margin.
"""

from collections.abc import Iterator

from airlock.rules.calls import Candidate, Grant, Outcome, Refusal, Wait
from airlock.rules.periods import MILLISECOND, MINUTE, SECOND
from airlock.rules.policy import Gate
from airlock.rules.records import Hold, Pace
from airlock.rules.transaction import Transaction

MARGIN = 1.03  # leaves each second's calls 30 ms to arrive out of step
CATCH_UP = 5 * MILLISECOND  # a late wake-up this short does not delay the next call
SLOT = 250 * MILLISECOND
WINDOW = MINUTE + SLOT
RAMP_CALLS = 4
HEARSAY_LASTS = 2 * MINUTE
ASK_AGAIN_AFTER = 30 * SECOND
LEEWAY = 20  # small calls may delay a large one by this fraction of a token limit
_PLENTY = 2**62

# Each token limit's name, and whether it counts input and output.
TOKEN_LIMITS = (("tpm", 1, 1), ("itpm", 1, 0), ("otpm", 0, 1))

TokenLimit = tuple[str, int, int, int]  # the name, the limit, and those two weights


def advance(pace: Pace, now: int) -> None:
    """Forget what has left the window. If the clock stepped back, move the past back with it."""
    if (step := now - pace.seen_at) < -SECOND:
        pace.next_at += step
        pace.tokens_next_at += step
        pace.first_at += step
        pace.second.clear()
        for slot in pace.window:
            slot[0] += step
        for room in pace.learned.values():
            room.until += step
    pace.seen_at = now
    window = pace.window
    while window and window[0][0] + WINDOW <= now:
        _, tokens_in, tokens_out = window.pop(0)
        pace.input -= tokens_in
        pace.output -= tokens_out


class Limits:
    """A gate's limits: what was configured, lowered by what the provider has said."""

    __slots__ = ("_basis", "_even", "gate", "interval", "owner", "pace", "rpm", "tokens")

    def __init__(self, gate: Gate, pace: Pace) -> None:
        self.gate, self.pace = gate, pace
        self.owner = f"{gate.scope} '{gate.id}'"
        self._work_out()

    @classmethod
    def of(cls, txn: Transaction, gates: tuple[Gate, ...]) -> list["Limits"]:
        """One for each gate, and one list for all the plans that pass the same gates."""
        found: list[Limits] | None = txn.limits.get(gates)
        if found is None:
            found = txn.limits[gates] = [
                txn.limits.get(gate) or txn.limits.setdefault(gate, cls(gate, txn.records[gate.key])) for gate in gates
            ]
        return found

    def _work_out(self) -> None:
        gate, learned = self.gate, self.pace.learned
        self._basis = [room.limit for room in learned.values()]
        self.rpm = _lower(gate.rpm, learned["rpm"].limit if "rpm" in learned else 0)
        self.interval = self._even = (
            int(MINUTE * (MARGIN if gate.scope == "model" else 1) / self.rpm) if self.rpm else 0
        )
        self.tokens: list[TokenLimit] = []
        for name, counts_in, counts_out in TOKEN_LIMITS:
            if limit := int(_lower(getattr(gate, name), learned[name].limit if name in learned else 0)):
                self.tokens.append((name, limit, counts_in, 0 if gate.input_only and counts_in else counts_out))

    def update(self, now: int) -> None:
        """Call this before the rest."""
        pace = self.pace
        if now != pace.seen_at:
            advance(pace, now)
        if pace.learned:
            if self._basis != [room.limit for room in pace.learned.values()]:
                self._work_out()
            room = pace.learned.get("rpm")
            self.interval = max(self._even, room.spacing) if room and now < room.until else self._even

    def output_room(self, candidate: Candidate) -> Iterator[tuple[int, int]]:
        """For each limit that counts output, the largest cap that fits an empty window, and that fits now."""
        for _, limit, counts_in, counts_out in self.tokens:
            if counts_out:
                alone = limit - counts_in * candidate.input_tokens
                yield (
                    alone // candidate.choices,
                    (alone - counts_in * self.pace.input - self.pace.output) // candidate.choices,
                )

    def never(self, tokens_in: int, tokens_out: int, now: int) -> Refusal | None:
        """Refuse a call whose least possible count is above a limit. One that was learned some time ago may have been
        raised since, and only a call can find that out: it waits for an empty window and goes alone."""
        for name, limit, counts_in, counts_out in self.tokens:
            if (least := tokens_in * counts_in + tokens_out * counts_out) > limit:
                learned = self.pace.learned.get(name)
                if learned and now >= learned.heard_at + ASK_AGAIN_AFTER and not 0 < getattr(self.gate, name) < least:
                    continue
                return Refusal(
                    "request",
                    "exceeds_rate_limit",
                    f"This call counts at least {least:,} tokens, and the {name} limit of {self.owner} is {limit:,}, "
                    "so no wait can help. Shorten the input or lower the output cap.",
                )
        return None

    def check(self, tokens_in: int, tokens_out: int, now: int, can_wait: bool) -> Wait | None:
        """The longest of the waits that this gate asks for."""
        gate, pace = self.gate, self.pace
        name, ready_in, at_least = "", 0, 0
        if self.interval:
            if (early := pace.next_at - (gate.burst - 1) * self.interval - now) > 0:
                name, ready_in, at_least = "rpm", early, early
        elif can_wait and self.ramping():
            seconds = min((now - pace.first_at) // SECOND, 30)
            if pace.calls >= RAMP_CALLS << max(seconds, 0) and pace.first_at:
                name, ready_in = "ramp_up", SECOND - (now - pace.first_at) % SECOND
        for kind, limit, counts_in, counts_out in self.tokens:
            need = tokens_in * counts_in + tokens_out * counts_out
            if (
                not (pace.learned or gate.spread_tokens)
                and pace.input * counts_in + pace.output * counts_out + need < limit
            ):
                continue
            early, certain = self._token_wait(kind, limit, need, counts_in, counts_out, now)
            at_least = max(at_least, certain)
            if early > ready_in:
                name, ready_in = kind, early
        if (room := pace.learned.get("rpm")) and pace.calls >= room.up_to and room.until - now > ready_in:
            name, ready_in = "rpm", room.until - now
            at_least = at_least if pace.open else ready_in
        if name:
            wait = Wait(gate.key, name, self.owner, ready_in, at_least, self.interval)
            if name not in ("rpm", "ramp_up") and not gate.spread_tokens:
                wait.spare, wait.leeway = self._room_to_overtake(tokens_in, tokens_out, now + ready_in)
            return wait
        if gate.parallel and pace.open >= gate.parallel:
            return Wait(gate.key, "max_parallel_requests", self.owner, spacing=self.interval)
        return None

    def _room_to_overtake(self, tokens_in: int, tokens_out: int, ready_at: int) -> tuple[int, int]:
        """What the limits will have left when a waiting call goes, and what it can afford to lose besides."""
        staying = [slot for slot in self.pace.window if slot[0] + WINDOW > ready_at]
        then_in, then_out = sum(slot[1] for slot in staying), sum(slot[2] for slot in staying)
        spares, leeways = [], []
        for _, limit, counts_in, counts_out in self.tokens:
            beside = limit - tokens_in * counts_in - tokens_out * counts_out
            spares.append(beside - then_in * counts_in - then_out * counts_out)
            leeways.append(min(beside, limit // LEEWAY))
        return max(0, min(spares)), max(0, min(leeways))

    def _token_wait(self, name: str, limit: int, need: int, c_in: int, c_out: int, now: int) -> tuple[int, int]:
        """How long until `need` fits, and how long even if every call in flight turns out to use nothing."""
        pace = self.pace
        room = pace.learned.get(name)
        if room and now < room.heard_at + HEARSAY_LASTS:
            limit = max(1, min(limit, room.limit - room.others))
        used = pace.input * c_in + pace.output * c_out
        early = certain = 0
        if (excess := min(used, used + max(need, 1) - limit)) > 0:  # a call above the limit waits for an empty window
            early = self._time_to_shed(excess, c_in, c_out, now)
            certain = self._time_to_shed(excess - pace.open_input * c_in - pace.open_output * c_out, c_in, c_out, now)
        if room and now < room.until and pace.sent_input * c_in + pace.sent_output * c_out + need > room.up_to:
            early = max(early, room.until - now)
        if self.gate.spread_tokens and name == self.tokens[0][0]:
            early = max(early, pace.tokens_next_at - now)
            excess = sum(tokens for _, tokens in pace.second) + need - limit // 60
            for at, tokens in pace.second:
                if excess > 0:
                    excess, early = excess - tokens, max(early, at + int(SECOND * MARGIN) - now)
        return early, certain

    def _time_to_shed(self, excess: int, counts_in: int, counts_out: int, now: int) -> int:
        leaves_at = now
        for at, tokens_in, tokens_out in self.pace.window:
            if excess <= 0:
                break
            excess -= tokens_in * counts_in + tokens_out * counts_out
            leaves_at = at + WINDOW
        return leaves_at - now

    def ramping(self) -> bool:
        """Nothing is configured and no answer has come yet."""
        return self.gate.learns and not self.pace.heard and not self.rpm

    def calls_free(self, now: int) -> int:
        """How many more calls it plainly takes at this moment, as far as requests go."""
        gate, pace = self.gate, self.pace
        if gate.spread_tokens or self.ramping():
            return 0
        limits = [(now - pace.next_at) // self.interval + gate.burst] if self.interval else [_PLENTY]
        if gate.parallel:
            limits.append(gate.parallel - pace.open)
        if (room := pace.learned.get("rpm")) and now < room.until:
            limits.append(room.up_to - pace.calls)
        return min(limits)

    def tokens_free(self, now: int) -> int:
        """How many more tokens it plainly takes at this moment, of input and output together."""
        pace, free = self.pace, _PLENTY
        for name, limit, counts_in, counts_out in self.tokens:
            if room := pace.learned.get(name):
                limit = min(limit, room.limit - room.others)
                if now < room.until:
                    free = min(free, room.up_to - pace.sent_input * counts_in - pace.sent_output * counts_out)
            free = min(free, limit - pace.input * counts_in - pace.output * counts_out - 1)
        return free

    def take(self, grant: Grant, calls: int, tokens_in: int, tokens_out: int, now: int) -> None:
        """Count some calls, and tell the last of the room that is left where this gate is the tightest."""
        pace, interval = self.pace, self.interval
        pace.next_at = (pace.next_at if pace.next_at > now - CATCH_UP else now - CATCH_UP) + interval * calls
        pace.interval = interval
        pace.first_at = pace.first_at or now
        pace.open += calls
        pace.calls += calls
        pace.sent_input += tokens_in
        pace.sent_output += tokens_out
        pace.open_input += tokens_in
        pace.open_output += tokens_out
        _count(pace, tokens_in, tokens_out, now)
        if interval and (grant.requests is None or self.rpm < grant.requests[0]):
            owed = pace.next_at - now if pace.next_at > now else 0
            left = int(self.rpm) + -owed // interval
            grant.requests = (int(self.rpm), left if left > 0 else 0, -(-owed // MILLISECOND))
        if self.tokens:
            _, limit, counts_in, counts_out = self.tokens[0]
            left = limit - pace.input * counts_in - pace.output * counts_out
            if grant.tokens is None or left < grant.tokens[1]:
                grant.tokens = (limit, left if left > 0 else 0, (pace.window[-1][0] + WINDOW - now) // MILLISECOND + 1)
            if self.gate.spread_tokens:
                self._spread(tokens_in * counts_in + tokens_out * counts_out, limit, now)
        if self.gate.learns:
            grant.mark, grant.ramping = (pace.calls, pace.sent_input, pace.sent_output), not pace.heard

    def _spread(self, tokens: int, limit: int, now: int) -> None:
        """Half a second's credit lets small calls fill the gaps that large ones leave."""
        pace = self.pace
        pace.tokens_next_at = max(pace.tokens_next_at, now - SECOND // 2) + tokens * MINUTE // limit
        pace.second = [*(sent for sent in pace.second if sent[0] + SECOND * MARGIN > now), (now, tokens)]


def _lower(configured: float, learned: int) -> float:
    return min(configured, learned) if configured and learned else configured or learned


def _count(pace: Pace, tokens_in: int, tokens_out: int, now: int) -> None:
    if pace.window and pace.window[-1][0] > now:
        slot = pace.window[-1]
        slot[1] += tokens_in
        slot[2] += tokens_out
    else:
        pace.window.append([now - now % SLOT + SLOT, tokens_in, tokens_out])
    pace.input += tokens_in
    pace.output += tokens_out


def finish(pace: Pace, ended: list[tuple[Hold, Outcome]], now: int) -> None:
    """Free the slots of calls that were admitted at one moment, and replace their estimates. Extra tokens count from
    now; unused ones leave their own slot."""
    open_in = open_out = more_in = more_out = unused_in = unused_out = 0
    mean = pace.mean_output
    for hold, outcome in ended:
        open_in += (expected_in := hold.input_tokens)
        open_out += (expected_out := hold.output_tokens)
        if outcome.counted is None:
            continue
        tokens_in, tokens_out = outcome.counted
        if tokens_out:
            mean = (mean * 7 + tokens_out) // 8 if mean else tokens_out
        if tokens_in > expected_in:
            more_in += tokens_in - expected_in
        else:
            unused_in += expected_in - tokens_in
        if tokens_out > expected_out:
            more_out += tokens_out - expected_out
        else:
            unused_out += expected_out - tokens_out
    pace.open -= len(ended)
    pace.open_input -= open_in
    pace.open_output -= open_out
    pace.mean_output = mean
    if now != pace.seen_at:
        advance(pace, now)
    if more_in or more_out:
        _count(pace, more_in, more_out, now)
    if unused_in or unused_out:
        _give_back(pace, unused_in, unused_out, ended[0][0].at)


def _give_back(pace: Pace, tokens_in: int, tokens_out: int, counted_at: int) -> None:
    for slot in reversed(pace.window):
        if slot[0] - SLOT <= counted_at < slot[0]:
            if tokens_in <= slot[1]:
                slot[1] -= tokens_in
                pace.input -= tokens_in
            if tokens_out <= slot[2]:
                slot[2] -= tokens_out
                pace.output -= tokens_out
            return


def postpone(pace: Pace, left_at: int) -> None:
    """A call left late. Space the next from when it really did, or the provider sees them bunched."""
    pace.next_at = max(pace.next_at, left_at + pace.interval - CATCH_UP)

"""The circuit breaker.

A provider's `Standing` holds three kinds of block: on one client (a pair), on everyone, and on one model.

    closed ── strikes ──> blocked ── cooldown, or force clear ──> closed
                             │ probe clear; for a model, its 30 s
                             v
                         half open ── the probe succeeds ──> closed
                             └─────── the probe strikes ───> blocked

No timer runs: the state is worked out when someone asks. Every block and clear advances `Standing.tick`, and each call
remembers the tick at its admission, which is how late news is told from a probe's.
"""

from collections.abc import Iterator

from airlock.rules.book import Book
from airlock.rules.calls import STRIKES, Outcome, Refusal, Verdict
from airlock.rules.periods import DAY, SECOND, whole_seconds
from airlock.rules.policy import BreakerRule, Client, Target
from airlock.rules.records import Block, Circuit, Hold, Pair, Standing

MODEL_FAILURES = 5
MODEL_COOLDOWN = 30 * SECOND
EVERYONE = ""

_WHO = {
    "client_provider": "{provider} for this client",
    "provider": "{provider} for all clients",
    "model": "{model} at {provider}",
}


def standing_key(provider: str) -> str:
    return "standing\t" + provider


def remaining(block: Block | None, now: int) -> int:
    return max(0, block.until - now) if block else 0


def _blocks(standing: Standing, client: str, model: str) -> Iterator[tuple[str, Block]]:
    if standing.block:
        yield "provider", standing.block
    if (pair := standing.pairs.get(client)) and pair.block:
        yield "client_provider", pair.block
    if circuit := standing.circuits.get(model):
        yield from (("model", circuit.blocks[who]) for who in (EVERYONE, client) if who in circuit.blocks)


def check(standing: Standing, client: Client, target: Target, now: int) -> Refusal | None:
    """The block that ends last, if any applies."""
    longest, found = 0, None
    for scope, block in _blocks(standing, client.id, target.model):
        if client.breaker.disabled and (block.cause != "manual" or block.half_open):
            continue
        wait = remaining(block, now) or (SECOND if block.probe and now < block.probe_until else 0)
        if wait > longest:
            longest, found = wait, (scope, block)
    if found is None:
        return None
    scope, block = found
    who, seconds = _WHO[scope].format(provider=target.provider, model=target.model), whole_seconds(longest)
    return Refusal(
        "circuit_breaker",
        "provider_blocked",
        f"Airlock paused requests to {who} to protect upstream standing. Retry after {seconds}s.",
        longest,
        {"scope": scope, "provider": target.provider, "cooldown_seconds": seconds, "reason": block.reason},
    )


def take_probes(standing: Standing, client: Client, model: str, call: str, now: int) -> bool:
    """Make an admitted call the probe of every half-open block in its way."""
    if client.breaker.disabled or client.breaker.bystander:
        return False
    probed = [block for _, block in _blocks(standing, client.id, model) if block.half_open]
    for block in probed:
        block.probe, block.probe_until = call, now + client.breaker.probe_timeout
    return bool(probed)


def report(book: Book, hold: Hold, outcome: Outcome, rule: BreakerRule, now: int) -> int:
    """Apply a call's ending. Returns the cooldown that its client now faces because of a strike."""
    key = standing_key(hold.provider)
    standing: Standing = book.records[key]
    verdict = outcome.verdict
    bad = verdict in STRIKES or verdict is Verdict.FAILED
    if rule.disabled or rule.bystander or not (bad or standing.tick or standing.circuits):
        return 0

    probed = [b for _, b in _blocks(standing, hold.client, hold.model) if b.half_open and hold.tick >= b.tick]
    for block in probed:
        if block.probe == hold.call:
            block.probe = ""
    circuit = standing.circuits.get(hold.model)
    if probed or bad or (circuit and circuit.failures):
        book.changed.add(key)

    if verdict is Verdict.OK:
        _close(standing, hold, probed)
    elif verdict is Verdict.FAILED:
        _fail(book, standing, hold, outcome, probed, now)
    elif bad:
        return _strike(book, standing, hold, outcome, rule, probed, now)
    return 0


def _among(block: Block | None, blocks: list[Block]) -> bool:
    return any(block is other for other in blocks)


def _close(standing: Standing, hold: Hold, probed: list[Block]) -> None:
    if _among(standing.block, probed):
        standing.block = None
    if (pair := standing.pairs.get(hold.client)) and _among(pair.block, probed):
        pair.block = None
    if circuit := standing.circuits.get(hold.model):
        circuit.failures.clear()
        circuit.blocks = {who: block for who, block in circuit.blocks.items() if not _among(block, probed)}


def _arm(standing: Standing, length: int, cause: str, reason: str, now: int) -> Block:
    standing.tick += 1
    standing.last_reason = reason
    return Block(now, now + length, standing.tick, cause, reason, half_open=cause == "failures")


def _announce(book: Book, provider: str, who: str, block: Block) -> None:
    seconds = whole_seconds(block.until - block.since)
    book.notices.append(
        {
            "event": "quarantine",
            "text": f"{provider} is quarantined for {who} for {seconds}s: {block.reason}.",
            "provider": provider,
            "cause": block.cause,
            "cooldown_seconds": seconds,
        }
    )


def _fail(book: Book, standing: Standing, hold: Hold, outcome: Outcome, probed: list[Block], now: int) -> None:
    _tidy(standing, DAY, now)
    circuit = standing.circuits.setdefault(hold.model, Circuit())
    circuit.touched_at = now
    mine = {who: circuit.blocks[who] for who in (EVERYONE, hold.client) if who in circuit.blocks}
    to_block = [who for who, block in mine.items() if _among(block, probed)]
    if not mine and hold.tick >= circuit.cleared:
        circuit.failures.append(hold.client)
        if len(circuit.failures) >= MODEL_FAILURES:
            to_block = [hold.client if len(set(circuit.failures)) == 1 else EVERYONE]
            circuit.failures.clear()
    for who in to_block:
        circuit.blocks[who] = _arm(standing, MODEL_COOLDOWN, "failures", outcome.reason, now)
        if not mine:
            _announce(book, hold.provider, f"model '{hold.model}'", circuit.blocks[who])


def _strike(
    book: Book, standing: Standing, hold: Hold, outcome: Outcome, rule: BreakerRule, probed: list[Block], now: int
) -> int:
    _tidy(standing, max(DAY, rule.window), now)
    pair = standing.pairs.setdefault(hold.client, Pair())
    pair.touched_at = now
    if hold.tick < max(pair.cleared, standing.cleared):
        return 0
    hint = outcome.hint if rule.follow_hint and outcome.verdict is Verdict.THROTTLED else None

    def escalate(block: Block | None, due: bool, cooldown: int, who: str) -> Block | None:
        if block and now < block.until:
            if hint and block.cause != "manual":
                block.until = max(block.until, min(now + hint, block.since + cooldown))
        elif (was_probe := _among(block, probed)) or due:
            length = cooldown if was_probe or hint is None else min(hint, cooldown)
            block = _arm(standing, length, outcome.verdict, outcome.reason, now)
            _announce(book, hold.provider, who, block)
        return block

    if not remaining(pair.block, now):
        pair.strikes = [at for at in pair.strikes if at > now - rule.window] + [now]
    pair.block = escalate(pair.block, len(pair.strikes) >= rule.threshold, rule.cooldown, f"client '{hold.client}'")
    if remaining(pair.block, now):
        pair.strikes = []
    if not rule.exempt:
        pair.escalating_at = now
        clients = sum(other.escalating_at > now - rule.window for other in standing.pairs.values())
        standing.block = escalate(
            standing.block, clients >= rule.escalation_threshold, rule.provider_cooldown, "everyone"
        )
    return max(remaining(pair.block, now), remaining(standing.block, now))


def _tidy(standing: Standing, memory: int, now: int) -> None:
    """Forget pairs and models that have been quiet for longer than any call lasts."""
    standing.pairs = {
        who: pair
        for who, pair in standing.pairs.items()
        if pair.touched_at > now - memory or remaining(pair.block, now)
    }
    standing.circuits = {model: c for model, c in standing.circuits.items() if c.touched_at > now - memory}


def _lift(block: Block | None, tick: int, probe: bool, now: int) -> Block | None:
    if block and probe and (now < block.until or block.half_open):
        return Block(now, min(now, block.since), tick, block.cause, block.reason, half_open=True)
    return None


def clear(book: Book, provider: str, client: str | None, probe: bool, now: int) -> None:
    """Lift a pair's quarantine, or a provider's with all its pairs."""
    standing: Standing = book.records[standing_key(provider)]
    book.changed.add(standing_key(provider))
    standing.tick += 1
    if client is None:
        standing.cleared = standing.tick
        standing.block = _lift(standing.block, standing.tick, probe, now)
        probe = probe and standing.block is None  # the provider's one probe speaks for every pair
    for who in standing.pairs if client is None else [client]:
        block = standing.pairs[who].block if who in standing.pairs else None
        standing.pairs[who] = Pair([], 0, _lift(block, standing.tick, probe, now), standing.tick, now)


def quarantine(book: Book, provider: str, length: int, now: int) -> None:
    standing: Standing = book.records[standing_key(provider)]
    book.changed.add(standing_key(provider))
    standing.block = _arm(standing, length, "manual", "an operator's quarantine", now)
    _announce(book, provider, "everyone", standing.block)


def reset_circuit(book: Book, provider: str, model: str, now: int) -> None:
    standing: Standing = book.records[standing_key(provider)]
    book.changed.add(standing_key(provider))
    standing.tick += 1
    standing.circuits[model] = Circuit(cleared=standing.tick, touched_at=now)

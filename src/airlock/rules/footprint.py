"""Every record that a call touches. Calls come in runs, so it is worked out once and kept while the records are."""

from airlock.rules import breaker, budgets, threat
from airlock.rules.book import Book
from airlock.rules.calls import Call, Run
from airlock.rules.pacing import Limits
from airlock.rules.policy import Client, Target
from airlock.rules.records import Standing

REMEMBERED = 2048


def keys_for(book: Book, call: Call, now: int) -> list[str]:
    """The records that admission is likely to lack, so that a batch can load them at once."""
    client, keys = call.client, list[str]()
    for offer in call.offers:
        if (client, call.run, target := offer.target) not in book.footprints:
            keys += (threat.conduct_key(client.id), breaker.standing_key(target.provider))
            keys += budgets.run_keys(client.team, call.run)
            keys += [one.key for one in client.calendar.at(now).meters + target.calendar.at(now).meters]
            keys += [gate.key for gate in client.gates + target.gates]
    return keys


class Footprint:
    __slots__ = ("accounts", "conduct", "day", "end", "gates", "keys", "paces", "refusal", "standing", "start")

    def __init__(self, book: Book, client: Client, run: Run, target: Target, now: int) -> None:
        records, ours, theirs = book.records, client.calendar.at(now), target.calendar.at(now)
        meters = budgets.run_meters(book, client, run)
        self.refusal = budgets.check_run(client, run, meters)
        meters += ours.meters + theirs.meters
        self.accounts = [(meter, records[meter.key]) for meter in meters]  # the pipeline's first
        self.keys = tuple([meter.key for meter in meters])
        self.gates = [Limits.of(book, gate) for gate in client.gates + target.gates]  # the model's last
        self.paces = tuple([limits.gate.key for limits in self.gates])
        self.standing: Standing = records[breaker.standing_key(target.provider)]
        self.conduct = threat.conduct_key(client.id)
        self.day, self.start, self.end = ours.day, max(ours.start, theirs.start), min(ours.end, theirs.end)


def footprint(book: Book, client: Client, run: Run, target: Target, now: int) -> Footprint:
    found: Footprint | None = book.footprints.get(key := (client, run, target))
    if found is None or not found.start <= now < found.end:
        found = Footprint(book, client, run, target, now)
        if len(book.footprints) >= REMEMBERED:
            book.footprints.clear()
        book.footprints[key] = found
    return found

"""What a call's headers say, apart from its key and user. Programs repeat the rest, so those are read once."""

from functools import lru_cache

from msgspec import Struct

from airlock.gateway import headers, identity
from airlock.gateway.labels import USER_HEADERS, read_tags
from airlock.http.exchange import Headers
from airlock.rules.calls import Run
from airlock.rules.policy import Client

REMEMBERED = 512

_APART = frozenset({b"content-length", b"authorization", *identity.KEY_HEADERS, *USER_HEADERS})


class Envelope(Struct, frozen=True, gc=False):
    run: Run
    priority: int
    max_wait: int
    tags: tuple[str, ...]
    long_context: bool  # a beta header widens the context window
    upstream: bytes  # the lines that go on to the provider


def read_envelope(given: Headers, client: Client, pinned: Run | None) -> Envelope:
    rest = given.copy()
    for name in _APART.intersection(given):
        del rest[name]
    return _read(client.priority, client.policy.max_wait, client.tags, pinned, *rest, *rest.values())


@lru_cache(maxsize=REMEMBERED)
def _read(
    priority: int, max_wait: int, tags: tuple[str, ...], pinned: Run | None, *names_then_values: bytes
) -> Envelope:
    given = dict(zip(names_then_values, names_then_values[len(names_then_values) // 2 :], strict=False))
    priority, max_wait = identity.read_urgency(given, priority, max_wait)
    return Envelope(
        run=identity.read_run(given, pinned),
        priority=priority,
        max_wait=max_wait,
        tags=read_tags(given, tags),
        long_context=b"context-1m" in given.get(b"anthropic-beta", b""),
        upstream=headers.upstream(given),
    )

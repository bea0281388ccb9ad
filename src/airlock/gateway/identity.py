"""Who is calling, and where the call stands in their work."""

import asyncio
import re
import time
from urllib.parse import unquote_to_bytes

from msgspec.structs import replace

from airlock.config.callers import Callers, client_id, digest
from airlock.config.schema import ClientSettings
from airlock.errors import InvalidRequest
from airlock.gateway.keyring import Holder, Keyring
from airlock.gateway.labels import header_id
from airlock.http.exchange import Exchange, Headers
from airlock.money import to_nanos
from airlock.rules.calls import Refusal, Run
from airlock.rules.periods import SECOND
from airlock.rules.policy import PRIORITIES, Client
from airlock.rules.runs import tighter

KEY_HEADERS = (b"x-api-key", b"api-key", b"x-goog-api-key")
KEY_IN_QUERY = re.compile(rb"(?:^|&)(?:k|%6[bB])(?:e|%65)(?:y|%79)=([^&]*)")
REMEMBERED = 4096
BUILT_AT_ONCE = 100

BAD_KEY = Refusal(
    "key", "invalid_api_key", "This Airlock does not know that API key, or it was revoked or has expired."
)
READ_ONLY = Refusal("request", "forbidden", "A viewer's key reads reports. It cannot call a model.")
FOREIGN = Refusal(
    "origin",
    "foreign_request",
    "This Airlock has no keys, so it answers only programs on its own host, not proxies or web pages. "
    "Set AIRLOCK_MASTER_KEY or add clients to open it.",
)

# AWS's SDKs send a bearer token only over HTTPS, so a key may also stand as the access key's id.
_KEY_IN_SIGNATURE = re.compile(rb"AWS4-HMAC-SHA256 +Credential=(\S{1,512}?)/\d{8}/")
_LOOPBACK = re.compile(rb"(https?://)?(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_NO_RUN = Run()


def presented_key(exchange: Exchange) -> bytes:
    headers = exchange.headers
    if (value := headers.get(b"authorization")) and value[:7].lower() == b"bearer ":
        return value[7:].strip()
    for name in KEY_HEADERS:
        if value := headers.get(name):
            return value.strip()
    if signed := _KEY_IN_SIGNATURE.match(headers.get(b"authorization", b"")):
        return signed[1]
    found = KEY_IN_QUERY.search(exchange.query)
    return unquote_to_bytes(found[1]) if found else b""


def is_foreign(headers: Headers) -> bool:
    """A web page, or a proxy in front, can reach a loopback port on behalf of anybody."""
    return any(name == b"forwarded" or name.startswith(b"x-forwarded-") for name in headers) or not all(
        _LOOPBACK.fullmatch(headers[name]) for name in (b"host", b"origin") if name in headers
    )


class Identities:
    """Clients by key and by name, under one config. Each is the same object for as long as nothing changes."""

    def __init__(self, callers: Callers, keyring: Keyring) -> None:
        self.callers, self.keyring = callers, keyring
        self._by_header: dict[bytes | None, Client] = {}  # configured clients, which last as long as this object
        self._configured: dict[str, Client] = {}  # by the id of the key in the file
        self._stored: dict[str, tuple[Holder, Holder | None, Client]] = {}  # with the sponsor it was built on
        self._made: dict[tuple[str, str | None], Client] = {}
        self._number, self._prepared = keyring.number, 0  # the keyring's, as of `_made` and of `prepare`

    @property
    def open(self) -> bool:
        """No key has ever been set, so any key is an identity."""
        return not (self.callers.by_digest or self.keyring.keys)

    def identify(self, exchange: Exchange) -> Client | Refusal:
        """Who is calling a model."""
        if client := self._by_header.get(authorization := exchange.headers.get(b"authorization")):
            return client
        key = presented_key(exchange)
        who = self.recognise(key, exchange.headers)
        if isinstance(who, Refusal):
            return who
        if who.role == "viewer":
            return READ_ONLY
        if who.name in self.callers.by_name and authorization == b"Bearer " + key:
            listed = self.callers.by_digest.get(digest(key))
            if listed and listed is not self.callers.master:
                self._by_header[authorization] = who
        return who

    def recognise(self, key: bytes, headers: Headers) -> Client | Refusal:
        """Whose key this is, whatever its role."""
        key_digest = digest(key)
        listed = self.callers.by_digest.get(key_digest)
        if (
            listed
            and listed is self.callers.master
            and (b"x-airlock-client" in headers or b"x-airlock-team" in headers)
        ):
            name = header_id(headers, b"x-airlock-client") or listed.name
            return self.acting_as(name, header_id(headers, b"x-airlock-team"))
        if client := self.holder_of(key_digest):
            return client
        if not self.open:
            return BAD_KEY
        return FOREIGN if is_foreign(headers) else self.acting_as(client_id(key) if key else "anonymous")

    def holder_of(self, key_digest: bytes) -> Client | None:
        """Whose key has this hash, if it works now."""
        if listed := self.callers.by_digest.get(key_digest):
            return self._from_file(listed)
        credential = self.keyring.keys.get(key_digest)
        return self._from_store(credential.holder) if credential and time.time_ns() < credential.until else None

    def _from_file(self, listed: Client) -> Client:
        """The config reader knows a client by its present key, and the store by its name's first."""
        client = self._configured.get(listed.id)
        if client is None:
            callers, client = self.callers, listed
            entry = callers.entries[listed.id]
            identity = self.keyring.directory.id_of(listed.name)
            if entry.name and identity != listed.id and identity in self.keyring.holders:
                client = callers.client(identity, entry)
                if listed.id in callers.settings.circuit_breaker.clients or listed.id in callers.overrides.clients:
                    client = replace(client, breaker=listed.breaker)
                client = replace(client, threat=listed.threat and client.threat)
            self._configured[listed.id] = client
        return client

    def _from_store(self, holder: Holder) -> Client:
        made, sponsor = self._stored.get(holder.key.id), self.keyring.holders.get(holder.key.sponsor)
        if made is None or made[0] is not holder or made[1] is not sponsor:
            assert holder.settings is not None
            made = self._stored[holder.key.id] = (holder, sponsor, self._build(holder.key.id, holder.settings))
        return made[2]

    def _build(self, identity: str, settings: ClientSettings) -> Client:
        holder = self.keyring.holders.get(identity)
        sponsor = self.settings_of(holder.key.sponsor) if holder and holder.key.sponsor else None
        return self.callers.client(identity, settings, self.callers.client(*sponsor) if sponsor else None)

    def listed(self, name: str) -> Client | None:
        """The config file's client with this name or id."""
        by_name = self.callers.by_name
        found = by_name.get(name) or by_name.get(self.keyring.directory.name_of(name))
        return self._from_file(found) if found else None

    def settings_of(self, name: str) -> tuple[str, ClientSettings] | None:
        """The id and settings of a client that has or had a key, by id or name."""
        if client := self.listed(name):
            return client.id, self.callers.entries[self.callers.by_name[client.name].id]
        holder = self.keyring.holders.get(self.keyring.directory.id_of(name))
        return (holder.key.id, holder.settings) if holder and holder.settings and holder.key.secrets else None

    def acting_as(self, name: str, team: str | None = None) -> Client:
        if self._number != self.keyring.number or len(self._made) >= REMEMBERED:
            self._number, self._made = self.keyring.number, {}
        client = self._made.get((name, team))
        if client is None:
            directory = self.keyring.directory
            identity = directory.id_of(name)
            identity, settings = self.settings_of(name) or (identity, ClientSettings(name=directory.name_of(identity)))
            client = self._made[name, team] = self._build(identity, replace(settings, team=team or settings.team))
        return client

    async def prepare(self) -> None:
        """Build the stored keys' clients a few at a time, so that `known` holds up no call."""
        if self._prepared != (number := self.keyring.number):
            for count, holder in enumerate(list(self.keyring.holders.values()), 1):
                if holder.key.secrets and holder.settings and holder.key.revoked_at is None:
                    self._from_store(holder)
                if not count % BUILT_AT_ONCE:
                    await asyncio.sleep(0)
            self._prepared = number

    def known(self) -> list[Client]:
        """Every client whose key works now."""
        now = time.time_ns()
        stored = [one for one in self.keyring.holders.values() if one.key.secrets and one.state(now) == "active"]
        return [*map(self._from_file, self.callers.by_digest.values()), *map(self._from_store, stored)]


def _usd(headers: Headers, name: bytes) -> int | None:
    if name not in headers:
        return None
    try:
        return to_nanos(headers[name].decode("latin-1"), "")
    except ValueError as error:
        raise InvalidRequest(f"{name.decode().title()}{error}.", "invalid_header") from None


def read_run(headers: Headers, pinned: Run | None) -> Run:
    """Airlock's own headers first, then those that Claude Code and Codex send by themselves."""
    pipeline = header_id(headers, b"x-airlock-pipeline") or header_id(headers, b"x-claude-code-session-id")
    task = header_id(headers, b"x-airlock-task")
    parent = header_id(headers, b"x-airlock-parent-task")
    if b"x-claude-code-agent-id" in headers and not task:
        task = header_id(headers, b"x-claude-code-agent-id")
        parent = parent or header_id(headers, b"x-claude-code-parent-agent-id")
    if b"session-id" in headers or b"session_id" in headers:
        session = header_id(headers, b"session-id") or header_id(headers, b"session_id")
        pipeline = pipeline or session
        if not task and (b"x-codex-parent-thread-id" in headers or b"x-openai-subagent" in headers):
            task, spawner = header_id(headers, b"thread-id"), header_id(headers, b"x-codex-parent-thread-id")
            parent = parent or ("" if spawner == session else spawner)  # the main thread is the run, not a task
    pipeline_cap, task_cap = _usd(headers, b"x-airlock-pipeline-max-usd"), _usd(headers, b"x-airlock-task-max-usd")
    if pinned and (pinned.pipeline or pinned.task):
        run = replace(pinned, pipeline_cap=tighter(pipeline_cap, pinned.pipeline_cap))
        if not run.task:
            return replace(run, task=task, parent=parent, task_cap=task_cap)
        return run.within(task, task_cap) if task or task_cap is not None else run
    if pipeline_cap is not None and not pipeline:
        raise InvalidRequest("X-Airlock-Pipeline-Max-Usd needs X-Airlock-Pipeline to name the run.", "invalid_header")
    if pipeline or task or parent or task_cap is not None:
        return Run(pipeline, task, parent, pipeline_cap, task_cap)
    return _NO_RUN


def read_urgency(headers: Headers, priority: int, max_wait: int) -> tuple[int, int]:
    """The priority and the longest wait, from the client's own. A header can only give up what the operator allowed."""
    if (asked := headers.get(b"x-airlock-priority")) is not None:
        if (name := asked.decode("latin-1").strip().lower()) not in PRIORITIES:
            raise InvalidRequest("X-Airlock-Priority must be high, normal or low.", "invalid_header")
        priority = max(priority, PRIORITIES.index(name))
    if (asked := headers.get(b"x-airlock-max-wait")) is not None:
        if not re.fullmatch(rb"\d{1,12}(\.\d{0,20})?\s*", asked):
            raise InvalidRequest("X-Airlock-Max-Wait must be a number of seconds, 0 or more.", "invalid_header")
        max_wait = min(max_wait, int(float(asked) * SECOND))
    return priority, max_wait

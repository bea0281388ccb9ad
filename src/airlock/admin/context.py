"""What an admin route works with: who is acting, what they may see, a snapshot to read, and audited changes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from airlock.admin import trail
from airlock.admin.balances import Balances
from airlock.admin.trail import Undo as Undo
from airlock.errors import InvalidRequest
from airlock.gateway.directory import team_of
from airlock.gateway.gateway import Gateway
from airlock.gateway.identity import Identities
from airlock.rules import breaker, controls, keys
from airlock.rules.policy import Client
from airlock.rules.transaction import Transaction
from airlock.store.base import Store
from airlock.text import nearest

T = TypeVar("T")

MASTER_KEY, ADMIN_TOKEN = BUILT_IN_ACTORS = ("master_key", "admin_token")

_balances: WeakKeyDictionary[Identities, tuple[int, Balances]] = WeakKeyDictionary()


class Context:
    def __init__(
        self, gateway: Gateway, actor: str, address: str, caller: Client | None = None, credential: bytes = b""
    ) -> None:
        """With no `caller`, it is the master key or the admin token that acts."""
        self.gateway, self.actor, self.address, self.caller = gateway, actor, address, caller
        self.credential = credential  # the hash of the key that came with the request, if one did
        self.engine, self.routes, self.identities = gateway.engine, gateway.setup.routes, gateway.identities
        self.directory = gateway.keyring.directory
        self.role: str = caller.role if caller else "admin"
        self.team = caller.team if caller and self.role in ("client", "lead") else None
        self.client = caller.id if caller and self.role == "client" else None
        self.undoing: int | None = None  # the audit record that this request takes back
        self._undid = False

    def sees(self, team: str | None, client: str | None = None) -> bool:
        """Whether the caller may see what belongs to this team and, if any, this client's id."""
        return self.team in (None, team) and self.client in (None, client)

    def narrow(self, filters: dict[str, Any]) -> dict[str, Any]:
        """Filters by label, with the client as its id, and kept to what the caller may see."""
        narrowed = dict(filters)
        if narrowed.get("client"):
            narrowed["client"] = self.client_id(narrowed["client"])
        for label, own in (("team", self.team), ("client", self.client)):
            if own is not None:
                if narrowed.get(label) not in (None, own):
                    raise forbidden(f"A {self.role}'s key reads only its own {label}.")
                narrowed[label] = own
        return narrowed

    def manage(self, name: str) -> Client:
        """A client that the caller may change. To a lead, another team's does not exist."""
        client = self.identities.acting_as(name if self.team is None else self.known_client(name))
        self.check_manages(client.id, client.role)
        return client

    def check_manages(self, client: str, role: str) -> None:
        if self.caller and client == self.caller.id:
            raise forbidden("Nobody changes their own key or limits. Ask an admin.")
        if self.team is not None and role != "client":
            raise forbidden("A lead manages only keys whose role is client.")

    def known_client(self, name: str) -> str:
        """The id of a client that has or had a key, and that the caller may see."""
        found = self.identities.settings_of(name)
        if found is None or not self.sees(found[1].team, found[0]):
            raise missing("client", name)
        return found[0]

    def teams(self) -> set[str]:
        """Those that the config names, or that have a key."""
        callers, holders = self.identities.callers, self.gateway.keyring.holders.values()
        teams = {*callers.settings.budgets.teams, *(entry.team for entry in callers.entries.values())}
        teams.update(team_of(holder.key) for holder in holders if holder.key.secrets)
        return {team for team in teams if self.team in (None, team)}

    def balances(self) -> Balances:
        """Kept until the config or a key changes, since it takes a pass over every client."""
        number, kept = self.gateway.keyring.number, _balances.get(self.identities)
        if kept is None or kept[0] != number:
            kept = _balances[self.identities] = (number, Balances(self.identities, self.routes.calendars))
        return kept[1]

    def client_id(self, name: str) -> str:
        found = self.identities.settings_of(name)
        return found[0] if found else self.directory.id_of(name)

    async def clients(self) -> list[Client]:
        """Those with keys, and any others that have called today, are paused or are in a breaker's memory."""
        identities, view = self.identities, self.balances()
        known = {client.id: client for client in identities.known()}

        def seen(txn: Transaction, now: int) -> set[str]:
            accounts = (one for name in self.routes.calendars for one in breaker.by_account(txn, name).values())
            pairs = {who for breakers in accounts for who in breakers.pairs}
            pairs |= paused_clients(txn)
            return pairs | {meter.id for meter in view.periodic(txn, now, "client")}

        others = [] if self.team is not None else map(identities.acting_as, await self.read(seen) - known.keys())
        return [client for client in (*known.values(), *others) if self.sees(client.team, client.id)]

    async def seen_client(self, name: str) -> Client:
        """One of `clients`, by name or id."""
        if (found := self.identities.settings_of(name)) and self.sees(found[1].team, found[0]):
            return self.identities.acting_as(name)
        identity, clients = self.client_id(name), await self.clients()
        if client := next((client for client in clients if client.id == identity), None):
            return client
        raise missing("client", name, [client.name for client in clients])

    def named(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row whose `client` is an id, with the name there instead."""
        return row | {"client": self.directory.name_of(row["client"]), "client_id": row["client"]}

    def named_budget(self, row: dict[str, Any]) -> dict[str, Any]:
        return row | {"name": self.directory.name_of(row["id"]) if row["scope"] == "client" else row["id"]}

    def is_paused(self, txn: Transaction) -> bool:
        """Whether the caller is, by name, with its sponsor or with its team."""
        caller = self.caller
        own = [("team", caller.team), *(("client", one) for one, _ in caller.identities)] if caller else []
        return any(controls.is_paused(txn, scope, name) for scope, name in own)

    async def query(self, read: Callable[[Store], T]) -> T:
        """Read one moment of the store, on another thread and off the money lock."""
        return await self.engine.report(read)

    async def read(self, work: Callable[[Transaction, int], T]) -> T:
        """The same, for records. Nothing that `work` changes is kept."""
        return await self.query(lambda store: work(Transaction(store), self.engine.batches.now))

    async def change(
        self,
        action: str,
        apply: Callable[[Transaction, int], dict[str, Any] | None],
        *,
        undo: Sequence[Undo] = (),
        **facts: Any,
    ) -> dict[str, Any]:
        """Make a change and record it, in one transaction. `apply` may return more facts, and `undo` among them."""

        def work(txn: Transaction, now: int) -> dict[str, Any]:
            if self.role == "lead" and self.is_paused(txn):
                raise forbidden("This key is paused, so it changes nothing. Ask an admin.")
            record: dict[str, Any] = {
                "actor": self.actor,
                "actor_role": self.role,
                "address": self.address,
                "action": action,
            }
            if self.undoing is not None:
                record["undoes"] = self.undoing
                if not self._undid:  # by an earlier step of the same undo
                    trail.mark_undone(txn, self.undoing)
            found = {"undo": undo} | facts | (apply(txn, now) or {})
            steps = found.pop("undo")
            return trail.append(txn, now, record | found | record, steps)

        record = await self.engine.ask(work)
        self._undid = True
        self.gateway.telemetry.note({"event": "admin", **record})
        return record


def paused_clients(txn: Transaction) -> set[str]:
    found = (keys.parts(key)[1] for key, _ in txn.scan(keys.pause("client", "")))
    return {client for client in found if controls.is_paused(txn, "client", client)}


def missing(kind: str, name: str, names: list[str] | None = None) -> InvalidRequest:
    return InvalidRequest(f"There is no {kind} '{name}'.{nearest(name, names or [])}", "not_found")


def forbidden(message: str) -> InvalidRequest:
    return InvalidRequest(message, "forbidden")

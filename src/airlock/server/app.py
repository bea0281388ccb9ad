"""Sends each request to the relay, the admin API or one of the small service routes."""

import asyncio
import hmac
import importlib
import time
from collections.abc import Coroutine
from typing import Any

from airlock import ui
from airlock.admin import routing
from airlock.admin.context import ADMIN_TOKEN, MASTER_KEY, Context
from airlock.apis import listing
from airlock.apis.table import api_at
from airlock.config.callers import digest
from airlock.engine.operations import STORE_DOWN
from airlock.errors import InvalidRequest, InvalidValue, StoreUnavailable
from airlock.gateway import identity, refusals
from airlock.gateway.gateway import Gateway
from airlock.gateway.labels import read_tags, read_user
from airlock.gateway.telemetry import CallEvent
from airlock.http.exchange import Exchange, Intake
from airlock.objects.dispatcher import Objects
from airlock.objects.table import route_of
from airlock.rules.calls import Refusal

_ADMIN, _UI = routing.PREFIX.encode(), ui.PATH.encode()
_LARGEST_FORM = 2**16
_NO_CREDENTIAL = Refusal(
    "key", "invalid_api_key", "This route needs a key, the master key or the admin token, as a bearer token."
)
_WORKER_DEAD = Refusal("store", "worker_died", "A background worker has died, and the log says why. Restart Airlock.")


class App:
    def __init__(self, gateway: Gateway, admin_token: str | None) -> None:
        self.gateway = gateway
        self._token = admin_token and digest(admin_token.encode())
        self._modules: dict[str, Any] = {}
        self.objects = Objects(gateway)
        self._site: Any = None
        self._services = {
            b"/livez": self._live,
            b"/readyz": self._ready,
            b"/health": self._ready,
            b"/metrics": self._metrics,
            b"/airlock/budget": self._own_budgets,
        }

    def handle(self, exchange: Exchange) -> Coroutine[Any, Any, Any]:
        if api := api_at(exchange.method, exchange.path):
            return self.gateway.relay(exchange, api)
        return self._serve(exchange)

    async def screen(self, exchange: Exchange) -> Intake | None:
        """Before a body is taken: a stranger's is not, and each client's counts against its own share of memory."""
        if exchange.path.startswith(_ADMIN):
            context = await self._context(exchange)
            return Intake(context.actor) if context else None
        if exchange.path.startswith(_UI) and exchange.length is not None and exchange.length <= _LARGEST_FORM:
            return Intake(f"address:{exchange.peer}")
        route = route_of(exchange, exchange.path)
        if route and route.action == "chunk":  # its URL is its credential, which is checked before any of it is read
            return Intake(exchange.peer, streamed=True)
        try:
            who = await self.gateway.authenticate(exchange)
        except InvalidRequest as error:
            who = Refusal("request", error.code, error.message)
        if isinstance(who, Refusal):
            event = CallEvent(time.time_ns(), self.gateway.engine.new_id())
            event.status = refusals.send(exchange, who, b"x-airlock-request-id: %b\r\n" % event.id.encode())
            event.refused(who)
            self.gateway.telemetry.record(event)
            return None
        return Intake(who.id, streamed=bool(route and route.streamed))

    async def _serve(self, exchange: Exchange) -> None:
        try:
            if exchange.path.startswith(_ADMIN):
                await self._admin(exchange)
            elif exchange.path.startswith(_UI):
                await self._dashboard(exchange)
            elif exchange.method in (b"GET", b"HEAD") and exchange.path in self._services:
                await self._services[exchange.path](exchange)
            elif exchange.method in (b"GET", b"HEAD") and listing.PATH.fullmatch(exchange.path):
                await self._models(exchange)
            elif route := route_of(exchange, exchange.path):
                await self.objects.serve(exchange, route)
            else:
                await self.gateway.relay(exchange, None)
        except InvalidRequest as error:
            refusals.send(exchange, Refusal("request", error.code, error.message))
        except InvalidValue as error:
            refusals.send(exchange, Refusal("request", "invalid_value", str(error)))
        except StoreUnavailable:
            refusals.send(exchange, STORE_DOWN)

    async def _context(self, exchange: Exchange) -> Context | None:
        """Who is acting. Without a known key, refuses the request."""
        gateway, key = self.gateway, identity.presented_key(exchange)
        callers = gateway.setup.callers
        if self._token and hmac.compare_digest(digest(key), self._token):
            return Context(gateway, ADMIN_TOKEN, exchange.peer, credential=digest(key))
        if callers.master and callers.by_digest.get(digest(key)) is callers.master:
            return Context(gateway, MASTER_KEY, exchange.peer, credential=digest(key))
        who = gateway.identities.recognise(key, exchange.headers) if key else _NO_CREDENTIAL
        if who is identity.BAD_KEY and (who := await gateway.authenticate(exchange)) is identity.READ_ONLY:
            who = gateway.identities.recognise(key, exchange.headers)  # made a moment ago, on another worker
        if isinstance(who, Refusal):
            refusals.send(exchange, _NO_CREDENTIAL if who is identity.BAD_KEY else who)
            return None
        return Context(gateway, who.name, exchange.peer, who, digest(key))

    def _check_admin_is_on(self) -> None:
        if not self.gateway.setup.config.admin.enabled:
            raise InvalidRequest("The admin API and the dashboard are turned off (admin.enabled).", "not_found")

    async def _dashboard(self, exchange: Exchange) -> None:
        self._check_admin_is_on()
        await self._module("ui.routes")
        site = await self._module("ui.site")
        self._site = self._site or site.Site(self.gateway, self._token, self._context)
        await self._site.answer(exchange)

    async def _admin(self, exchange: Exchange) -> None:
        self._check_admin_is_on()
        if context := await self._context(exchange):
            await self._module("ui.routes")  # they join the table before the router is built
            api = await self._module("admin.api")
            exchange.respond(*await api.answer(context, exchange))

    async def _metrics(self, exchange: Exchange) -> None:
        if not self.gateway.setup.settings.public_metrics:
            if not (context := await self._context(exchange)):
                return
            if context.role not in routing.OVERSEERS:
                raise InvalidRequest("/metrics needs the key of a viewer or an admin.", "forbidden")
        metrics = await self._module("admin.metrics")
        exchange.respond(200, metrics.CONTENT_TYPE, await metrics.render(Context(self.gateway, "", "")))

    async def _live(self, exchange: Exchange) -> None:
        if self.gateway.alive:
            exchange.respond_json(200, {"status": "ok"})
        else:
            refusals.send(exchange, _WORKER_DEAD)

    async def _ready(self, exchange: Exchange) -> None:
        if self.gateway.closing:
            refusals.send(exchange, refusals.SHUTTING_DOWN)
            return
        await self.gateway.engine.ask(lambda txn, now: None)
        await self._live(exchange)

    async def _models(self, exchange: Exchange) -> None:
        if isinstance(who := await self.gateway.authenticate(exchange), Refusal):
            refusals.send(exchange, who)
        else:
            exchange.respond_json(200, listing.answer(exchange.path, exchange.headers, self.gateway.models(who)))

    async def _own_budgets(self, exchange: Exchange) -> None:
        gateway = self.gateway
        if isinstance(client := await gateway.authenticate(exchange), Refusal):
            refusals.send(exchange, client)
            return
        headers = exchange.headers
        run, labels = identity.read_run(headers, gateway.pinned), (read_user(headers), read_tags(headers, client.tags))
        people = await self._module("admin.people")
        rows = await people.own_budgets(Context(gateway, client.name, exchange.peer, client), run, *labels)
        exchange.respond_json(200, {"budgets": rows}, b"cache-control: no-store\r\n")

    async def _module(self, name: str) -> Any:
        """Start-up does not pay for these, and calls go on while they are imported and their clients are built."""
        if name not in self._modules:
            self._modules[name] = await asyncio.to_thread(importlib.import_module, f"airlock.{name}")
        await self.gateway.identities.prepare()
        return self._modules[name]

"""The one way in to stored objects, for the gateway, the library and `airlock run`."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial
from weakref import WeakSet, WeakValueDictionary

from airlock.apis.base import Api
from airlock.apis.body import encode
from airlock.apis.forms import Form
from airlock.config.deployment import Deployment
from airlock.config.routes import Routes
from airlock.engine.operations import STORE_DOWN
from airlock.errors import InvalidRequest, StoreUnavailable
from airlock.gateway import refusals
from airlock.gateway.attempt import Attempt
from airlock.gateway.envelope import read_envelope
from airlock.gateway.gateway import Gateway, Local
from airlock.gateway.labels import read_user
from airlock.gateway.request import Request, decode
from airlock.gateway.telemetry import CallEvent
from airlock.http.client import Broken, Silent, Unreachable
from airlock.http.exchange import SMALL_BODY, Exchange
from airlock.objects import batches, caches, files, holds, items, listing, responses, uploads
from airlock.objects.holds import Declined
from airlock.objects.names import may_name_any
from airlock.objects.places import Places, Where
from airlock.objects.table import FAMILIES, GEMINI, OPENAI, Route
from airlock.objects.visit import Visit, locate, names_in
from airlock.objects.watcher import Watcher
from airlock.rules.calls import Refusal
from airlock.rules.policy import Client

LARGE_AT_ONCE = 4  # for each client, since each may fill temporary files


def public_url(exchange: Exchange) -> bytes:
    """How the caller reaches this gateway, through any proxy in front of it."""

    def forwarded(name: bytes) -> bytes:
        return exchange.headers.get(b"x-forwarded-" + name, b"").partition(b",")[0].strip()

    scheme = b"https" if exchange.secure or forwarded(b"proto") == b"https" else b"http"
    host = forwarded(b"host") or exchange.headers.get(b"host", b"")
    return b"%b://%b%b" % (scheme, host, forwarded(b"prefix").rstrip(b"/"))


class Objects:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._places, self._uploads = gateway, Places(gateway), uploads.Uploads()
        self.watcher = Watcher(gateway, self._places)
        self._large = WeakValueDictionary[str, asyncio.Semaphore]()
        self._introduced = WeakSet[Routes]()
        gateway.objects = self
        gateway.keep_running("batch settlement", self.watcher.run())

    # Ordinary calls

    async def holder_of(self, request: Request, body: bytes, client: Client) -> Callable[[Deployment], bool] | None:
        gateway = self._gateway
        if not may_name_any(request.api, request.bounds):
            return None
        if isinstance(request.fields, Form):
            body = encode(dict(request.fields))
        if not (held := await locate(gateway, await names_in(gateway, body), client.team)):
            return None
        accounts = self._places.accounts()

        def holds_all(deployment: Deployment) -> bool:
            """A key that the config no longer has was probably replaced by another for its host."""
            here = Where.of(deployment.account)
            return all(one == here or (one.host == here.host and one not in accounts) for one in held)

        return holds_all

    def made(self, attempt: Attempt) -> bool:
        running = responses.made(attempt, self._places)
        if running:
            self.watcher.wake()
        return running

    def introduce(self, local: Local, api: Api, exchange: Exchange) -> None:
        """A program has shown its key in an ordinary call, so jobs that an earlier process left can be settled."""
        if local.routes in self._introduced:
            return
        self._introduced.add(local.routes)
        prefix, base = local.routes.listings[0].row.prefix, local.path.removesuffix(exchange.path)
        for family in FAMILIES.values():
            if prefix in family.makers and (family is OPENAI or api is family.api):
                self._places.own(family, local.routes, base.partition(b"/deployments/")[0], exchange.query)
                self.watcher.wake()

    # Their own routes

    async def serve(self, exchange: Exchange, route: Route, local: Local | None = None, public: bytes = b"") -> None:
        """`local.path` says that the caller has a key of its own. `public` is then any URL that leads it back here."""
        gateway = self._gateway
        event = CallEvent(time.time_ns(), gateway.engine.new_id(), api=f"{route.kind}_{route.action}")
        try:
            try:
                await self._serve(exchange, route, event, local, public)
                event.recorded = True  # what is free and went well is logged, but is no call to list
            except (Declined, InvalidRequest, StoreUnavailable, Unreachable, Broken) as error:
                _refuse(exchange, event, _refusal(error, event))
        except ConnectionError:
            event.outcome = "client_left"
        finally:
            gateway.telemetry.record(event)

    async def _serve(
        self, exchange: Exchange, route: Route, event: CallEvent, local: Local | None, public: bytes
    ) -> None:
        gateway = self._gateway
        if route.action == "chunk":
            if (upload := await gateway.engine.ask(partial(uploads.next_chunk, exchange))) is None:
                raise InvalidRequest("No upload through Airlock has this URL. Start it again.", "not_found")
            who = local.client if local else gateway.identities.acting_as(upload.client, upload.team)
            await self._uploads.go_on(self._visit(exchange, route, event, who, local, public), upload)
            return
        caller = local.client if local else await gateway.authenticate(exchange)
        if isinstance(caller, Refusal):
            raise Declined(caller)
        if b"content-encoding" in exchange.headers:
            if route.streamed:
                raise InvalidRequest("An upload or a batch cannot have a Content-Encoding.", "unsupported_encoding")
            await decode(exchange, caller.id)
        visit = self._visit(exchange, route, event, caller, local, public)
        if route.action == "create":
            await self._create(visit)
        elif route.action != "list":
            await items.serve(visit, self.watcher)
        else:
            await (visit.stream(visit.own) if visit.own else listing.answer(visit))

    def _visit(
        self, exchange: Exchange, route: Route, event: CallEvent, client: Client, local: Local | None, public: bytes
    ) -> Visit:
        gateway, own = self._gateway, None
        event.client, event.client_id, event.team = client.name, client.id, client.team
        envelope = read_envelope(exchange.headers, client, local.run if local else gateway.pinned)
        event.pipeline, event.task, event.user = envelope.run.pipeline, envelope.run.task, read_user(exchange.headers)
        event.tags, routes = envelope.tags, local.routes if local else gateway.setup.routes
        if local and local.path:
            own = self._places.own(route.family, routes, route.base, exchange.query)
        return Visit(
            services=gateway,
            places=self._places,
            exchange=exchange,
            route=route,
            event=event,
            client=client,
            envelope=envelope,
            routes=routes,
            own=own,
            public=public if local else public_url(exchange),
        )

    async def _create(self, visit: Visit) -> None:
        kind, length = visit.route.kind, visit.exchange.length
        await holds.check_not_stopped(visit)
        large = length is None or length > SMALL_BODY
        async with (
            self._large.setdefault(visit.client.id, asyncio.Semaphore(LARGE_AT_ONCE))
            if large
            else contextlib.nullcontext()
        ):
            if kind == "batch":
                try:
                    await batches.create(visit)
                finally:
                    self.watcher.wake()
            elif kind == "file":
                await (self._uploads.start if visit.route.family is GEMINI else files.upload)(visit)
            else:
                await (caches.create if kind == "cache" else items.create_conversation)(visit)


def _refusal(error: Exception, event: CallEvent) -> Refusal:
    if isinstance(error, Declined):
        return error.refusal
    if isinstance(error, InvalidRequest):
        return Refusal("request", error.code, error.message, None, error.facts)
    if isinstance(error, StoreUnavailable):
        return STORE_DOWN
    provider = event.provider or "The provider"
    if isinstance(error, Unreachable):
        return Refusal("upstream", "upstream_unreachable", f"{provider} could not be reached: {error}.")
    code = "upstream_timeout" if isinstance(error, Silent) else "upstream_broken"
    return Refusal("upstream", code, f"{provider} did not answer: {error}.")


def _refuse(exchange: Exchange, event: CallEvent, refusal: Refusal) -> None:
    if exchange.started:
        event.outcome = "client_left" if exchange.gone else refusal.code
        exchange.abort()
    else:
        event.status = refusals.send(exchange, refusal, b"x-airlock-request-id: %b\r\n" % event.id.encode())
        event.refused(refusal)

"""The path of a call: identify, read, then admit and attempt until something serves it or nothing is left to try."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from xxhash import xxh3_64

from airlock.apis.base import Api
from airlock.apis.body import LARGE_BODY
from airlock.apis.table import SERVED, api_at
from airlock.config.routes import Routes
from airlock.engine.operations import STORE_DOWN, Recalled, Ticket
from airlock.errors import InvalidRequest, StoreUnavailable
from airlock.gateway import refusals
from airlock.gateway.attempt import Attempt, ClientLeft
from airlock.gateway.charges import saved_by_cache
from airlock.gateway.envelope import read_envelope
from airlock.gateway.labels import USER_FIELDS, read_user, user_in
from airlock.gateway.plan import Plan
from airlock.gateway.quotes import Quote
from airlock.gateway.render import render, render_now
from airlock.gateway.request import Request, decode, read_request
from airlock.gateway.services import Services
from airlock.gateway.telemetry import CallEvent
from airlock.http.exchange import Exchange
from airlock.rules.calls import Call, Grant, Outcome, Refusal, Run, Short, Trace
from airlock.rules.endings import NOTHING, OK
from airlock.rules.periods import MILLISECOND, SECOND
from airlock.rules.policy import Client


class Local(NamedTuple):
    """What a caller in this process knows already."""

    client: Client
    run: Run
    routes: Routes
    nested: bool
    path: bytes = b""  # where the program sent the call, for routes from `Direct`
    on_settled: Callable[[CallEvent], None] | None = None  # before the answer's last bytes go out


class Relay:
    __slots__ = ("_goes_on", "client", "event", "exchange", "local", "plan", "request", "services")

    client: Client
    request: Request
    plan: Plan
    _goes_on: bool

    def __init__(self, services: Services, exchange: Exchange, local: Local | None) -> None:
        self.services, self.exchange, self.local = services, exchange, local
        self.event = CallEvent(time.time_ns(), services.engine.new_id())

    async def run(self, api: Api | None) -> CallEvent:
        """Whatever happens, it leaves one event."""
        services, exchange, event, local = self.services, self.exchange, self.event, self.local
        try:
            who = local.client if local else services.identities.identify(exchange)
            if not isinstance(who, Client) and not isinstance(who := await services.authenticate(exchange), Client):
                self._refuse(who)
                return event
            self.client = who
            event.client, event.client_id, event.team = who.name, who.id, who.team
            try:
                await self._read(api)
                answer = await self._serve()
            except InvalidRequest as error:
                answer = Refusal("request", error.code, error.message)
            except StoreUnavailable:
                answer = STORE_DOWN
            if isinstance(answer, Attempt):
                event.status = await render(answer) if answer.status == 429 else render_now(answer)
                if event.outcome is not OK and not exchange.gone:
                    self._count_repeat()
            else:
                await self._turn_down(answer)
        except ClientLeft:
            event.outcome = "client_left"
        finally:
            if services.telemetry.tracing:
                event.traceparent = exchange.headers.get(b"traceparent")
            services.telemetry.record(event)
        return event

    async def _read(self, api: Api | None) -> None:
        services, exchange, event, local = self.services, self.exchange, self.event, self.local
        if api is None:
            raise _no_such_route(exchange)
        if b"content-encoding" in exchange.headers:
            await decode(exchange, self.client.id)
        envelope = read_envelope(exchange.headers, self.client, local.run if local else services.pinned)
        event.pipeline, event.task, event.api = envelope.run.pipeline, envelope.run.task, api.name
        path = local.path if local else b""
        if len(exchange.body) > LARGE_BODY:
            request = await services.loop.run_in_executor(services.reading, read_request, exchange, api, envelope, path)
        else:
            request = read_request(exchange, api, envelope, path)
        self.request, bounds = request, request.bounds
        refers = bounds.unbounded or bounds.hosted or bounds.compares or bounds.images > bounds.inline_images
        if (refers or api.free) and services.objects and not request.sent_to:
            request.holder = await services.objects.holder_of(request, exchange.body, self.client)
        self._make_plan()

    def _make_plan(self) -> None:
        event, request = self.event, self.request
        event.user, event.tags = read_user(self.exchange.headers), request.envelope.tags
        if not (event.user or USER_FIELDS.isdisjoint(request.fields)):
            event.user = user_in(request.fields)
        routes = self.local.routes if self.local else self.services.setup.routes
        self.plan = plan = Plan(routes, request, self.client, event.pipeline or event.id)
        event.provider, event.model, event.name = plan.entries[0].target.provider, plan.entries[0].model, plan.name

    async def _serve(self) -> Attempt | Refusal:
        """The attempt or the refusal that the client should hear of."""
        heard: Attempt | Refusal | None = None
        ticket = None
        while True:
            admitted, quotes, ticket = await self._admit(ticket)
            if isinstance(admitted, Grant):
                attempt, ticket = self._next_attempt(quotes[admitted.candidate], admitted), None
                try:
                    with attempt:
                        await attempt.run()
                except asyncio.CancelledError:
                    self.event.status = render_now(attempt)
                    raise
                if not self._goes_on:
                    return attempt
                # What a server objects to of Airlock's own adding is no news for the client.
                heard = None if self.plan.adapted else attempt
            else:
                heard = _more_useful(heard, admitted)
                if not self.plan.after_refusal(admitted):
                    return heard
            if self.plan.pause:
                await asyncio.sleep(self.plan.pause / SECOND)
            if refusal := self._catch_up():
                return refusal

    async def _admit(self, ticket: Ticket | None) -> tuple[Grant | Refusal, list[Quote], Ticket | None]:
        """`ticket` is one whose place in the queue, and whose deadline, this one takes over."""
        services, exchange = self.services, self.exchange
        quotes, loose = self.plan.quotes(services.prefixes), True
        while True:
            if services.closing:
                return refusals.SHUTTING_DOWN, quotes, ticket
            if exchange.gone:
                raise ClientLeft
            ticket = Ticket(self._call(quotes, loose), ticket)
            admitted = services.engine.submit(ticket, services.loop)
            exchange.on_gone = admitted.cancel
            try:
                answer: Grant | Refusal | Recalled | Short = await admitted
            except asyncio.CancelledError:
                services.engine.withdraw(ticket)
                if exchange.gone:
                    raise ClientLeft from None
                raise
            exchange.on_gone = None
            if isinstance(answer, (Grant, Refusal)):
                return answer, quotes, ticket
            if isinstance(answer, Short):
                quotes, loose = await services.fitter.tighten(self.request, quotes, self.client, answer), False
            plan = self.plan
            if refusal := self._catch_up():
                return refusal, quotes, ticket
            if self.plan is not plan:
                quotes, loose = self.plan.quotes(services.prefixes), True

    def _call(self, quotes: list[Quote], loose: bool) -> Call:
        event, request, now, candidates = self.event, self.request, time.time_ns(), []
        envelope, free = request.envelope, request.api.free
        for quote in quotes:
            candidates.append(
                quote.deployment.for_free if free else quote.candidate(now) if loose else quote.explained(now)
            )
        return Call(
            id=f"{event.id}.{event.attempts + 1}" if event.attempts else event.id,
            client=self.client,
            run=envelope.run,
            model=self.plan.name,
            candidates=candidates,
            priority=envelope.priority,
            max_wait=envelope.max_wait,
            size=request.size,
            nested=self.local.nested if self.local else False,
            user=event.user,
            tags=event.tags,
            loose=loose,
            free=free,
        )

    def _catch_up(self) -> Refusal | None:
        """A call is judged by the key and the config in force when it is admitted, however long ago it came."""
        if self.local:
            return None
        who = self.services.identities.identify(self.exchange)
        if isinstance(who, Refusal):
            return who
        if who is not self.client or self.services.setup.routes is not self.plan.routes:
            self.client = who
            self.request.envelope = read_envelope(self.exchange.headers, who, self.services.pinned)
            self._make_plan()
        return None

    def _next_attempt(self, quote: Quote, grant: Grant) -> Attempt:
        event = self.event
        event.attempts += 1
        if grant.queued:
            event.queued_ms += grant.queued // MILLISECOND
        self._goes_on = False
        return Attempt(
            services=self.services,
            exchange=self.exchange,
            request=self.request,
            request_id=event.id,
            number=event.attempts,
            client=self.client,
            quote=quote,
            grant=grant,
            keep_back=self.plan.may_move_on(),
            on_end=self._on_end,
        )

    def _on_end(self, attempt: Attempt, outcome: Outcome) -> None:
        event, quote, plan, exchange = self.event, attempt.quote, self.plan, self.exchange
        name, reading = plan.name, attempt.reader.reading
        if attempt.basis is NOTHING and not (exchange.started or exchange.gone):
            self._goes_on = plan.after_attempt(attempt, outcome.verdict)
        elif outcome.verdict is OK:
            plan.served(attempt, self.services.prefixes, self.services.fitter)
        event.settled(attempt.grant.hold, outcome)
        event.name, event.recorded = name, not self._goes_on
        event.truncated = reading.truncated and quote.is_lowered(attempt.cap)
        if attempt.failure:
            event.outcome = attempt.failure.code
        outcome.trace = Trace(
            status=refusals.status_of(attempt.failure) if attempt.failure and not exchange.started else attempt.status,
            outcome=event.outcome,
            name=name,
            attempt=attempt.number,
            queued_ms=event.queued_ms,
            duration_ms=(time.time_ns() - event.time_ns) // MILLISECOND,
            truncated=event.truncated,
            saved=outcome.cache_read_tokens and saved_by_cache(quote, outcome, attempt.grant.hold.at),
            last=not self._goes_on,
        )
        if self.local and self.local.on_settled:
            self.local.on_settled(event)

    async def _turn_down(self, refusal: Refusal) -> None:
        client = self.client
        if refusal.source == "request":
            refusal = await self.services.count_invalid(client.id, client.threat) or refusal
        elif refusal.source not in ("threat_backoff", "store", "key"):
            self._count_repeat()
        self._refuse(refusal)

    def _refuse(self, refusal: Refusal) -> None:
        event = self.event
        event.status = refusals.send(self.exchange, refusal, b"x-airlock-request-id: %b\r\n" % event.id.encode())
        event.refused(refusal)

    def _count_repeat(self) -> None:
        exchange, event = self.exchange, self.event
        if rule := self.client.threat:
            exchange.shed_body()
            fingerprint = xxh3_64(exchange.body)
            fingerprint.update(f"\n{event.pipeline}\n{event.task}\n".encode() + exchange.path)
            self.services.count_repeat(self.client.id, rule, fingerprint.hexdigest())


def _more_useful(earlier: Attempt | Refusal | None, refusal: Refusal) -> Attempt | Refusal:
    """That a fallback could not be used either says little to a client that did not ask for it."""
    if earlier is None or refusal.source in ("key", "store", "threat_backoff"):
        return refusal
    if isinstance(earlier, Refusal) and earlier.source == refusal.source == "circuit_breaker":
        return min(earlier, refusal, key=lambda one: one.wait or 0)
    return earlier


def _no_such_route(exchange: Exchange) -> InvalidRequest:
    path = exchange.path[:100].decode("latin-1")
    if api_at(b"POST", exchange.path):
        return InvalidRequest(f"{path} takes POST.", "method_not_allowed")
    if exchange.method != b"POST":
        return InvalidRequest(f"Airlock has no route {path}. It relays POST to {SERVED}.", "not_found")
    return InvalidRequest(f"Airlock cannot meter {path}, so it does not relay it. It relays {SERVED}.", "not_metered")

"""The table of admin routes. It routes requests, checks what they carry, and is the OpenAPI description too."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, get_type_hints
from urllib.parse import parse_qsl, unquote

import msgspec

from airlock.errors import InvalidRequest
from airlock.http.exchange import Exchange
from airlock.text import check_id

PREFIX = "/airlock/admin"
MAX_BODY = 2**20

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


class Input(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A body, or for GET a query string."""


class Route:
    def __init__(self, method: str, path: str, handler: Callable[..., Awaitable[Any]]) -> None:
        self.method, self.path, self.handler = method, path, handler
        self.pattern = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>.+)", path))
        self.input: type[Input] | None = get_type_hints(handler).get("given")

    def arguments(self, match: re.Match[str], exchange: Exchange) -> dict[str, Any]:
        try:
            arguments: dict[str, Any] = {
                name: check_id(unquote(text), name) for name, text in match.groupdict().items()
            }
            if self.input and self.method == "GET":
                query = {name: check_id(value, name) for name, value in parse_qsl(exchange.query.decode())}
                arguments["given"] = msgspec.convert(query, self.input, strict=False)
            elif len(exchange.body) > MAX_BODY:
                raise ValueError(f"the body is larger than {MAX_BODY >> 20} MiB")
            else:
                given = msgspec.json.decode(exchange.body.strip() or b"{}", type=self.input or Input)
                arguments |= {"given": given} if self.input else {}
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"Bad request for {self.method} {self.path}: {error}.", "invalid_value") from None
        return arguments


ROUTES: list[Route] = []


def route(method: str, path: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        ROUTES.append(Route(method, path, handler))
        return handler

    return register


def find(exchange: Exchange) -> tuple[Route, dict[str, Any]]:
    path = exchange.path.decode("latin-1").removeprefix(PREFIX)
    matches = [(one, match) for one in ROUTES if (match := one.pattern.fullmatch(path))]
    for one, match in matches:
        if one.method.encode() == exchange.method:
            return one, one.arguments(match, exchange)
    if matches:
        raise InvalidRequest(f"This route takes {matches[0][0].method}.", "method_not_allowed")
    raise InvalidRequest(f"No such admin route. {PREFIX}/openapi.json lists them.", "not_found")


def openapi(version: str) -> dict[str, Any]:
    inputs = list(dict.fromkeys(one.input for one in ROUTES if one.input))
    references, schemas = msgspec.json.schema_components(inputs, ref_template="#/components/schemas/{name}")
    errors = {"400": "A bad body or query", "401": "No credential", "403": "A client's key", "404": "No such thing"}
    answers = {
        "200": {"description": "Done", "content": {"application/json": {"schema": {"type": "object"}}}},
        **{status: {"description": text} for status, text in (errors | {"503": "The store is down"}).items()},
    }
    paths: dict[str, dict[str, Any]] = {}
    for one in ROUTES:
        parameters = [
            {"name": n, "in": "path", "required": True, "schema": {"type": "string"}} for n in one.pattern.groupindex
        ]
        operation = {"operationId": one.handler.__name__, "summary": " ".join((one.handler.__doc__ or "").split())}
        extra: dict[str, Any] = {}
        if one.input and one.method == "GET":
            fields = schemas[one.input.__name__]["properties"]
            parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
        elif one.input:
            extra["requestBody"] = {"content": {"application/json": {"schema": references[inputs.index(one.input)]}}}
        entry = {**operation, "parameters": parameters, **extra, "responses": answers}
        paths.setdefault(PREFIX + one.path, {})[one.method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "Airlock admin API", "version": version},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"admin": {"type": "http", "scheme": "bearer"}}},
        "security": [{"admin": []}],
    }

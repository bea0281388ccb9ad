"""The `user` and `tag` labels that a caller puts on a call. They can only bring more budgets to bear on it."""

from hashlib import sha256

import msgspec

from airlock.apis import body
from airlock.apis.body import Fields
from airlock.errors import InvalidRequest
from airlock.http.exchange import Headers
from airlock.text import MAX_ID_LENGTH, check_id, plain

MOST_TAGS = 16
USER_FIELDS = frozenset({"user", "safety_identifier", "metadata"})
USER_HEADERS = (b"x-airlock-user", b"x-litellm-end-user-id", b"x-litellm-customer-id")
_TAG_HEADERS = (b"x-airlock-tags", b"x-litellm-tags")


class _ClaudeCodeUser(msgspec.Struct):
    """Claude Code's `metadata.user_id`, less its session id, which would make a new user of each session."""

    device_id: str
    account_uuid: str = ""


def read_user(headers: Headers) -> str:
    for name in USER_HEADERS:
        if name in headers and (user := _checked(headers[name], name)):
            return user
    return ""


def read_tags(headers: Headers, own: tuple[str, ...]) -> tuple[str, ...]:
    """With the client's own."""
    return own if headers.keys().isdisjoint(_TAG_HEADERS) else _tags(own, *map(headers.get, _TAG_HEADERS))


def user_in(fields: Fields) -> str:
    """Whom the body says that the call is for."""
    metadata = body.ANY(fields, "metadata")
    named = [body.ANY(fields, "user"), body.ANY(fields, "safety_identifier")]
    named.append(metadata.get("user_id") if isinstance(metadata, dict) else None)
    return next((_user_from_body(said) for said in named if said and isinstance(said, str)), "")


def header_id(headers: Headers, name: bytes) -> str:
    return _checked(headers[name], name) if name in headers else ""


def _checked(value: bytes, header: bytes, part: str = "") -> str:
    try:
        return check_id(text, "") if (text := value.decode("utf-8", "surrogateescape").strip(" \t")) else ""
    except ValueError as error:
        raise InvalidRequest(f"{part}{header.decode().title()}{error}.", "invalid_header") from None


def _tags(own: tuple[str, ...], *values: bytes | None) -> tuple[str, ...]:
    sent = {_checked(tag, _TAG_HEADERS[0], "Each tag in ") for value in values if value for tag in value.split(b",")}
    sent.discard("")
    if len(sent) > MOST_TAGS:
        raise InvalidRequest(f"A call may name {MOST_TAGS} tags, and this one names {len(sent)}.", "invalid_header")
    return tuple(sorted(sent.union(own)))


def _user_from_body(text: str) -> str:
    """The field is the provider's to judge, so nothing in it is refused. What is no id is shortened into one."""
    if text[0] == "{":
        try:
            claude = msgspec.json.decode(text, type=_ClaudeCodeUser)
            text = claude.account_uuid or claude.device_id or text
        except (ValueError, RecursionError):
            pass
    if len(text) <= MAX_ID_LENGTH and text.isprintable():
        return text
    return f"{plain(text[:64])[:64]}~{sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"

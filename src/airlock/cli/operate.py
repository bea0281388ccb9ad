"""Commands that change a running gateway or its store."""

import contextlib
import sys
from typing import Annotated, Any

import typer
from typer import Argument, Option

from airlock.admin.client import AdminClient
from airlock.cli import output
from airlock.cli.options import Json, Url, examples
from airlock.cli.output import usd
from airlock.text import plain

app = typer.Typer()
keys = typer.Typer(help="Make, list and revoke keys while the gateway runs.")
app.add_typer(keys, name="keys", epilog=examples("keys create nightly --team research", "keys revoke nightly"))

Team = Annotated[str | None, Option(help="The team, if several use this id.")]


def _done(record: Any, json: bool, text: str) -> None:
    output.as_json(record) if json else print(plain(text))


@app.command(
    "clear-quarantine", epilog=examples("clear-quarantine openai", "clear-quarantine openai --client nightly --force")
)
def clear_quarantine(
    provider: str,
    client: Annotated[str | None, Option(help="Only this client, by id or name.")] = None,
    force: Annotated[bool, Option("--force", help="Lift it outright, with no probe.")] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Let one call probe a quarantined provider. If it succeeds, the quarantine ends."""
    path = (*(("clients", client) if client else ()), "providers", provider, "clear-quarantine")
    record = AdminClient(url).call("POST", *path, mode="force" if force else "probe")
    effect = "`airlock status` shows any other block." if force else "If it was quarantined, the next call is a probe."
    _done(record, json, f"Cleared {provider}{f' for {client}' if client else ''}. {effect}")


@app.command("top-up", epilog=examples("top-up team research 50", "top-up system 500", "top-up pipeline nightly-42 5"))
def top_up(
    scope: Annotated[str, Argument(help="task, pipeline, client, team, provider or system.")],
    what: Annotated[list[str], Argument(metavar="[ID] USD", help="Which budget, and the dollars to add.")],
    team: Team = None,
    pipeline: Annotated[str | None, Option(help="A task's pipeline, if several use its id.")] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Raise a budget until it next resets."""
    try:
        (name,), amount = what[:-1] or [""], float(what[-1].removeprefix("$"))
    except ValueError:
        raise typer.BadParameter("give an id and then dollars, as in: top-up team research 50") from None
    record = AdminClient(url).call(
        "POST", "budgets", "top-up", scope=scope, id=name or None, usd=amount, team=team, pipeline=pipeline
    )
    row = record["budget"]
    _done(
        record,
        json,
        f"The limit of {scope} {row['id']} is now {usd(row['limit_usd'])}, with {usd(row['spent_usd'])} spent.",
    )


@app.command(epilog=examples("stop nightly-42", "stop nightly-42 --team research"))
def stop(pipeline: str, team: Team = None, url: Url = None, json: Json = False) -> None:
    """Refuse a pipeline run's further calls."""
    record = AdminClient(url).call("POST", "pipelines", pipeline, "stop", team=team)
    _done(record, json, f"Stopped {pipeline} of team {record['team']}. Its calls in flight will finish.")


@app.command(epilog=examples("correct", "correct 3f9c01a2b7e4-0000002a 0.04"))
def correct(
    call: Annotated[
        str | None, Argument(help="The call's X-Airlock-Request-Id. Without it, list the estimates.")
    ] = None,
    amount: Annotated[float | None, Argument(metavar="[USD]", help="What the provider billed.")] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """List the calls that were charged an estimate, or correct one."""
    admin = AdminClient(url)
    if call:
        record = admin.call("POST", "calls", call, "correct", usd=amount)
        _done(record, json, f"Call {call} now costs {usd(record['usd'])} instead of {usd(record['estimate_usd'])}.")
    elif json:
        output.as_json({"estimates": list(admin.pages("estimates"))})
    else:
        rows = ((e["id"], e["admitted_at"], e["team"], e["model"], usd(e["usd"])) for e in admin.pages("estimates"))
        output.table(("Call", "Admitted", "Team", "Model", ">Estimate"), rows)


@app.command(
    "copy-store",
    epilog=examples(
        "copy-store sqlite:///airlock.db postgresql://airlock@db/airlock",
        "copy-store sqlite:///airlock.db sqlite:///backup.db",
    ),
)
def copy_store(source: str, target: str) -> None:
    """Copy a store whole into an empty one: to move to PostgreSQL, to back up or to restore."""
    from airlock.errors import AirlockError
    from airlock.store import open_store
    from airlock.store.copy import copy_store
    from airlock.store.verify import verify

    with contextlib.closing(open_store(source, create=False)) as old, contextlib.closing(open_store(target)) as new:
        entries = copy_store(old, new)
        new.snapshot()
        if verify(new).mismatches:
            raise AirlockError(
                f"{new.name} was written, but its books do not balance. Run `airlock spend --verify` on the source."
            )
        print(plain(f"Copied {entries:,} ledger entries and every balance to {new.name}. The books balance."))


@keys.callback(invoke_without_command=True)
def _keys(context: typer.Context, url: Url = None, json: Json = False) -> None:
    if context.invoked_subcommand is None:
        list_keys(url, json)


@keys.command("create", epilog=examples("keys create nightly --team research --daily-max-usd 20 --expires-in-days 30"))
def create_key(
    name: str,
    team: str = "default",
    priority: Annotated[str, Option(help="high, normal or low.")] = "normal",
    daily_max_usd: float | None = None,
    rpm: float | None = None,
    tpm: int | None = None,
    max_parallel_requests: int | None = None,
    expires_in_days: float | None = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Make a key, and print it this once."""
    limits = {"daily_max_usd": daily_max_usd, "rpm": rpm, "tpm": tpm, "max_parallel_requests": max_parallel_requests}
    expiry = expires_in_days and expires_in_days * 86400
    record = AdminClient(url).call(
        "POST", "keys", name=name, team=team, priority=priority, expires_in_seconds=expiry, **limits
    )
    if not json:
        print(plain(f"Made {record['id']} for {name}. Airlock keeps only its hash, so copy it now:"), file=sys.stderr)
    _done(record, json, record["key"])


@keys.command("list", epilog=examples("keys list --json"))
def list_keys(url: Url = None, json: Json = False) -> None:
    """List the keys that were made this way."""
    found = list(AdminClient(url).pages("keys"))
    if json:
        output.as_json({"keys": found})
        return
    rows = (
        (k["id"], k["name"] or "", k["team"], k["state"], usd(k["daily_max_usd"]), k["expires_at"] or "never")
        for k in found
    )
    output.table(("Id", "Name", "Team", "State", ">Daily limit", "Expires"), rows)


@keys.command("revoke", epilog=examples("keys revoke nightly"))
def revoke_key(key: Annotated[str, Argument(help="Its id or name.")], url: Url = None, json: Json = False) -> None:
    """Revoke a key. Every worker refuses it within a second."""
    record = AdminClient(url).call("DELETE", "keys", key)
    _done(record, json, f"Revoked {record['id']}.")

"""Commands that show what is happening and where the money went."""

import contextlib
import os
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any

import typer
from typer import Option

from airlock.admin.client import AdminClient, GatewayAway
from airlock.cli import output
from airlock.cli.options import Json, Url, examples
from airlock.cli.output import usd
from airlock.text import plain

app = typer.Typer()

TABLE_ROWS = 50
_NAMES = {"pipeline": ["team", "pipeline"], "task": ["team", "pipeline", "task"]}
_FIGURES = (
    *("calls", "spent_usd", "estimated_usd", "overrun_usd", "shadow_calls", "shadow_usd"),
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"),
)

Row = dict[str, Any]


@app.command(epilog=examples("status", "status --json"))
def status(url: Url = None, json: Json = False) -> None:
    """Show budgets, quarantines and queues."""
    admin = AdminClient(url)
    budgets, providers = admin.call("GET", "budgets")["budgets"], admin.call("GET", "providers")["providers"]
    circuits = [row for row in admin.call("GET", "circuits")["circuits"] if row["cause"] or row["clients"]]
    limits = admin.call("GET", "limits", limit=1)
    if json:
        output.as_json(
            {
                "url": admin.url,
                "budgets": budgets,
                "providers": providers,
                "circuits": circuits,
                "queued": limits["queued"],
            }
        )
        return
    print(f"Airlock at {admin.url}, with {limits['queued']} calls queued\n")
    shown = [row for row in budgets if row["scope"] in ("system", "team") or row["limit_usd"] is not None]
    output.table(("Budget", "", ">Spent", ">Held", ">Limit", "", "Resets"), map(_budget_line, shown[:TABLE_ROWS]))
    if len(shown) > TABLE_ROWS:
        print(f"and {len(shown) - TABLE_ROWS} more, which --json lists")
    print()
    output.table(("Provider", "For", "State", "Reason"), _provider_lines(providers, circuits))


def _budget_line(row: Row) -> tuple[str, ...]:
    limit = row["limit_usd"]
    used = "" if limit is None else output.bar(row["spent_usd"] / limit if limit else 1, 10)
    name = "" if row["scope"] == "system" else row["id"]
    return (
        row["scope"],
        name,
        usd(row["spent_usd"]),
        usd(row["held_usd"]),
        usd(limit),
        used,
        row["resets_at"] or "never",
    )


def _provider_lines(providers: dict[str, Row], circuits: list[Row]) -> Iterator[tuple[str, ...]]:
    for name, provider in providers.items():
        states = {"all": provider, **provider["pairs"]}
        for row in (row for row in circuits if row["provider"] == name):
            states |= {f"{who} on {row['model']}": s for who, s in {"all": row, **row["clients"]}.items() if s["cause"]}
        for who, state in states.items():
            blocked = f"quarantined for {state['cooldown_remaining']}s" if state["quarantined"] else "healthy"
            yield name, who, "awaiting a probe" if state["half_open"] else blocked, state["reason"] or ""


@app.command(epilog=examples("spend --by model --since 7d", "spend --by day --team research --csv", "spend --verify"))
def spend(
    by: Annotated[str, Option(help="team, client, provider, model, pipeline, task, day or minute.")] = "team",
    since: Annotated[str | None, Option(help="A date, a time or an age such as 12h. Default: this month.")] = None,
    until: Annotated[str | None, Option(help="A date (included), a time or an age.")] = None,
    team: Annotated[str | None, Option(help="Only this team.")] = None,
    json: Json = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    verify: Annotated[bool, Option("--verify", help="Replay the ledger against every balance.")] = False,
    url: Url = None,
    store: Annotated[
        str | None, Option(help="Read this store directly. With no gateway running, the configured one is read.")
    ] = None,
) -> None:
    """Show where the money went."""
    most = 10**9 if json or csv else TABLE_ROWS + 1
    question = None if verify else {"by": by, "since": since, "until": until, "team": team}
    try:
        rows = _from_store(store, question, most) if store else _from_gateway(url, question, most)
    except GatewayAway:
        if url or os.environ.get("AIRLOCK_URL"):
            raise
        rows = _from_store(None, question, most)  # `airlock run` leaves a ledger and no gateway
    if verify:
        _show_verification(rows, json)
        raise typer.Exit(0 if rows["ok"] else 1)
    names = _NAMES.get(by, [by])
    if json:
        output.as_json({"by": by, "spend": rows})
    elif csv:
        output.as_csv([*names, *_FIGURES], rows)
    else:
        _show_spend(names, rows)


def _from_gateway(url: str | None, question: Row | None, most: int) -> Any:
    """The rows that answer the question, or with none, the verification."""
    admin = AdminClient(url, timeout=3600)
    return (
        list(islice(admin.pages("spend", min(most, 10_000), **question), most))
        if question
        else admin.call("GET", "verify")
    )


def _from_store(url: str | None, question: Row | None, most: int) -> Any:
    from datetime import UTC

    from airlock.admin import spend
    from airlock.config.load import load
    from airlock.store import open_store

    zone = UTC if url else (setup := load(None, os.environ)).callers.zone
    with contextlib.closing(open_store(url or setup.store, create=False)) as store:
        store.snapshot()
        if question is None:
            return spend.verification(store)
        return spend.report(spend.plan(zone, **question, limit=most, offset=0), store)["spend"]


def _show_spend(names: list[str], rows: list[Row]) -> None:
    if not rows:
        print("Nothing was spent in this range.")
        return
    shown, most = rows[:TABLE_ROWS], max(row["spent_usd"] for row in rows) or 1
    extras = {">Estimated": "estimated_usd", ">Overrun": "overrun_usd"}
    if any(row["shadow_calls"] for row in shown):
        extras[">Would be refused"] = "shadow_usd"

    def line(labels: list[str], row: Row, bar: str) -> list[str]:
        return [
            *labels,
            f"{row['calls']:,}",
            usd(row["spent_usd"]),
            bar,
            *(usd(row[n] or None, "-") for n in extras.values()),
        ]

    lines = [line([row[name] or "-" for name in names], row, output.bar(row["spent_usd"] / most)) for row in shown]
    if len(rows) == len(shown) > 1:
        lines.append(line(["Total", *[""] * (len(names) - 1)], {n: sum(row[n] for row in rows) for n in _FIGURES}, ""))
    output.table([*(name.title() for name in names), ">Calls", ">Spent", "", *extras], lines)
    if len(rows) > len(shown):
        print(f"These are the first {TABLE_ROWS}. --csv and --json list all.")


def _show_verification(result: Row, json: bool) -> None:
    if json:
        output.as_json(result)
    elif result["ok"]:
        print(f"The books balance: {result['entries']:,} ledger entries give all {result['accounts']:,} accounts.")
    else:
        print("The books do not balance. Amounts are nano-dollars.")
        for one in result["mismatches"]:
            print(f"  {plain(one['account'])}: {one['figure']} is {one['stored']}, and replay gives {one['replayed']}")

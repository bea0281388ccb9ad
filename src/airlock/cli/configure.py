"""`airlock init` and `airlock check`."""

import os
import secrets
import sys
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

from airlock.cli import output
from airlock.config.document import json_schema
from airlock.config.environment import config_path, with_dotenv
from airlock.config.load import load
from airlock.config.routes import Deployment
from airlock.errors import ConfigError
from airlock.pricing.rates import STANDARD
from airlock.providers.table import PROVIDERS
from airlock.text import plain

_ALWAYS_SHOWN = {"openai": "gpt-*", "anthropic": "claude-*", "gemini": "gemini-*"}


def _entries(environment: dict[str, str]) -> str:
    """An entry for each provider whose key is set, and a commented one for the commonest others."""
    text = ""
    for prefix, row in PROVIDERS.items():
        if not row.base_url or (row.key_variable not in environment and prefix not in _ALWAYS_SHOWN):
            continue
        pattern = _ALWAYS_SHOWN.get(prefix)
        lines = [
            f'- model_name: "{pattern or f"{prefix}/*"}"',
            "  litellm_params:",
            f'    model: "{prefix}/{pattern or "*"}"',
            f"    api_key: os.environ/{row.key_variable}",
        ]
        if prefix == "openai":
            lines[0], lines[2] = '- model_name: "*"', '    model: "openai/*"'
        text += "".join(f"  {'' if row.key_variable in environment else '# '}{line}\n" for line in lines)
    return text


def init(named: Path | None) -> None:
    path = config_path(named, os.environ)
    dotenv, environment = path.parent / ".env", with_dotenv(path.parent, os.environ)
    template = files("airlock.cli").joinpath("starter.yaml").read_text()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x") as file:
            file.write(template.format(models=_entries(environment)))
        if needs_key := "AIRLOCK_MASTER_KEY" not in environment:
            with open(dotenv, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(f"{chr(10) if file.tell() else ''}AIRLOCK_MASTER_KEY=sk-airlock-{secrets.token_hex(24)}\n")
    except FileExistsError:
        raise ConfigError(f"{path} already exists, and was left as it is") from None
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename}: {error.strerror}") from None
    print(
        plain(
            f"Wrote {path}"
            + (f", and a master key in {dotenv}. Keep that file out of version control." if needs_key else ".")
        )
    )
    print(plain(f"Set your budgets in it, then run: airlock start{f' --config {path}' if named else ''}"))


def print_schema() -> None:
    output.as_json(json_schema())


def _model(deployment: Deployment) -> dict[str, Any]:
    price, gate = deployment.priced.price, deployment.target.gates[0]
    rates = price and price.rates(0, STANDARD, time.time_ns())
    return {
        "model_name": deployment.listing.name,
        "provider": deployment.listing.provider,
        "model": deployment.model,
        "input_usd_per_million": rates and rates.input / 1e9,
        "output_usd_per_million": rates and rates.output / 1e9,
        "max_output_tokens": deployment.priced.max_output,
        **{name: getattr(gate, name) or None for name in ("rpm", "tpm", "itpm", "otpm")},
        "max_parallel_requests": gate.parallel or None,
    }


def check(named: Path | None, json: bool) -> None:
    setup = load(named, os.environ)
    models = list(map(_model, setup.routes.fixed))
    wildcards = [one for one in setup.routes.listings if "*" in one.name]
    budgets, rates = setup.budgets_in_force(), setup.rates_in_force()
    if json:
        output.as_json(
            {
                "config": setup.path and str(setup.path),
                "models": models,
                "wildcards": [{"model_name": one.name, "provider": one.provider} for one in wildcards],
                "mode": setup.settings.budgets.mode,
                "budgets": [{"for": what, "limit_usd": usd} for what, usd in budgets],
                "rate_limits": rates,
                "warnings": setup.warnings,
            }
        )
        return
    print(
        plain(f"{setup.path} is valid." if setup.path else "There is no config file, so these are the defaults."),
        end="\n\n",
    )
    prices = ("input_usd_per_million", "output_usd_per_million")
    lines = [
        [m["model_name"], f"{m['provider']}/{m['model']}", *(output.usd(m[p], "no price") for p in prices)]
        for m in models
    ]
    lines += [[one.name, f"{one.provider}/{one.model}", "by name", "by name"] for one in wildcards]
    output.table(("Model", "Goes to", ">Input/M", ">Output/M"), lines)
    print()
    heading = "Budget (shadow mode: NOT enforced)" if setup.callers.policy.shadow else "Budget"
    output.table((heading, ">Limit"), [(what, output.usd(usd)) for what, usd in budgets] or [("none", "")])
    print()
    output.table(
        ("Rate limit",), [(rate,) for rate in rates] or [("none set; providers' own are learned from their headers",)]
    )
    for warning in setup.warnings:
        print(f"warning: {plain(warning)}", file=sys.stderr)

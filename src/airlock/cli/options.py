"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Config = Annotated[Path | None, Option("--config", "-c", help="Default: AIRLOCK_CONFIG, or ./config.yaml.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Url = Annotated[str | None, Option(help="The gateway. Default: AIRLOCK_URL, or the one last started on this host.")]


def examples(*commands: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  airlock {command}" for command in commands)

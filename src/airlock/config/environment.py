"""The process's variables, a `.env` file, and the state folder."""

import io
from collections.abc import Mapping
from pathlib import Path

from airlock.errors import ConfigError

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 4000


def config_path(named: Path | None, environment: Mapping[str, str]) -> Path:
    return named or Path(environment.get("AIRLOCK_CONFIG") or "config.yaml")


def with_dotenv(folder: Path, environment: Mapping[str, str], strict: bool = True) -> dict[str, str]:
    """Real variables win. In Airlock's own file a bad line is an error, since it may have held the master key."""
    path, values = folder / ".env", dict[str, str]()
    if path.is_file():
        from dotenv.parser import parse_stream

        try:
            text = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"{path} cannot be read as UTF-8 text: {error}") from None
        for line in parse_stream(io.StringIO(text)):
            bad_name = line.key and (line.value is None or not (line.key.isascii() and line.key.isidentifier()))
            if strict and (line.error or bad_name):
                skipped = line.original.string[: -len(line.original.string.lstrip())].count("\n")
                raise ConfigError(f"{path}:{line.original.line + skipped}: write each line as NAME=value")
            if strict and line.key in values and values[line.key] != line.value:
                raise ConfigError(f"{path}: {line.key} is given twice, with different values")
            if line.key and line.value:
                values[line.key] = line.value
    return values | {name: value for name, value in environment.items() if value}


def state_dir(environment: Mapping[str, str]) -> Path:
    if named := environment.get("AIRLOCK_STATE_DIR"):
        return Path(named).expanduser().absolute()
    from platformdirs import user_state_path

    return user_state_path("airlock")

"""The files in the state folder by which the CLI and the console find a gateway on their own host."""

import json
import os
import secrets
import socket
import tempfile
from pathlib import Path

from airlock.errors import ConfigError

TOKEN_FILE = "admin.token"
ADDRESS_FILE = "gateway.json"


def _write_private(folder: Path, text: str) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:  # mode 0600
        file.write(text)
    return Path(file.name)


def admin_token(folder: Path) -> str:
    """Made once, so that every gateway that shares the folder takes the same one."""
    path = folder / TOKEN_FILE
    try:
        if not path.exists():
            fresh = _write_private(folder, f"airlock-admin-{secrets.token_hex(24)}\n")
            try:
                os.link(fresh, path)
            except FileExistsError:
                pass  # another gateway got there first
            finally:
                fresh.unlink()
        token = path.read_text().strip()
    except OSError as error:
        raise ConfigError(
            f"cannot keep the admin token in {folder}: {error.strerror}. Set AIRLOCK_STATE_DIR."
        ) from None
    if len(token) < 16:
        raise ConfigError(f"{path} is too short to be a token. Delete it, and Airlock makes another.")
    return token


def url_of(sock: socket.socket, tls: bool = False) -> str:
    host, port = sock.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http{'s' if tls else ''}://{f'[{host}]' if ':' in host else host}:{port}"


def announce(folder: Path, url: str, certificate: str | None) -> None:
    facts = {"url": url, "certificate": certificate and str(Path(certificate).absolute())}
    _write_private(folder, json.dumps(facts)).replace(folder / ADDRESS_FILE)

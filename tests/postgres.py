"""A throwaway PostgreSQL server, started from the installed binaries."""

import getpass
import glob
import os
import shutil
import subprocess
import tempfile
from itertools import count
from pathlib import Path

from tests.harness import free_port


def binaries():
    found = shutil.which("pg_ctl") or max(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl"), default=None)
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self, prefix=(), standby_of=None):
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        self._folder, self._prefix, self._numbers = tempfile.mkdtemp(prefix="airlock-pg-"), prefix, count()
        shutil.chown(self._folder, self._user or getpass.getuser())
        self.port = free_port()
        if standby_of:
            source = f"postgresql://airlock@127.0.0.1:{standby_of.port}"
            self._run("pg_basebackup", "-d", source, "-D", "data", "-R", "-c", "fast", "--no-sync")
        else:
            self._run("initdb", "-D", "data", "-U", "airlock", "-A", "trust", "-E", "UTF8", "--no-sync")
            access = Path(self._folder, "data/pg_hba.conf")  # one role needs its password
            access.write_text("host all guarded 127.0.0.1/32 scram-sha-256\n" + access.read_text())
        self.start()

    def _run(self, program, *arguments):
        command = [*self._prefix, str(binaries() / program), *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, capture_output=True)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "-D", "data", "-o", options, "-l", "log", "-w", "start")

    def stop(self):
        """As a crash would: no checkpoint, so the next start replays the log."""
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def database(self, *options):
        name = f"db{next(self._numbers)}"
        self._run("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "airlock", *options, name)
        return f"postgresql://airlock@127.0.0.1:{self.port}/{name}"

    def standby(self):
        return Postgres(self._prefix, standby_of=self)

    def close(self):
        if Path(self._folder, "data/postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder)

"""An enforcer's engine: opened on first use in each process, and closed when the enforcer or the process goes."""

import contextlib
import os
import threading
import weakref

from airlock.engine.engine import Engine
from airlock.errors import StoreUnavailable
from airlock.store import MEMORY, open_store

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_forking = contextlib.ExitStack()
_lock = threading.RLock()  # no store is opened while the process forks
_inherited: list[object] = []  # a child must neither use nor close what it inherits


class Connection:
    def __init__(self, url: str) -> None:
        self.url = url
        self.engine: Engine | None = None
        self.resources = contextlib.ExitStack()  # closed in reverse, the engine last
        self._problem = ""
        self.open()

    def open(self) -> Engine:
        with _lock:
            if self._problem:
                raise StoreUnavailable(self._problem)
            if self.engine is None:
                self.engine = Engine(open_store(self.url))
                self.resources.callback(self.engine.close)
                self._finalizer = weakref.finalize(self, self.resources.close)
                _connections.add(self)
            return self.engine

    def close(self) -> None:
        self.engine, self._problem = None, "This enforcer is closed."
        self._finalizer()

    def forget(self) -> None:
        _inherited.append((self.engine, self.resources))
        self._finalizer.detach()
        self.engine, self.resources = None, contextlib.ExitStack()
        if self.url == MEMORY:
            self._problem = (
                "Another process cannot share memory://. Give the enforcer a store such as sqlite:///spend.db."
            )


def _before_fork() -> None:
    _lock.acquire()
    for connection in list(_connections):
        if connection.engine:
            _forking.enter_context(connection.engine.disconnected())


def _after_fork() -> None:
    _forking.close()
    _lock.release()


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _forking.close()
    for connection in list(_connections):
        connection.forget()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)

"""A coordinator with a proxy for each host, and the troubles that must end no worker."""

import contextlib
import signal
import sqlite3
import time

from tests.support.proxy import Proxy

HOST_TIMEOUT = 4
TROUBLES = ("cut coordinator", "cut link", "recycle", "kill coordinator", "restore backup")


class ControlPlane:
    def __init__(self, lab):
        self._lab, self._proxies = lab, {}
        self._coordinator = self._serve()
        self.back_up()

    def address_for(self, host):
        self._proxies[host] = Proxy(self._lab.address)
        return self._proxies[host].address

    def back_up(self):
        self._copy("jobs.db", "backup.db")

    @contextlib.contextmanager
    def trouble(self, kind, host):
        """It lasts for as long as the context does. `host` is the one whose link may be cut."""
        proxies = [self._proxies[host]] if kind == "cut link" else self._proxies.values()
        is_cut = kind.startswith("cut")
        is_killed = kind in ("kill coordinator", "restore backup")
        if is_killed:
            self._coordinator.signal(signal.SIGKILL)
            self._coordinator.exits(-signal.SIGKILL)
        for proxy in proxies:
            proxy.is_up = not is_cut
            proxy.close_connections()
        yield
        if is_cut:
            time.sleep(HOST_TIMEOUT + 1)
        if kind == "restore backup":
            self._copy("backup.db", "jobs.db")
        if is_killed:
            self._coordinator = self._serve()
        for proxy in proxies:
            proxy.is_up = True

    def close(self):
        self._coordinator.signal(signal.SIGTERM)
        for proxy in self._proxies.values():
            proxy.close()

    def _serve(self):
        return self._lab.serve("--host-timeout", HOST_TIMEOUT)

    def _copy(self, *names):
        source, target = (sqlite3.connect(self._lab.folder / name) for name in names)
        with contextlib.closing(source), contextlib.closing(target):
            source.backup(target)

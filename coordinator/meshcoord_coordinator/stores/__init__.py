"""Where a coordinator keeps its jobs: bytes under keys, to which `schema` gives meaning."""

import os
from pathlib import Path

from meshcoord_common.rpc.tls import Tls
from meshcoord_common.run_records import state_folder
from meshcoord_coordinator.stores.etcd.url import EtcdUrl, without_password
from meshcoord_coordinator.stores.interface import Store
from meshcoord_coordinator.stores.memory import MemoryStore
from meshcoord_coordinator.stores.sqlite import SqliteStore
from meshcoord_protocol.errors import UsageError

_NO_TLS = Tls(flag="--etcd")


def open_store(url: str | None, tls: Tls = _NO_TLS, password_file: Path | None = None) -> Store:
    """The store that `--store` names. The other two are for etcd."""
    if url and url.startswith("etcd://"):
        return _open_etcd(EtcdUrl.parse(url, password_file), tls)
    if tls or password_file:
        raise UsageError("the --etcd-* flags are for --store etcd://HOST:PORT/PREFIX.")
    if url is None:
        return SqliteStore(state_folder() / "coordinator.db")
    if url == "memory":
        return MemoryStore()
    scheme, _, path = url.partition(":")
    if scheme == "sqlite" and path:
        return SqliteStore(Path(os.path.abspath(os.path.expanduser(path.removeprefix("//")))))
    raise UsageError(
        f"can't read --store {without_password(url)!r}. "
        "Use sqlite:PATH, etcd://HOST:PORT/PREFIX or memory."
    )


def _open_etcd(url: EtcdUrl, tls: Tls) -> Store:
    try:
        from meshcoord_coordinator.stores.etcd.store import EtcdStore
    except ModuleNotFoundError as error:
        if error.name != "aetcd":
            raise
        raise UsageError("a store on etcd needs an extra: pip install 'meshcoord[etcd]'") from None
    return EtcdStore(url, tls)

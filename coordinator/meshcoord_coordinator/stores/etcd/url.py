"""etcd://[USER[:PASSWORD]@]HOST:PORT[,HOST:PORT...][/PREFIX]"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from meshcoord_protocol.address import Address, parse_addresses
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import check_name

_DEFAULT_PORT, _DEFAULT_PREFIX = 2379, "meshcoord"


@dataclass(frozen=True)
class EtcdUrl:
    endpoints: tuple[Address, ...]
    prefix: str
    user: str = ""
    password: str = field(default="", repr=False)

    @classmethod
    def parse(cls, url: str, password_file: Path | None = None) -> EtcdUrl:
        if re.search(r"https?://", url.rpartition("@")[2]):
            raise UsageError(
                "--store takes etcd's endpoints without http(s)://. For TLS, give --etcd-ca."
            )
        login, _, rest = url.removeprefix("etcd://").rpartition("@")
        user, _, password = map(unquote, login.partition(":"))
        prefix = rest.partition("/")[2]
        check_name("the prefix of --store", prefix := prefix.strip("/") or _DEFAULT_PREFIX)
        if password_file:
            password = _read_password(password_file)
        if bool(user) != bool(password) or not (user + password).isprintable():
            raise UsageError(
                "etcd's auth needs a user and a password. "
                "Write --store etcd://USER@HOST:PORT/PREFIX, and give --etcd-password-file."
            )
        return cls(cls.endpoints_of(url), prefix, user, password)

    @staticmethod
    def endpoints_of(url: str) -> tuple[Address, ...]:
        endpoints = url.removeprefix("etcd://").rpartition("@")[2].partition("/")[0]
        return parse_addresses(endpoints, _DEFAULT_PORT)

    def __str__(self) -> str:
        return f"etcd://{','.join(map(str, self.endpoints))}/{self.prefix}"


def without_password(url: str) -> str:
    return "...@" + url.rpartition("@")[2] if "@" in url else url


def _read_password(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig", errors="replace").rstrip("\r\n")
    except OSError as error:
        raise UsageError(f"can't read --etcd-password-file {file}: {error.strerror}.") from None

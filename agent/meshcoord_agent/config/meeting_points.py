"""A shared file or an etcd key, in which the first agent says where it runs the coordinator."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import ssl
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, Protocol
from urllib.parse import quote, urlencode

from meshcoord_common.rpc.tls import Tls
from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import Unavailable, UsageError

# The bytes of the file that are locked: while it is read or written, and by the first agent.
_BUSY, _CLAIMED = 0, 1
_ETCD_PORT = 2379
_KEY_SECONDS, _REFRESH_SECONDS, _CALL_SECONDS = 10, 0.5, 5


class MeetingPoint(Protocol):
    def claim(self, ours: Address) -> Address:
        """The coordinator's address, which is ours if no living agent has been before us."""

    def release(self) -> None:
        """Leave it to the next launch. A claim also ends with its agent."""


class SharedFile:
    def __init__(self, path: str, job: str) -> None:
        # Beside torch's own file, which torchrun must still be able to read.
        self._path = f"{path}.meshcoord-{zlib.crc32(os.fsencode(job)):08x}"

    def claim(self, ours: Address) -> Address:
        try:
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.lockf(self._fd, fcntl.LOCK_EX, 1, _BUSY)
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _CLAIMED)
                os.ftruncate(self._fd, 0)
                os.write(self._fd, str(ours).encode())
            first = os.pread(self._fd, 1024, 0)
            fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, _BUSY)
        except OSError as error:
            raise UsageError(
                f"can't meet in {self._path}: {error.strerror}.\n"
                "With store_type=file, --rdzv-endpoint is a file that all can write and lock."
            ) from None
        return Address.parse(first.decode(errors="replace"))

    def release(self) -> None:
        os.close(self._fd)


class EtcdKey:
    """It uses version 2 of etcd's API, as both of torchrun's backends do."""

    def __init__(
        self,
        endpoint: str,
        job: str,
        conf: Mapping[str, str],
        timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self._server = Address.parse(endpoint or "localhost", _ETCD_PORT)
        prefix = conf.get("etcd_prefix", "torchelastic").strip("/")
        self._path = f"/v2/keys/{quote(prefix)}/meshcoord/{quote(job, safe='')}"
        self._conf, self._timeout, self._say = conf, timeout, say
        self._released = threading.Event()

    def claim(self, ours: Address) -> Address:
        deadline, seen, why = time.monotonic() + self._timeout, None, ""
        while time.monotonic() < deadline:
            try:
                if self._call("PUT", value=ours, ttl=_KEY_SECONDS, prevExist="false"):
                    threading.Thread(target=self._keep, args=(ours,), daemon=True).start()
                    return ours
                # Only a key that is being refreshed belongs to an agent that is alive.
                earlier, seen = seen, self._call("GET")
                if earlier and seen and earlier != seen:
                    return Address.parse(seen[0])
            except OSError as error:
                if not why:
                    self._say(
                        f"waiting up to {self._timeout:g} s for etcd at {self._server}: {error}"
                    )
                why = f": {error}"
            time.sleep(_REFRESH_SECONDS / 2)
        raise Unavailable(f"gave up after {self._timeout:g} s on etcd at {self._server}{why}.")

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError, UsageError):
            self._call("DELETE")

    def _keep(self, ours: Address) -> None:
        while not self._released.wait(_REFRESH_SECONDS):
            with contextlib.suppress(OSError, UsageError):
                self._call("PUT", value=ours, ttl=_KEY_SECONDS, prevValue=ours)

    def _call(self, method: str, **fields: Any) -> tuple[str, int] | None:
        """The key's value and version, or None if it isn't as the call requires."""
        import http.client  # Not at the top, where every launch would pay for it.

        host, port, conf = self._server.host, self._server.port, self._conf
        connection = http.client.HTTPConnection(host, port, _CALL_SECONDS)
        if conf.get("protocol", "http").lower() == "https":
            tls = Tls(conf.get("cert"), conf.get("key"), conf.get("cacert"), "etcd")
            connection = http.client.HTTPSConnection(
                host, port, timeout=_CALL_SECONDS, context=tls.context(ssl.PROTOCOL_TLS_CLIENT)
            )
        with contextlib.closing(connection):
            try:
                connection.request(method, f"{self._path}?{urlencode(fields)}")
                response = connection.getresponse()
                answer = json.load(response)
                if response.status in (HTTPStatus.NOT_FOUND, HTTPStatus.PRECONDITION_FAILED):
                    return None
                if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                    raise OSError(response.reason)
                return answer["node"].get("value", ""), answer["node"]["modifiedIndex"]
            except OSError:
                raise
            except (http.client.HTTPException, ValueError, LookupError, TypeError):
                raise UsageError(
                    f"the server at {self._server} doesn't let us use etcd's v2 API.\n"
                    "Start etcd with --enable-v2, or use --rdzv-backend c10d."
                ) from None

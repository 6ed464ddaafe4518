"""Which coordinator to ask about a job: the one that was named, or that of a local job."""

from __future__ import annotations

from meshcoord._operator.leader_rpc import LeaderRpc
from meshcoord_common.local_jobs import LocalJob, local_jobs
from meshcoord_common.rpc.tls import Tls
from meshcoord_protocol.address import DEFAULT_ADDRESS, is_loopback, parse_addresses
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.text import listed


class Routing:
    def __init__(self, address: str | None, token: str | None, tls: Tls) -> None:
        addresses = (DEFAULT_ADDRESS,) if address is None else parse_addresses(address)
        self.usual = LeaderRpc(addresses, token, tls)
        self._is_named = address is not None
        self._local_ports = {
            a.port for a in addresses if a.host == "localhost" or is_loopback(a.host)
        }
        self._local: dict[str, LeaderRpc] = {}
        # So that a job which has just ended is still asked for where it was.
        self._last_used: dict[str, LeaderRpc] = {}

    def for_job(self, job: str) -> LeaderRpc:
        runs = [each for each in self._candidates() if job in (each.job, each.run_id)]
        runs = [run for run in runs if not run.has_ended] or runs
        if len(runs) > 1:
            ids = listed([run.run_id for run in runs])
            raise UsageError(f"{len(runs)} jobs here are named {job}. Give one's run id: {ids}.")
        if runs:
            self._last_used[job] = self._connect(runs[0])
        return self._last_used.get(job, self.usual)

    def local(self) -> list[LeaderRpc]:
        return list(dict.fromkeys(map(self._connect, self._candidates())))

    def close(self) -> None:
        for rpc in (self.usual, *self._local.values()):
            rpc.close()

    def _candidates(self) -> list[LocalJob]:
        """Even where the address was given, a job of one host has a token of its own."""
        if not self._is_named:
            return local_jobs()
        found = local_jobs() if self._local_ports else []
        return [
            each
            for each in found
            for address in parse_addresses(each.coordinator)
            if is_loopback(address.host) and address.port in self._local_ports
        ]

    def _connect(self, local: LocalJob) -> LeaderRpc:
        if (key := f"{local.coordinator} {local.token}") not in self._local:
            cert, key_file, ca = local.tls
            addresses = parse_addresses(local.coordinator)
            self._local[key] = LeaderRpc(addresses, local.token, Tls(cert, key_file, ca))
        return self._local[key]

"""What a job's checks have measured, and which hosts and links that shows to be bad."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import median_high

from meshcoord_protocol.agent import Measurement
from meshcoord_protocol.job import DeviceKind
from meshcoord_protocol.text import byte_size, listed

Pair = tuple[str, str]

# A matmul or a link is slow below this share of the usual rate. CPUs share their machine.
_SLOW_MATMUL = {DeviceKind.CPU: 0.4, DeviceKind.CUDA: 0.8}
_SLOW_LINK = {DeviceKind.CPU: 0.3, DeviceKind.CUDA: 0.6}


@dataclass(frozen=True)
class Link:
    """The best of a pair's tries. Its rate is that of its slowest pair of devices."""

    rate: float = 0.0
    error: str = ""
    tries: int = 0
    # Later tries have the network more to themselves, so only this says what is usual.
    first_rate: float = 0.0


@dataclass(frozen=True)
class Findings:
    hosts: dict[str, str]
    # Those that no bad host explains.
    links: dict[Pair, str]


@dataclass
class Evidence:
    kind: DeviceKind
    # Of hosts that can be tested no further.
    errors: dict[str, str] = field(default_factory=dict)
    # By device, each with the best rate of its tries.
    matmuls: dict[str, tuple[Measurement, ...]] = field(default_factory=dict)
    links: dict[Pair, Link] = field(default_factory=dict)

    def forget(self, hosts: Collection[str]) -> None:
        for host in hosts:
            self.errors.pop(host, None)
            self.matmuls.pop(host, None)
        self.links = {
            p: link for p, link in self.links.items() if not (p[0] in hosts or p[1] in hosts)
        }

    def add_matmuls(self, host: str, devices: tuple[Measurement, ...]) -> None:
        pairs = zip(self.matmuls.get(host, devices), devices, strict=False)
        self.matmuls[host] = tuple(
            Measurement(max(a.rate, b.rate), a.digest, a.model) for a, b in pairs
        )

    def add_link(self, pair: Pair, rate: float, error: str) -> None:
        earlier = self.links.get(pair, Link(first_rate=rate))
        rate = max(rate, earlier.rate)
        self.links[pair] = Link(rate, "" if rate else error, earlier.tries + 1, earlier.first_rate)

    def findings(self) -> Findings:
        hosts = self.slow_hosts() | self._odd_hosts() | self.errors
        bad = self.bad_links()
        hosts = self._hosts_behind(bad, hosts.keys()) | hosts
        return Findings(
            hosts, {pair: why for pair, why in bad.items() if hosts.keys().isdisjoint(pair)}
        )

    def slow_hosts(self) -> dict[str, str]:
        rates: dict[str, list[float]] = defaultdict(list)
        for device in (device for devices in self.matmuls.values() for device in devices):
            rates[device.model].append(device.rate)
        usual = {model: median_high(its_own) for model, its_own in rates.items()}
        found = {}
        for host, devices in self.matmuls.items():
            if slow := [
                f"device {n} multiplies at {device.rate / usual[device.model]:.0%} of usual speed"
                for n, device in enumerate(devices)
                if device.rate < _SLOW_MATMUL[self.kind] * usual[device.model]
            ]:
                found[host] = listed(slow, "; ")
        return found

    def bad_links(self) -> dict[Pair, str]:
        # By each host's best, since one bad host among three spoils most links.
        best: dict[str, float] = defaultdict(float)
        for pair, link in self.links.items():
            for host in pair:
                best[host] = max(best[host], link.first_rate)
        usual = median_high([rate for rate in best.values() if rate] or [0.0])
        return {
            pair: link.error or f"it carries {speed(link.rate)}, where {speed(usual)} is usual"
            for pair, link in self.links.items()
            if link.error or link.rate < _SLOW_LINK[self.kind] * usual
        }

    def _odd_hosts(self) -> dict[str, str]:
        votes = Counter(device.digest for devices in self.matmuls.values() for device in devices)
        if len(votes) < 2:
            return {}
        (usual, most), (_, next_most) = votes.most_common(2)
        whom = "the majority" if most > next_most else "others, and no result has a majority"
        found = {}
        for host, devices in self.matmuls.items():
            odd = [str(n) for n, d in enumerate(devices) if d.digest != usual or most == next_most]
            if odd:
                found[host] = f"device {listed(odd)} computes differently from {whom}"
        return found

    def _hosts_behind(self, bad: dict[Pair, str], known: Collection[str]) -> dict[str, str]:
        """Those with several bad links, which are most of those to hosts that have a good one."""
        has_good = {host for pair in self.links if pair not in bad for host in pair}
        telling: dict[str, list[Pair]] = defaultdict(list)
        for pair in self.links:
            for host, other in (pair, pair[::-1]):
                if other in has_good and other not in known:
                    telling[host].append(pair)
        found = {}
        for host, pairs in telling.items():
            its_own = [pair for pair in pairs if pair in bad]
            if len(its_own) > max(1, len(pairs) / 2):
                others = listed([other for pair in its_own for other in pair if other != host])
                found[host] = f"its links to {others} are bad. For the first, {bad[its_own[0]]}"
        return found


def speed(rate: float) -> str:
    return f"{byte_size(round(rate))}/s"

"""A check's results as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from meshcoord_coordinator.core.checks.evidence import Evidence, Findings, speed
from meshcoord_protocol.text import count, listed

# Past this many hosts, the sound ones are left out.
_MOST_ROWS = 64
_MOST_PROBLEMS = 32


def table(hosts: Sequence[str], evidence: Evidence, findings: Findings) -> str:
    rates: dict[str, list[float]] = defaultdict(list)
    for pair, link in evidence.links.items():
        for host in pair:
            rates[host].append(link.rate)
    cut_from: dict[str, list[str]] = defaultdict(list)
    for one, other in findings.links:
        cut_from[one].append(other)
        cut_from[other].append(one)

    shown = [h for h in hosts if len(hosts) <= _MOST_ROWS or h in findings.hosts or h in cut_from]
    rows = [("HOST", "DEVICES", "SLOWEST MATMUL", "LINKS", "MEDIAN LINK", "RESULT")]
    for host in shown[:_MOST_ROWS]:
        devices, working = evidence.matmuls.get(host, ()), [rate for rate in rates[host] if rate]
        result = f"bad link to {listed(cut_from[host])}" if host in cut_from else "ok"
        rows.append(
            (
                host,
                str(len(devices) or "-"),
                f"{min(d.rate for d in devices) / 1e9:,.0f} GFLOP/s" if devices else "-",
                f"{len(working)} of {len(rates[host])}" if rates[host] else "-",
                speed(median(working)) if working else "-",
                f"bad host: {findings.hosts[host]}" if host in findings.hosts else result,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if hidden := len(hosts) - len(rows) + 1:
        lines.append(f"and {count(hidden, 'more host')}")
    return "\n".join(lines)


def problems(findings: Findings) -> list[str]:
    lines = [f"host {host} is bad: {why}" for host, why in findings.hosts.items()]
    lines += [
        f"the link between {a} and {b} is bad: {why}" for (a, b), why in findings.links.items()
    ]
    if len(lines) > _MOST_PROBLEMS:
        lines[_MOST_PROBLEMS:] = [f"and {len(lines) - _MOST_PROBLEMS} more"]
    return lines

"""Hostfiles: ours, and those of Open MPI, MPICH, DeepSpeed, PBS, LSF and Grid Engine."""

from __future__ import annotations

import codecs
import re
import unicodedata
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from meshcoord_common.schedulers.hostlist import expand
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import Host

_FORM = "A line is: NAME slots=8 topology=zone/rack"
_NAME = re.compile(
    r"(?:(?P<user>[\w.-]+)@)?(?P<name>(?:[\w.-]|\[[0-9,-]*\])+)(?::(?P<slots>[0-9]+))?"
)
_SLOTS = ("slots", "cpu", "count")
# They mean something to MPI, and nothing to a plan.
_IGNORED = ("max_slots", "max-slots", "port", "user", "username", "ifhn", "binding")


class Entry(NamedTuple):
    host: Host
    # Whether the file says how many devices it has.
    has_slots: bool
    # Whom to log in as. Empty if the file doesn't say.
    user: str
    # Of its sshd. Empty if the file doesn't say.
    port: str = ""


def read_hostfile(path: Path, default_slots: int | None) -> list[Host]:
    return [
        replace(host, devices=default_slots) if default_slots and not has_slots else host
        for host, has_slots, *_ in read_entries(path)
    ]


def read_entries(path: Path) -> list[Entry]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"can't read the hostfile {path}: {error.strerror}.") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")

    entries: dict[str, Entry] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        try:
            for entry in _read_line(line):
                _add(entries, entry, adds_up="=" not in line.partition("#")[0])
        except UsageError as error:
            raise UsageError(
                f"{path}, line {number}: {error}\n  {line.strip()[:200]!r}\n{_FORM}"
            ) from None
    if not entries:
        raise UsageError(f"the hostfile {path} names no host.\n{_FORM}")
    return list(entries.values())


def _read_line(line: str) -> list[Entry]:
    content = unicodedata.normalize("NFKC", line).replace("\ufeff", "").partition("#")[0]
    # MPICH joins its settings with colons.
    words = re.sub(r":(?=\w+=)", " ", re.sub(r"\s*=\s*", "=", content)).split()
    if len(words) == 4 and "@" in words[2]:
        words = words[:2]  # Grid Engine adds the queue and the cores.
    if len(words) > 2 and len(words) % 2 == 0 and all(map(str.isdecimal, words[1::2])):
        # LSF can list them all on one line.
        return [host for at in range(0, len(words), 2) for host in _read_host(words[at : at + 2])]
    if len(words) > len(set(words)) and not re.search("[=:]", content):
        return [entry for word in words for entry in _read_host([word])]  # Or name each slot.
    return _read_host(words) if words else []


def _read_host(words: list[str]) -> list[Entry]:
    if not (first := _NAME.fullmatch(words[0])) or (words[0].isdecimal() and words[1:]):
        raise UsageError(f"{words[0]!r} is not a host's name.")
    settings = {"slots": first["slots"]} if first["slots"] else {}
    for word in words[1:]:
        key, equals, value = (f"slots={word}" if word.isdecimal() else word).partition("=")
        key = "slots" if key.lower() in _SLOTS else key.lower()
        if not equals or key not in ("slots", "topology", *_IGNORED):
            raise UsageError(f"{word!r} is not slots=N or topology=ZONE/RACK.")
        if key in settings:
            raise UsageError(f"{key} is given twice.")
        settings[key] = value.strip("\"'")
    slots = settings.get("slots", settings.get("max_slots", settings.get("max-slots")))
    if slots is not None and not re.fullmatch(r"0*[1-9][0-9]{0,5}", slots):
        raise UsageError(f"slots is {slots!r}, but must be a whole number above 0.")
    topology = settings.get("topology", "")
    user = first["user"] or settings.get("user") or settings.get("username", "")
    return [
        Entry(
            Host(name, name, int(slots or 1), topology=topology),
            bool(slots),
            user,
            settings.get("port", ""),
        )
        for name in expand(first["name"], "the name")
    ]


def _add(entries: dict[str, Entry], entry: Entry, adds_up: bool) -> None:
    """Add one line's host. In MPI's and PBS's files a name may repeat, and its slots add up."""
    host = entry.host
    if earlier := entries.get(host.id):
        if not adds_up or host.topology != earlier.host.topology:
            raise UsageError(f"{host.id} is already listed.")
        host = replace(host, devices=earlier.host.devices + host.devices)
        entry = earlier._replace(host=host, has_slots=True)
    entries[host.id] = entry

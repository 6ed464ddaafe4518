"""Numbers from a scheduler's variables, with an error that names a bad one."""

from __future__ import annotations

from collections.abc import Mapping

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_DEVICES_PER_HOST, MAX_HOSTS

Variables = Mapping[str, str]


def number(
    variables: Variables, name: str, lowest: int = 0, highest: int = MAX_HOSTS
) -> int | None:
    if not (text := variables.get(name, "").strip()):
        return None
    if not (text.isdecimal() and len(text) < 19 and lowest <= int(text) <= highest):
        raise UsageError(f"{name} is {text!r}, but must be a number from {lowest} to {highest}.")
    return int(text)


def required(variables: Variables, name: str, lowest: int = 0, highest: int = MAX_HOSTS) -> int:
    if (value := number(variables, name, lowest, highest)) is None:
        raise UsageError(f"{name} is not set, but must be a number from {lowest} to {highest}.")
    return value


def device_count(variables: Variables, name: str) -> int | None:
    return number(variables, name, 0, MAX_DEVICES_PER_HOST) or None

"""Doing again what the script does as an epoch begins, such as shuffling a dataset by hand."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from meshcoord._snapshots.values import generators


def generator_states() -> dict[str, Any]:
    in_use = generators.generators(generators.in_use())
    return {name: each.state_dict() for name, each in in_use.items()}


@contextlib.contextmanager
def drawing_from(states: dict[str, Any]) -> Iterator[None]:
    with generators.undisturbed():
        for name, each in generators.generators(states).items():
            each.load_state_dict(states[name])
        yield

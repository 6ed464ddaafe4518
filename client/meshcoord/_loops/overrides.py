"""Stepping into a library's methods, on single objects and for one call of `train()` or `fit()`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any


class Unsupported(Exception):
    """Why a loop gets no snapshots. The message follows "since"."""


class Overrides:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def add(self, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        """`ours` is called in the method's place, with that as its first argument."""
        usual, attributes = getattr(owner, name), vars(owner)
        if name in attributes:
            self._undo.append(partial(setattr, owner, name, usual))
        else:
            self._undo.append(partial(attributes.pop, name, None))
        attributes[name] = update_wrapper(_Override(ours, usual), usual, updated=())

    def remove(self) -> None:
        while self._undo:
            self._undo.pop()()


class _Override(partial[Any]):
    def __reduce__(self) -> Any:
        """A copy of the owner, such as an average of a model makes, has the usual method."""
        return partial, self.args


def require(library: Any, oldest: str, owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise Unsupported(
                f"{library.__name__} {library.__version__} has no {type(owner).__name__}.{name}. "
                f"The releases that have been tested are {oldest}"
            )


def overridden(value: Any, base: Any, *names: str) -> list[str]:
    """Those of these methods that the value's class has in place of its base's."""
    kind = type(value)
    return [
        f"{kind.__name__}.{name}()"
        for name in names
        if getattr(kind, name, None) is not getattr(base, name, None)
    ]

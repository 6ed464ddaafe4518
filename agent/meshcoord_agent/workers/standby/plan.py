"""Which modules a standby imports, in which order, and under which variables."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshcoord_agent.preload.certain_imports import with_parents
from meshcoord_agent.preload.scan_imports import Action, Imports, Patches
from meshcoord_agent.preload.select import Preload
from meshcoord_agent.template.import_log import ImportRecord
from meshcoord_agent.template.imports.origin import package_of
from meshcoord_agent.template.imports.variables import PATCH, changes
from meshcoord_agent.workers.standby.history import digest

# Each refusal costs a new standby, which makes the earlier imports again.
_MOST_REFUSALS = 4

Constants = Collection[tuple[str, str | None]]
IsPredictable = Callable[[str, str | None], bool]


class ImportRefusal(NamedTuple):
    """Why a standby can't import a module. The standby has ended."""

    why: str
    # The variables that the import had set by then.
    writes: tuple[str, ...] = ()
    # It wouldn't help to try again in a later generation.
    is_lasting: bool = False


def from_worker(
    records: Iterable[ImportRecord],
    local_rank: int,
    is_predictable: IsPredictable,
    seen: Collection[str],
) -> list[Preload]:
    """A standby's imports, from the record of the worker that it is to succeed.

    A variable's value is expected again if the source shows that it will repeat, or it already has.
    Any other may be a time or a random name, and a wrong guess would run the script's top twice.
    """
    plan = []
    for record in records:
        unsure = [
            name
            for name, value in record["settings"].items()
            if not is_predictable(name, value) and digest(local_rank, name, value) not in seen
        ]
        plan.append(_preload(record, record["settings"], unsure))
    return plan


def from_history(records: Iterable[ImportRecord], constants: Constants) -> list[Preload]:
    """A spare's imports, from the history.

    That has only digests, so values come from the source.
    """
    known = {digest(name, value): value for name, value in constants}
    plan = []
    for record in records:
        hashed = record["settings"]
        settings = {name: known[each] for name, each in hashed.items() if each in known}
        plan.append(_preload(record, settings, hashed.keys() - settings.keys()))
    return plan


def with_patches(plan: Iterable[Preload], actions: Iterable[Action]) -> Iterator[Preload]:
    """The plan, with the script's patches that precede each import. A lazy import gets all."""
    patches: list[str] = []
    preceding: dict[str, int] = {}
    for action in actions:
        if isinstance(action, Patches):
            patches.append(PATCH + action.name)
        elif isinstance(action, Imports):
            for name in with_parents(action.module):
                preceding.setdefault(name, len(patches))
    for preload in plan:
        yield preload.unsure_of(patches[: preceding.get(preload.within or preload.module)])


def without(plan: Sequence[Preload], refusals: Mapping[str, ImportRefusal]) -> Iterator[Preload]:
    """The plan, with the other libraries that a refused module imports in that module's place.

    The script will import a refused module itself, and that may import any later one. So a later
    one must not depend on what changes between the two, or on what the refused one sets.
    """
    packages = set(map(package_of, refusals))
    refused: list[Preload] = []
    for preload in plan:
        if preload.within and package_of(preload.within) not in packages:
            continue
        if preload.module in refusals:
            refused.append(preload)
        elif len(refused) < _MOST_REFUSALS:
            between = (n for each in refused for n in changes(each.settings, preload.settings))
            # A worker's record says just what was set by then. The source can't.
            writes = (n for each in refused for n in refusals[each.module].writes)
            set_by_imports = preload.set_by_imports or (() if preload.within else tuple(writes))
            yield replace(preload.unsure_of(between), set_by_imports=set_by_imports)


def _preload(
    record: ImportRecord, settings: Mapping[str, str | None], unsure: Iterable[str]
) -> Preload:
    return Preload(
        record["module"],
        settings,
        uncertain=(*unsure, *record["changed"]),
        path=record["path"],
        set_by_imports=tuple(record["set_by_imports"]),
        within=record["within"],
    )

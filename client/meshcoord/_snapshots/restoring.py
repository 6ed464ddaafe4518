"""One rank's preparation to load one snapshot."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from meshcoord._snapshots import settings
from meshcoord._snapshots.array_loading import Load
from meshcoord._snapshots.loading import Loading
from meshcoord._snapshots.places import Place
from meshcoord._snapshots.reading import SavedSnapshot
from meshcoord._snapshots.values import generators
from meshcoord._snapshots.values.containers import name_of
from meshcoord_protocol.text import count, listed

STATE, GENERATORS = ("state",), ("generators",)


@dataclass
class Prepared:
    load: Load
    # The names of what stays as the script made it, and of what may mean something else now.
    left: list[str]
    carried: list[str]
    warnings: list[str]
    # The hashes of the settings with which the run began, and the script's that differ.
    settings: dict[str, str]
    edits: dict[str, str]
    # The arrays that have had NaN from the start.
    with_nan: set[str] = field(default_factory=set)


def prepare(
    saved: SavedSnapshot, loading: Loading, state: Any, own_settings: dict[str, str]
) -> Prepared:
    """Raises SnapshotMismatch or Unrestorable. Otherwise all that it needs has been fetched."""
    load_state = loading.prepare(Place(STATE), state, saved.ranks)
    left, carried = list(map(name_of, loading.left)), list(map(name_of, loading.carried))

    # A lone rank's generators are equal on all ranks only for want of others.
    are_comparable = saved.ours or len(saved.ranks) > 1
    load_generators = []
    names = saved.find(GENERATORS, saved.ranks).first["keys"]
    for name, generator in generators.generators(names).items():
        place = Place((*GENERATORS, name))
        is_everywhere = len(saved.find(place.path, saved.ranks).entries) == len(saved.ranks)
        if (
            are_comparable
            and is_everywhere
            and (its := loading.prepare(place, generator, saved.ranks))
        ):
            load_generators.append(its)
        else:
            left.append(f"the generator of {name}")
    saved.fetch()

    def load() -> Any:
        restored = load_state() if load_state else state
        for load_generator in load_generators:
            load_generator()
        return restored

    index = saved.ranks[0].index
    if replaced := list(map(name_of, loading.replaced)):
        loading.warnings.append(
            "training had replaced these in the state, so read them from there. The values with "
            f"which the script began are as they were: {listed(replaced)}"
        )
    if saved.ours and index["processes"]:
        loading.warnings.append(
            "the script had child processes, such as a DataLoader's, whose generators no snapshot "
            "has. Random numbers that they draw will differ from those of an undisturbed run."
        )
    return Prepared(
        load,
        left,
        carried,
        loading.warnings,
        index["settings"] if saved.ours else {},
        settings.edited(index["settings"], own_settings),
        {name for rank in saved.ranks for name in rank.index["with_nan"]},
    )


def prepare_part(saved: SavedSnapshot, loading: Loading, state: Any, key: str) -> Prepared:
    """As `prepare`, for one value of the state and no generator."""
    load = loading.prepare(Place((*STATE, key)), state[key], saved.ranks)
    assert load
    saved.fetch()
    return Prepared(load, [], [], [], {}, {})


def lines_for(left: list[str], carried: list[str], ranks: int) -> list[str]:
    """What all ranks have to say of a restore."""
    lines = []
    if left:
        lines.append(
            "restore() has left these as the script made them, since they differed between ranks, "
            f"or weren't saved: {listed(dict.fromkeys(left), '; ')}"
        )
    if carried:
        lines.append(
            f"the mesh has changed, and has {count(ranks, 'rank')} now. restore() has put these "
            "back as they were, but a count of batches now means another place in the data: "
            f"{listed(dict.fromkeys(carried), '; ')}"
        )
    return lines

"""Python's dicts, lists, tuples, sets and deques and their subclasses, as a `Family`."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from meshcoord._snapshots.errors import Misfit
from meshcoord._snapshots.values import classes, plain
from meshcoord._snapshots.values.containers import ATTRIBUTES, Container, Make

# Subclasses come first.
_BASES: dict[str, Any] = {
    base.__name__: base
    for base in (Counter, OrderedDict, defaultdict, dict, list, tuple, set, frozenset, deque)
}
_ALL = tuple(_BASES.values())


def take_apart(value: Any) -> Container | None:
    if not isinstance(value, _ALL):
        return None
    kind, base = next(each for each in _BASES.items() if isinstance(value, each[1]))
    if isinstance(value, dict):
        container = Container(kind, dict(base.items(value)))
    else:
        items = list(base.__iter__(value))
        if isinstance(value, set | frozenset) and not plain.are_scalars(items):
            items.sort(key=repr)  # So that ranks can be compared, item by item.
        container = Container(kind, dict(enumerate(items)), is_sequence=True)

    if type(value) is not base:
        container.details["class"] = classes.name_of(type(value))
    if (attributes := _attributes_of(value)) and attributes is not value:
        container.children[ATTRIBUTES] = dict(attributes)
    if isinstance(value, deque):
        container.details["maxlen"] = value.maxlen
    if isinstance(value, defaultdict) and (factory := value.default_factory):
        container.details["factory"] = name = classes.name_of(factory)
        container.needs_template = classes.look_up(name) is not factory
    return container


def maker(kind: str, details: dict[str, Any], like: Any) -> Make:
    base = wanted = _BASES[kind]
    if name := details.get("class"):
        wanted = classes.find(name, lambda found: issubclass(found, base), like)
    factory = _factory(details["factory"], like) if "factory" in details else None

    def make(children: dict[Any, Any], in_place: bool) -> Any:
        attributes = children.pop(ATTRIBUTES, {})
        items = list(children.values())
        if base in (tuple, frozenset):
            made = wanted._make(items) if hasattr(wanted, "_make") else wanted(items)
        else:
            made = like if in_place and type(like) is wanted else base.__new__(wanted)
            _fill(made, base, children, details)
        if base is defaultdict:
            made.default_factory = factory
        if attributes:
            vars(made).update(attributes)
        return made

    return make


def _attributes_of(value: Any) -> dict[str, Any] | None:
    """A subclass may answer for any attribute with one of its items."""
    return vars(value) if type(value).__dictoffset__ else None


def _fill(collection: Any, base: Any, children: dict[Any, Any], details: dict[str, Any]) -> None:
    """Through the base's methods, since a subclass's may change or refuse what they are given."""
    base.clear(collection)
    if base is deque:
        deque.__init__(collection, children.values(), details["maxlen"])
    elif issubclass(base, dict):
        for key, child in children.items():
            base.__setitem__(collection, key, child)
    else:
        (set.update if base is set else list.extend)(collection, children.values())


def _factory(name: str, like: Any) -> Any:
    own = like.default_factory if isinstance(like, defaultdict) else None
    if own and classes.name_of(own) == name:
        return own
    if "<" in name or name == "functools:partial" or not callable(found := classes.look_up(name)):
        why = "is a defaultdict in the snapshot, and the script has none there with that factory"
        raise Misfit(why, came_in_training=True)
    return found

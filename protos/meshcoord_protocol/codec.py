"""The one place where frozen dataclasses become protobuf messages, and back.

A dataclass pairs with the message of the same name, field by field. A tuple is a repeated field,
`X | None` is a field with presence, a union of dataclasses is a oneof, and an enum's members are
the protobuf enum's values without their prefix. A Sequence is a repeated field that is decoded only
when it is first read, which is also when an invalid item raises.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import OneofDescriptor
from google.protobuf.message import DecodeError, Message

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_MESSAGE_PARTS

T = TypeVar("T")
_Convert = Callable[[Any], Any]

# Thousands of hosts send, or are sent, the same one of these. It is converted once, and shared.
_SENT_BY_ALL, _SENT_TO_ALL = ("JobSpec", "Mesh", "Trait"), ("Mesh", "Verdict", "Rendezvous")
_SHARED_KEPT, _LARGEST_SHARED = 64, 1024

# On a socket, each message follows its length. Only trusted peers get this far, and a snapshot's
# messages take some 11 bytes for each tensor.
HEADER_BYTES, LONGEST_BODY = 4, 2**30


def encode(value: object) -> Any:
    """The protobuf message for a dataclass."""
    return _message_class(type(value))(**_writer(type(value))(value))


def decode(cls: type[T], message: Message) -> T:
    """The dataclass for a protobuf message. Raises UsageError if it isn't a valid one."""
    return cast(T, _reader(cls)(message))


def to_bytes(value: object) -> bytes:
    return bytes(encode(value).SerializeToString())


def from_bytes(cls: type[T], data: bytes) -> T:
    return decode(cls, _parse(cls, data))


def frame(value: object) -> bytes:
    body = to_bytes(value)
    return len(body).to_bytes(HEADER_BYTES, "big") + body


def body_length(header: bytes) -> int:
    if (length := int.from_bytes(header, "big")) > LONGEST_BODY:
        raise UsageError(f"a message has {length} bytes; the limit is {LONGEST_BODY}.")
    return length


def to_json(value: object) -> str:
    from google.protobuf import json_format  # Not at the top, where every worker would pay for it.

    return json_format.MessageToJson(encode(value), preserving_proto_field_name=True, indent=1)


def from_json(cls: type[T], text: bytes) -> T:
    """Fields that a later release has added are left out."""
    from google.protobuf import json_format

    try:
        return decode(cls, json_format.Parse(text, _message_class(cls)(), True))
    except (json_format.ParseError, ValueError, TypeError):
        raise UsageError(f"{len(text)} bytes that should hold a {cls.__name__} don't.") from None


def from_untrusted_bytes(cls: type[T], data: bytes) -> T:
    """`from_bytes`, refusing at little cost a message that would take long to decode."""
    message = _parse(cls, data)
    if len(data) > MAX_MESSAGE_PARTS:
        _count_parts(message)
    return decode(cls, message)


def prepare(*classes: type) -> None:
    """Work out now how these are converted, which is otherwise done at their first use."""
    for cls in classes:
        _reader(cls)
        _writer(cls)


def _parse(cls: type, data: bytes) -> Message:
    try:
        return _message_class(cls).FromString(data)
    except DecodeError:
        raise UsageError(f"{len(data)} bytes that should hold a {cls.__name__} don't.") from None


def _count_parts(message: Message) -> None:
    unread, parts = [message], 0
    while unread:
        for field, value in unread.pop().ListFields():
            is_list = not isinstance(value, Message | str | bytes | int | float)
            if (parts := parts + (len(value) if is_list else 1)) > MAX_MESSAGE_PARTS:
                raise UsageError(f"a message has more than {MAX_MESSAGE_PARTS} parts, the limit.")
            if field.message_type:
                unread += value if is_list else [value]


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return cache(function)


@_per_class
def _message_class(cls: type) -> type[Message]:
    # Generated modules load on first use, so that importing the dataclasses stays cheap.
    module = cls.__module__.rpartition(".")[2]
    importlib.import_module(f"meshcoord_protocol.v1.{'job' if module == 'mesh' else module}_pb2")
    descriptor = descriptor_pool.Default().FindMessageTypeByName(f"meshcoord.v1.{cls.__name__}")
    return message_factory.GetMessageClass(descriptor)


def _fields(cls: type) -> list[tuple[str, Any, Any]]:
    """Each field's name, type, and descriptor as a field or a oneof."""
    message, hints = _message_class(cls).DESCRIPTOR, get_type_hints(cls)
    descriptors = {**message.fields_by_name, **message.oneofs_by_name}
    return [(f.name, hints[f.name], descriptors[f.name]) for f in dataclasses.fields(cls)]


def _cases(hint: Any, oneof: Any) -> dict[type, str]:
    case_of_type = {case.message_type.name: case.name for case in oneof.fields}
    return {cls: case_of_type[cls.__name__] for cls in get_args(hint) if cls is not NoneType}


def _enum_numbers(cls: type[Enum], field: Any) -> dict[Enum, int]:
    values = field.enum_type.values_by_name
    prefix = field.enum_type.values_by_number[0].name.removesuffix("UNSPECIFIED")
    return {member: values[prefix + member.name].number for member in cls}


def _inner(hint: Any) -> Any:
    """The X of `X | None`, `tuple[X, ...]` or `Sequence[X]`."""
    return get_args(hint)[0]


# From protobuf. The types are looked at once for each class, and a message costs only as much as
# the fields that it has. A large job's coordinator spends more time here than anywhere else.


@_per_class
def _reader(cls: type) -> _Convert:
    loaders: dict[object, tuple[str, _Convert | None]] = {}
    # What a field that is left out stands for, unless that is invalid.
    unset: dict[str, Any] = {}
    required: dict[str, _Convert] = {}
    empty, check = _message_class(cls)(), getattr(cls, "__post_init__", None)
    for name, hint, field in _fields(cls):
        if isinstance(field, OneofDescriptor):
            cases = _cases(hint, field).items()
            by_name = empty.DESCRIPTOR.fields_by_name
            loaders |= {by_name[case]: (name, _lazy_reader(kind)) for kind, case in cases}
            unset[name] = None
        elif isinstance(hint, UnionType):
            loaders[field], unset[name] = (name, _loader(_inner(hint), field)), None
        else:
            loaders[field] = name, (load := _loader(hint, field))
            unset[name] = getattr(empty, name)
            try:
                unset[name] = load(unset[name]) if load else unset[name]
            except UsageError:
                required[name] = cast(_Convert, load)

    def read(message: Message) -> Any:
        values = unset.copy()
        for field, item in message.ListFields():
            name, load = loaders[field]
            values[name] = load(item) if load else item
        for name, refuse in required.items():
            if values[name] is unset[name]:
                refuse(unset[name])
        # A frozen dataclass's own __init__ would take longer than all the rest.
        value: Any = object.__new__(cls)
        object.__setattr__(value, "__dict__", values)
        if check:
            check(value)
        return value

    return read


class _Deferred(Sequence[Any]):
    """A repeated field that stays in protobuf's compact form until it is read."""

    def __init__(self, load: _Convert, items: Any) -> None:
        self._load, self._items = load, items

    @cached_property
    def _values(self) -> tuple[Any, ...]:
        return tuple(map(self._load, self._items[:]))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]

    def __eq__(self, other: object) -> bool:
        return self._values == other

    def __hash__(self) -> int:
        return hash(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def _lazy_reader(cls: type) -> _Convert:
    """A worker uses few of a oneof's cases, and shouldn't pay for the others as it starts."""
    return lambda message: _reader(cls)(message)


def _loader(hint: Any, field: Any) -> _Convert | None:
    """The conversion from protobuf's value, or None if it needs none."""
    if get_origin(hint) is Sequence:
        return partial(_Deferred, _reader(_inner(hint)))
    if get_origin(hint) is tuple:
        load = _loader(_inner(hint), field)
        # A slice is much quicker than protobuf's iterator.
        return lambda items: tuple(map(load, items[:]) if load else items[:])
    if issubclass(hint, Enum):
        return _enum_loader(hint, field)
    if not field.message_type:
        return None
    return _shared_reader(hint) if hint.__name__ in _SENT_BY_ALL else _reader(hint)


def _enum_loader(cls: type[Enum], field: Any) -> _Convert:
    members = {number: member for member, number in _enum_numbers(cls, field).items()}

    def load(number: int) -> Enum:
        if number not in members:
            raise UsageError(f"{cls.__name__} {number} is unknown to this version of meshcoord.")
        return members[number]

    return load


@_per_class
def _shared_reader(cls: type) -> _Convert:
    read_once = lru_cache(_SHARED_KEPT)(partial(from_bytes, cls))

    def read(message: Message) -> Any:
        data = message.SerializeToString()
        return read_once(data) if len(data) <= _LARGEST_SHARED else decode(cls, message)

    return read


# To protobuf, whose constructors take dicts for messages and tuples for lists.


@_per_class
def _writer(cls: type) -> Callable[[Any], dict[str, Any]]:
    fields = _fields(cls)
    oneofs = {name: _cases(hint, d) for name, hint, d in fields if isinstance(d, OneofDescriptor)}
    # With whether to send a value that is zero or empty.
    plain = [
        (name, _dumper(hint, d), isinstance(hint, UnionType))
        for name, hint, d in fields
        if name not in oneofs
    ]

    def write(value: Any) -> dict[str, Any]:
        arguments, values = {}, vars(value)
        for name, dump, has_presence in plain:
            if (item := values[name]) or (has_presence and item is not None):
                arguments[name] = dump(item) if dump else item
        for name, cases in oneofs.items():
            if (item := values[name]) is not None:
                arguments[cases[type(item)]] = _writer(type(item))(item)
        return arguments

    return write


def _dumper(hint: Any, field: Any) -> _Convert | None:
    """The conversion to protobuf's value, or None if it needs none."""
    if isinstance(hint, UnionType):
        return _dumper(_inner(hint), field)
    if get_origin(hint) in (tuple, Sequence):
        dump = _dumper(_inner(hint), field)
        return (lambda items: list(map(dump, items))) if dump else None
    if issubclass(hint, Enum):
        return _enum_numbers(hint, field).__getitem__
    if not field.message_type:
        return None
    return _shared_writer() if hint.__name__ in _SENT_TO_ALL else _writer(hint)


def _shared_writer() -> _Convert:
    latest: tuple[object, Message | None] = None, None

    def write(value: object) -> Message | None:
        nonlocal latest
        if (known := latest)[0] is not value:
            known = latest = value, encode(value)
        return known[1]

    return write

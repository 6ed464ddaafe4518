"""The one place where frozen dataclasses become protobuf messages, and back.

A dataclass pairs with the message of the same name, field by field. A tuple is a repeated field,
`X | None` is a field with presence, a union of dataclasses is a oneof, and an enum's members are
the protobuf enum's values without their prefix.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable
from enum import Enum
from functools import cache, lru_cache, partial
from operator import attrgetter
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
_SENT_BY_ALL, _SENT_TO_ALL = ("JobSpec", "Mesh", "Trait"), ("Mesh", "Verdict")
_SHARED_KEPT, _LARGEST_SHARED = 64, 1024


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


def from_untrusted_bytes(cls: type[T], data: bytes) -> T:
    """`from_bytes`, refusing at little cost a message that would take long to decode."""
    message = _parse(cls, data)
    if len(data) > MAX_MESSAGE_PARTS:
        _count_parts(message)
    return decode(cls, message)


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
    """The X of `X | None`, or of `tuple[X, ...]`."""
    return get_args(hint)[0]


# From protobuf. The types are looked at once for each class, which leaves a chain of small calls.


@_per_class
def _reader(cls: type) -> _Convert:
    readers = [_field_reader(*field) for field in _fields(cls)]
    return lambda message: cls(*[read(message) for read in readers])


def _field_reader(name: str, hint: Any, descriptor: Any) -> _Convert:
    get = attrgetter(name)
    if isinstance(descriptor, OneofDescriptor):
        classes = {case: cls for cls, case in _cases(hint, descriptor).items()}

        def read_case(message: Any) -> Any:
            case = message.WhichOneof(name)
            return _reader(classes[case])(getattr(message, case)) if case else None

        return read_case
    if isinstance(hint, UnionType):
        read = _field_reader(name, _inner(hint), descriptor)
        return lambda message: read(message) if message.HasField(name) else None
    load = _loader(hint, descriptor)
    return (lambda message: load(get(message))) if load else get


def _loader(hint: Any, field: Any) -> _Convert | None:
    """The conversion from protobuf's value, or None if it needs none."""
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


# To protobuf, whose constructors take dicts for messages, tuples for lists, and None for nothing.


@_per_class
def _writer(cls: type) -> Callable[[Any], dict[str, Any]]:
    fields = _fields(cls)
    names = [name for name, _, _ in fields]
    oneofs = {name: _cases(hint, d) for name, hint, d in fields if isinstance(d, OneofDescriptor)}
    dumpers = [
        (name, dump)
        for name, hint, d in fields
        if name not in oneofs and (dump := _dumper(hint, d))
    ]

    def write(value: Any) -> dict[str, Any]:
        arguments = {name: getattr(value, name) for name in names}
        for name, dump in dumpers:
            if (item := arguments[name]) is not None:
                arguments[name] = dump(item)
        for name, cases in oneofs.items():
            if (item := arguments.pop(name)) is not None:
                arguments[cases[type(item)]] = _writer(type(item))(item)
        return arguments

    return write


def _dumper(hint: Any, field: Any) -> _Convert | None:
    """The conversion to protobuf's value, or None if it needs none."""
    if isinstance(hint, UnionType):
        return _dumper(_inner(hint), field)
    if get_origin(hint) is tuple:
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

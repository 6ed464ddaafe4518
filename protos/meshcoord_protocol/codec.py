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
from functools import cache
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.limits import MAX_MESSAGE_PARTS

T = TypeVar("T")
_Convert = Callable[[Any], Any]


def encode(value: object) -> Any:
    """The protobuf message for a dataclass."""
    return _message_class(type(value))(**_arguments(value))


def decode(cls: type[T], message: Message) -> T:
    """The dataclass for a protobuf message. Raises UsageError if it isn't a valid one."""
    return cls(**{field.name: field.read(message) for field in _fields(cls)})


def to_bytes(value: object) -> bytes:
    return bytes(encode(value).SerializeToString())


def from_bytes(cls: type[T], data: bytes) -> T:
    return decode(cls, _parse(cls, data))


def from_stranger(cls: type[T], data: bytes) -> T:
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


class _Field(NamedTuple):
    name: str
    read: Callable[[Message], Any]
    write: Callable[[Any], tuple[str, Any]]


def _arguments(value: Any) -> dict[str, Any]:
    return dict(
        field.write(item)
        for field in _fields(type(value))
        if (item := getattr(value, field.name)) is not None
    )


@_per_class
def _message_class(cls: type) -> type[Message]:
    # Generated modules load on first use, so that importing the dataclasses stays cheap.
    module = cls.__module__.rpartition(".")[2]
    importlib.import_module(f"meshcoord_protocol.v1.{'job' if module == 'mesh' else module}_pb2")
    descriptor = descriptor_pool.Default().FindMessageTypeByName(f"meshcoord.v1.{cls.__name__}")
    return message_factory.GetMessageClass(descriptor)


@_per_class
def _fields(cls: type) -> list[_Field]:
    descriptor = _message_class(cls).DESCRIPTOR
    hints = get_type_hints(cls)
    return [
        _oneof(name, hints[name], descriptor.oneofs_by_name[name])
        if name in descriptor.oneofs_by_name
        else _field(name, hints[name], descriptor.fields_by_name[name])
        for name in (field.name for field in dataclasses.fields(cls))
    ]


def _oneof(name: str, hint: Any, descriptor: Any) -> _Field:
    case_of_type = {case.message_type.name: case.name for case in descriptor.fields}
    cases = {cls: case_of_type[cls.__name__] for cls in get_args(hint) if cls is not NoneType}
    classes = {case: cls for cls, case in cases.items()}

    def read(message: Any) -> Any:
        case = message.WhichOneof(name)
        return decode(classes[case], getattr(message, case)) if case else None

    return _Field(name, read, lambda value: (cases[type(value)], _arguments(value)))


def _field(name: str, hint: Any, descriptor: Any) -> _Field:
    optional = isinstance(hint, UnionType)
    load, dump = _converters(get_args(hint)[0] if optional else hint, descriptor)

    def read(message: Any) -> Any:
        return None if optional and not message.HasField(name) else load(getattr(message, name))

    return _Field(name, read, lambda value: (name, dump(value)))


def _converters(hint: Any, descriptor: Any) -> tuple[_Convert, _Convert]:
    """Functions from the protobuf value to ours, and from ours to a constructor argument."""
    if get_origin(hint) is tuple:
        load, dump = _converters(get_args(hint)[0], descriptor)
        return lambda items: tuple(map(load, items)), lambda items: list(map(dump, items))
    if issubclass(hint, Enum):
        return _enum_converters(hint, descriptor.enum_type)
    if descriptor.message_type:
        return lambda message: decode(hint, message), _arguments
    return hint, hint


def _enum_converters(cls: type[Enum], descriptor: Any) -> tuple[_Convert, _Convert]:
    prefix = descriptor.values_by_number[0].name.removesuffix("UNSPECIFIED")
    numbers = {member: descriptor.values_by_name[prefix + member.name].number for member in cls}
    members = {number: member for member, number in numbers.items()}

    def load(number: int) -> Enum:
        if number not in members:
            raise UsageError(f"{cls.__name__} {number} is unknown to this version of meshcoord.")
        return members[number]

    return load, numbers.__getitem__

"""Process-wide settings that both a script and an import may change, so that the order matters.

A library that installs a signal handler or draws a random number as it is imported must find the
same state ahead of the script as it would have found in the script.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

ROOT_LOGGER = "the root logger"
ARGUMENTS = "sys.argv"
_WARNING = 30


class Setting(NamedTuple):
    # The module that holds it, and the functions that read and write it there.
    module: str
    get: Callable[[Any], object]
    set: Callable[[Any, Any], object]
    # Its value until that module is loaded.
    default: object = None


def _set_root_logger(logging: Any, value: tuple[int, tuple[object, ...]]) -> None:
    logging.root.setLevel(value[0])
    logging.root.handlers[:] = value[1]


def _set_arguments(sys: Any, arguments: list[str]) -> None:
    sys.argv[1:] = arguments


def _numpy_state(random: Any) -> object:
    kind, keys, *rest = random.get_state()
    return kind, keys.tolist(), *rest


def _torch_state(torch: Any) -> bytes:
    state = torch.default_generator.get_state()
    # Any operator here would show up in a graph that the script is tracing.
    return ctypes.string_at(state.data_ptr(), state.numel())


def _set_torch_state(torch: Any, value: bytes) -> None:
    torch.default_generator.set_state(torch.frombuffer(bytearray(value), dtype=torch.uint8))


def _handler(signum: int, module: Any) -> object:
    return module.getsignal(signum)


def _set_handler(signum: int, module: Any, handler: object) -> None:
    with contextlib.suppress(ValueError, TypeError):  # Not the main thread, or set from C.
        module.signal(signum, handler)


SETTINGS = {
    ROOT_LOGGER: Setting(
        "logging",
        lambda logging: (logging.root.level, tuple(logging.root.handlers)),
        _set_root_logger,
        default=(_WARNING, ()),
    ),
    ARGUMENTS: Setting("sys", lambda sys: sys.argv[1:], _set_arguments),
    "sys.excepthook": Setting(
        "sys", lambda sys: sys.excepthook, lambda sys, hook: setattr(sys, "excepthook", hook)
    ),
    "the recursion limit": Setting(
        "sys", lambda sys: sys.getrecursionlimit(), lambda sys, limit: sys.setrecursionlimit(limit)
    ),
    "Python's random generator": Setting(
        "random", lambda random: random.getstate(), lambda random, state: random.setstate(state)
    ),
    "numpy's random generator": Setting(
        "numpy.random", _numpy_state, lambda random, state: random.set_state(state)
    ),
    "torch's random generator": Setting("torch", _torch_state, _set_torch_state),
    **{
        f"the handler of {signum.name}": Setting(
            "_signal", partial(_handler, signum), partial(_set_handler, signum)
        )
        for signum in signal.Signals
    },
}

Modules = Callable[[str], Any]


def read(name: str, modules: Modules) -> object:
    setting = SETTINGS[name]
    if module := modules(setting.module):
        with contextlib.suppress(Exception):  # It is half imported, or not the module we know.
            return setting.get(module)
    return setting.default


def snapshot(modules: Modules) -> dict[str, object]:
    return {name: read(name, modules) for name in SETTINGS}


def apply(values: Mapping[str, object], modules: Modules) -> None:
    for name, value in values.items():
        SETTINGS[name].set(modules(SETTINGS[name].module), value)


@contextlib.contextmanager
def watching_reads() -> Iterator[set[str]]:
    """The settings that are looked at. The others count as used only if they are changed.

    Libraries add a log handler unless the root logger has one, and some keep the command line.
    """
    import logging

    used: set[str] = set()
    lists = {ROOT_LOGGER: (logging.root, "handlers"), ARGUMENTS: (sys, "argv")}
    plain = {name: getattr(*where) for name, where in lists.items()}
    for name, where in lists.items():
        setattr(*where, _watched(plain[name], partial(used.add, name)))
    try:
        yield used
    finally:
        for name, where in lists.items():
            plain[name][:] = list.copy(getattr(*where))
            setattr(*where, plain[name])


def _watched(items: list[Any], on_read: Callable[[], None]) -> list[Any]:
    def noting(method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            on_read()
            return getattr(list, method)(*arguments)

        return call

    methods = {
        name: noting(name) for name in ("__contains__", "__getitem__", "__iter__", "__len__")
    }
    watched: list[Any] = type("list", (list,), methods)(items)
    return watched

"""Process-wide settings that both a script and an import may change, so that the order matters.

A library that installs a signal handler or draws a random number as it is imported must find the
same state ahead of the script as it would have found in the script.
"""

from __future__ import annotations

import contextlib
import ctypes
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

ROOT_LOGGER = "the root logger"
ARGUMENTS = "sys.argv"
DEFAULT_DTYPE = "torch's default dtype"
JAX_X64 = "jax_enable_x64"
PROCESS_GROUP = "torch's process group"
JAX_CLIENT = "JAX's distributed client"
_WARNING = 30


class Setting(NamedTuple):
    # The module that holds it, and the functions that read and write it there.
    module: str
    get: Callable[[Any], object]
    # None if a change can't be undone.
    set: Callable[[Any, Any], object] | None
    # Its value until that module is loaded.
    default: object = None
    # Any import may depend on it unseen.
    is_pervasive: bool = False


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
    DEFAULT_DTYPE: Setting(
        "torch",
        lambda torch: torch.get_default_dtype(),
        lambda torch, dtype: torch.set_default_dtype(dtype),
        is_pervasive=True,
    ),
    JAX_X64: Setting(
        "jax",
        lambda jax: jax.config.jax_enable_x64,
        lambda jax, value: jax.config.update(JAX_X64, value),
        is_pervasive=True,
    ),
    PROCESS_GROUP: Setting(
        "torch.distributed.distributed_c10d", lambda c10d: c10d.is_initialized(), None, False
    ),
    JAX_CLIENT: Setting(
        "jax._src.distributed", lambda distributed: distributed.is_initialized(), None, False
    ),
    **{
        f"the handler of {signum.name}": Setting(
            "_signal", partial(_handler, signum), partial(_set_handler, signum)
        )
        for signum in signal.Signals
    },
}

_LIST_READS = ("__contains__", "__getitem__", "__iter__", "__len__")
# The objects that the frameworks consult for any question about ranks.
_HOLDERS = {PROCESS_GROUP: "_world", JAX_CLIENT: "global_state"}

Modules = Callable[[str], Any]


def read(name: str, modules: Modules) -> object:
    setting = SETTINGS[name]
    module = modules(setting.module)
    # Half of torch can't make a tensor, and crashes if it is asked to.
    if module and not getattr(getattr(module, "__spec__", None), "_initializing", False):
        with contextlib.suppress(Exception):  # It is not the module that we know.
            return setting.get(module)
    return setting.default


def snapshot(modules: Modules) -> dict[str, object]:
    return {name: read(name, modules) for name in SETTINGS}


def apply(values: Mapping[str, object], modules: Modules) -> None:
    for name, value in values.items():
        setting = SETTINGS[name]
        assert setting.set
        setting.set(modules(setting.module), value)


@contextlib.contextmanager
def watching_reads(modules: Modules) -> Iterator[set[str]]:
    """The settings that are looked at. The others count as used only if they are changed.

    Libraries add a log handler unless the root logger has one, and some keep the command line.
    """
    import logging

    used = {name for name, setting in SETTINGS.items() if setting.is_pervasive}
    holders = {n: getattr(modules(SETTINGS[n].module), each, None) for n, each in _HOLDERS.items()}
    classes = {name: type(holder) for name, holder in holders.items() if holder is not None}
    for name, plain_class in classes.items():
        holders[name].__class__ = _noting(
            plain_class, ["__getattribute__"], partial(used.add, name)
        )
    lists = {ROOT_LOGGER: (logging.root, "handlers"), ARGUMENTS: (sys, "argv")}
    plain = {name: getattr(*where) for name, where in lists.items()}
    for name, where in lists.items():
        setattr(*where, _noting(list, _LIST_READS, partial(used.add, name))(plain[name]))
    try:
        yield used
    finally:
        for name, plain_class in classes.items():
            holders[name].__class__ = plain_class
        for name, where in lists.items():
            plain[name][:] = list.copy(getattr(*where))
            setattr(*where, plain[name])


def _noting(base: type, methods: Iterable[str], on_call: Callable[[], None]) -> type:
    def wrapper(method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            on_call()
            return getattr(base, method)(*arguments)

        return call

    return type(base.__name__, (base,), {method: wrapper(method) for method in methods})

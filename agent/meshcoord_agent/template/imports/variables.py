"""Which environment variables an import depends on, and who has changed them."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from meshcoord_agent.template.imports import origin

# A value for each name. None removes the variable.
Settings = Mapping[str, str | None]

# Stands for a variable whose name is only known when the script runs.
ANY_VARIABLE = "variables"
# Not variables, but an import can depend on them in the same way.
AFFINITY = "the CPU affinity"
DIRECTORY = "the working directory"
# Followed by a name that the script binds anew in a library, or in sys.modules.
PATCH = "the script's patch of "

# These can't be known before a generation starts.
PER_GENERATION = frozenset(
    """
    MASTER_ADDR MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_ERROR_FILE MESHCOORD_AGENT
    """.split()  # noqa: SIM905
)
# These differ between workers or generations, so nothing in the template may have read them.
PER_WORKER = PER_GENERATION | frozenset(
    """
    RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE
    ROLE_WORLD_SIZE TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE
    """.split()  # noqa: SIM905
)

# Compiled code calls getenv() unseen, so these are taken to be read when it is loaded.
_MATH = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_", "NPY_")
_KERNELS = ("DNNL_", "ONEDNN_", "FBGEMM_", "GLOG_", "CUDA_", "CUBLAS_", "CUDNN_")
_TORCH = ("ATEN_", "C10_", "CAFFE2_", "PYTORCH_", "KINETO_")
_XLA = ("TF_CPP_",)
_TORCH_XLA = (
    "XLA_IR_",
    "XLA_HLO_DEBUG",
    "XLA_NO_SPECIAL_SCALARS",
    "XLA_METRICS_",
    "XLA_TRIM_GRAPH_",
)
_ANY_NATIVE = (*_MATH, *_KERNELS, *_XLA)
# Of these we know more.
_NATIVE_PREFIXES = {
    "numpy": _MATH,
    "torch": (*_MATH, *_KERNELS, *_TORCH),
    "torch_xla": (*_ANY_NATIVE, *_TORCH_XLA),
}
# These count only if they are seen to be read. The driver reads CUDA_VISIBLE_DEVICES when it
# starts, and a process in which it has started is never used. Only torch's Python code reads the
# other, in `torch.cuda.is_available()`.
_READ_LATER = PER_WORKER | {"CUDA_VISIBLE_DEVICES", "PYTORCH_NVML_BASED_CUDA_CHECK"}
_PER_CHIP = ("TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "CLOUD_TPU_TASK_ID")


def is_read_in_vain(name: str, frame: FrameType) -> bool:
    """To learn a TPU's version, torch_xla reads all of the slice's variables."""
    return name in _PER_CHIP and any(
        (origin.module_of(each), each.f_code.co_name) == ("torch_xla._internal.tpu", "version")
        for each in origin.stack(frame)
    )


class Reads:
    """The variables that an import was seen to read, and those that it may have read unseen."""

    def __init__(
        self, names: Iterable[str] = (), packages: Iterable[str] = (), native: Collection[str] = ()
    ) -> None:
        """`native` has the packages of which it loaded compiled code."""
        self._names = {*names, ANY_VARIABLE, *([AFFINITY] if native else [])}
        # A package may look through the whole environment for its own prefix, as tqdm does.
        self._prefixes = tuple(f"{package.upper()}_" for package in packages)
        self._prefixes += tuple({p for n in native for p in _NATIVE_PREFIXES.get(n, _ANY_NATIVE)})

    def among(self, names: Iterable[str]) -> list[str]:
        return sorted(filter(self._includes, names))

    def first_of(self, names: Iterable[str]) -> str | None:
        return min(self.among(names), default=None)

    def _includes(self, name: str) -> bool:
        return name in self._names or (name.startswith(self._prefixes) and name not in _READ_LATER)


@contextlib.contextmanager
def watching_reads(on_read: Callable[[str | None, FrameType], None]) -> Iterator[None]:
    """Report each name that is looked up, set or not. None is a look through all the names."""
    plain = type(os.environ)
    # `dict(os.environ)` asks for the keys and then for every value, all in one instruction.
    copying: tuple[int, int] | None = None

    class Condition(plain):  # type: ignore[misc,valid-type]
        def __iter__(self) -> Any:
            frame = sys._getframe(1)
            on_read(None, frame)
            # What it does with them can't be seen, but the names that its code has can.
            reader = next((f for f in origin.stack(frame) if not origin.is_standard(f)), frame)
            for constant in reader.f_code.co_consts:
                if isinstance(constant, str) and constant.isupper():
                    on_read(constant, reader)
            return super().__iter__()

        def keys(self) -> Any:
            nonlocal copying
            copying = _instruction(sys._getframe(1))
            return super().keys()

        def __getitem__(self, key: str | bytes) -> object:
            name, frame = os.fsdecode(key), sys._getframe(1)
            if frame.f_code.co_name != "__iter__" and _instruction(frame) != copying:
                on_read(name, frame)
            return super().__getitem__(key)

    # Changing the class reaches modules that already hold a reference to the mapping.
    mappings: tuple[object, ...] = (os.environ, os.environb)
    for mapping in mappings:
        mapping.__class__ = Condition
    try:
        yield
    finally:
        for mapping in mappings:
            mapping.__class__ = plain


def _instruction(frame: FrameType) -> tuple[int, int]:
    return id(frame), frame.f_lasti


class Write(NamedTuple):
    value: str | None
    # The module that made it.
    author: str
    is_part_of_import: bool


def watch_writes() -> dict[str, Write]:
    """The latest write of each variable, from now on. Those made by `apply` are left out."""
    latest: dict[str, Write] = {}
    putenv, unsetenv = os.putenv, os.unsetenv

    def note(name: str | bytes, value: str | bytes | None) -> None:
        frame = sys._getframe(2)
        callers = (each for each in origin.stack(frame) if not origin.is_standard(each))
        author = origin.module_of(next(callers, frame))
        is_import = any(origin.importing_libraries(frame))
        name, text = os.fsdecode(name), None if value is None else os.fsdecode(value)
        # An import's write counts even if it changes nothing now, as it would undo the script's.
        if author != __name__ and (is_import or snapshot().get(name) != text):
            latest[name] = Write(text, author, is_import)

    def noting_putenv(name: str | bytes, value: str | bytes, /) -> None:
        putenv(name, value)
        note(name, value)

    def noting_unsetenv(name: str | bytes, /) -> None:
        unsetenv(name)
        note(name, None)

    # Every change to os.environ goes through these two.
    vars(os).update(putenv=noting_putenv, unsetenv=noting_unsetenv)
    return latest


def snapshot() -> dict[str, str]:
    """The variables, the affinity and the directory. It doesn't count as a read."""
    stored: dict[bytes, bytes] = vars(os.environ)["_data"].copy()
    found = dict(_decoded(tuple(stored), tuple(stored.values())))
    found[AFFINITY] = str(sorted(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError):
        found[DIRECTORY] = os.getcwd()
    return found


@functools.lru_cache(maxsize=1)
def _decoded(names: tuple[bytes, ...], values: tuple[bytes, ...]) -> dict[str, str]:
    return dict(zip(map(os.fsdecode, names), map(os.fsdecode, values), strict=True))


def changes(before: Settings, after: Settings) -> dict[str, str | None]:
    return {n: after.get(n) for n in {*before, *after} if before.get(n) != after.get(n)}


def apply(settings: Settings) -> None:
    """Set the variables and the directory. Nothing counts as read, and the affinity stays."""
    for name, value in settings.items():
        if name == DIRECTORY:
            os.chdir(value or ".")
        elif value is None:
            with contextlib.suppress(KeyError):
                del os.environ[name]
        elif name != AFFINITY:
            os.environ[name] = value

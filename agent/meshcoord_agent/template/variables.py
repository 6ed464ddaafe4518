"""Which environment variables an import depends on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping

# Stands for a variable whose name is only known when the script runs.
ANY_VARIABLE = "*"

# These differ between workers or generations, so nothing in the template may have read them.
PER_WORKER = frozenset(
    """
    RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE
    ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_RUN_ID
    TORCHELASTIC_USE_AGENT_STORE MESHCOORD_AGENT
    """.split()  # noqa: SIM905
)

# Compiled code calls getenv() unseen, so these are taken to be read when it is loaded.
_NATIVE_PREFIXES = tuple(
    """
    OMP_ GOMP_ KMP_ MKL_ OPENBLAS_ GOTO_ BLIS_ NPY_ DNNL_ ONEDNN_ FBGEMM_ ATEN_ C10_ CAFFE2_
    PYTORCH_ GLOG_ KINETO_ CUDA_ CUBLAS_ CUDNN_
    """.split()  # noqa: SIM905
)
# The driver reads this when it starts, and a template in which it has started is never used.
_READ_LATER = frozenset({"CUDA_VISIBLE_DEVICES"})


class Reads:
    def __init__(self, names: Iterable[str] = (), packages: Iterable[str] = ()) -> None:
        self._names = frozenset(names)
        # A package may look through the whole environment for its own prefix, as tqdm does.
        self._prefixes = _NATIVE_PREFIXES + tuple(f"{package.upper()}_" for package in packages)

    def first_of(self, names: Iterable[str]) -> str | None:
        return min(filter(self._includes, names), default=None)

    def _includes(self, name: str) -> bool:
        if name in self._names or name == ANY_VARIABLE:
            return True
        return name.startswith(self._prefixes) and name not in _READ_LATER


@contextlib.contextmanager
def watching_reads() -> Iterator[set[str]]:
    """Collect the names that Python code looks up in the environment, set or not."""
    names: set[str] = set()
    plain = type(os.environ)

    class Watched(plain):  # type: ignore[misc,valid-type]
        def __getitem__(self, name: str | bytes) -> object:
            names.add(os.fsdecode(name))
            return super().__getitem__(name)

    # Changing the class reaches modules that already hold a reference to the mapping.
    mappings: tuple[object, ...] = (os.environ, os.environb)
    for mapping in mappings:
        mapping.__class__ = Watched
    try:
        yield names
    finally:
        for mapping in mappings:
            mapping.__class__ = plain


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {n: after.get(n) for n in {*before, *after} if before.get(n) != after.get(n)}


def apply(settings: Mapping[str, str | None]) -> None:
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

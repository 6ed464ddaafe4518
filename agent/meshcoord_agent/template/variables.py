"""Which environment variables an import depends on."""

from __future__ import annotations

import contextlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType

# Stands for a variable whose name is only known when the script runs.
ANY_VARIABLE = "variables"
# Not a variable, but thread pools read it at import in the same way.
AFFINITY = "its CPU affinity"

# These differ between workers or generations, so nothing in the template may have read them.
PER_WORKER = frozenset(
    """
    RANK LOCAL_RANK GROUP_RANK ROLE_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_WORLD_SIZE
    ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RESTART_COUNT TORCHELASTIC_RUN_ID
    TORCHELASTIC_USE_AGENT_STORE TORCHELASTIC_ERROR_FILE MESHCOORD_AGENT
    """.split()  # noqa: SIM905
)

# Compiled code calls getenv() unseen, so these are taken to be read when it is loaded.
_NATIVE_PREFIXES = tuple(
    """
    OMP_ GOMP_ KMP_ MKL_ OPENBLAS_ GOTO_ BLIS_ NPY_ DNNL_ ONEDNN_ FBGEMM_ ATEN_ C10_ CAFFE2_
    PYTORCH_ GLOG_ KINETO_ CUDA_ CUBLAS_ CUDNN_ TF_CPP_
    """.split()  # noqa: SIM905
)
# These count only if they are seen to be read. The driver reads CUDA_VISIBLE_DEVICES when it
# starts, and a template in which it has started is never used.
_READ_LATER = PER_WORKER | {"CUDA_VISIBLE_DEVICES"}


class Reads:
    def __init__(
        self, names: Iterable[str] = (), packages: Iterable[str] = (), native: bool = True
    ) -> None:
        self._names = {*names, ANY_VARIABLE, *([AFFINITY] if native else [])}
        # A package may look through the whole environment for its own prefix, as tqdm does.
        self._prefixes = tuple(f"{package.upper()}_" for package in packages)
        self._prefixes += _NATIVE_PREFIXES if native else ()

    def first_of(self, names: Iterable[str]) -> str | None:
        return min(filter(self._includes, names), default=None)

    def _includes(self, name: str) -> bool:
        return name in self._names or (name.startswith(self._prefixes) and name not in _READ_LATER)


def snapshot() -> dict[str, str]:
    """All that we know an import may depend on."""
    return {**os.environ, AFFINITY: str(sorted(os.sched_getaffinity(0)))}


@contextlib.contextmanager
def watching_reads() -> Iterator[dict[str, set[str]]]:
    """For each package, the names that were looked up, set or not, while it was being imported."""
    names: dict[str, set[str]] = defaultdict(set)
    plain = type(os.environ)

    class Watched(plain):  # type: ignore[misc,valid-type]
        def __getitem__(self, name: str | bytes) -> object:
            frame: FrameType | None = sys._getframe(1)
            wholesale = frame and frame.f_code.co_name in ("__iter__", "copy")
            while frame and not wholesale:
                names[str(frame.f_globals.get("__name__")).partition(".")[0]].add(os.fsdecode(name))
                frame = frame.f_back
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

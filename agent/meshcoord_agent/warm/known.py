"""The libraries that a template may import, for all of a host's workers to share.

As they are imported, these keep no seed, pid, time, thread or file that a run depends on, other
than what `forking` renews. Any other library is imported by each worker, or its standby.
"""

from __future__ import annotations

import functools
import re
from types import FrameType

from meshcoord_agent.script.installed import installed_as

_FRAMEWORKS = """
    accelerate datasets flax functorch jax jaxlib lightning lightning_fabric lightning_utilities
    meshcoord meshcoord_agent meshcoord_hooks meshcoord_protocol optax orbax peft pytorch_lightning
    torch torch_xla torchao torchdata torchgen torchmetrics transformers trl _XLAC
    _XLAC_cuda_functions
"""
_WHAT_THEY_IMPORT = """
    absl anyio attr attrs certifi charset_normalizer click cloudpickle cuda dateutil dill etils
    filelock fsspec google/_upb google/protobuf h11 httpcore httpcore2 httpx httpx2 huggingface_hub
    humanize idna jinja2 kernels markupsafe ml_dtypes mpmath msgpack multiprocess _multiprocess
    networkx numpy nvidia opt_einsum optree packaging pandas psutil pyarrow pygments pynvml pytz
    regex rich safetensors scipy simplejson six sympy tensorstore tokenizers tqdm treescope triton
    truststore typing_extensions uvloop xxhash yaml
"""
_NAMES = re.compile(f"({'|'.join((_FRAMEWORKS + _WHAT_THEY_IMPORT).split())})[./]|$")
# These look through all the variables, but only for their own.
SCANNERS = ("fsspec.config", "tqdm.utils")
# Python's own probes of the system. They may run ldconfig or uname, and leave nothing behind.
_PROBES = {
    ("ctypes.util", "find_library"),
    ("platform", "architecture"),
    ("platform", "from_subprocess"),
    ("tempfile", "_get_default_tempdir"),
}
PROBE_NAMES = {function for _, function in _PROBES}


def is_probe(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) in _PROBES


@functools.cache
def is_known(file: str) -> bool:
    """Whether a file is Python's own, ours, or of one of those libraries."""
    path = installed_as(file)
    return path is not None and bool(_NAMES.match(path))

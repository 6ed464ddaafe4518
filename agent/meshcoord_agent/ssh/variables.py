"""The variables that a launch gives its hosts."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from meshcoord_agent.config.flags import Flags
from meshcoord_common.cli.commandline import VARIABLE_PREFIX
from meshcoord_common.rpc.credentials import TOKEN_VARIABLE
from meshcoord_protocol.errors import UsageError

_PREFIXES = (
    *("NCCL_", "RCCL_", "GLOO_", "UCX_", "FI_", "OMP_", "MKL_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "HSA_", "JAX_", "XLA_", "PJRT_", "LIBTPU_"),
    *("TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "PYTORCH_", "TRITON_", "PYTHON"),
    *("TORCHELASTIC_LOG_", "PET_", VARIABLE_PREFIX, "CONDA_"),
)
_NAMES = ("PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "LOADEDMODULES")
# These are about this machine, or this login to it. An environment's scripts often read them.
_KEPT_BACK = re.compile(
    rf"CUDA_VISIBLE_DEVICES|NCCL_HOSTID|MESHCOORD_AGENT.*|{TOKEN_VARIABLE}|(SLURM|SSH|XDG)_.*"
    "|HOME|HOSTNAME|USER|LOGNAME|SHELL|PWD|TERM|TMPDIR|DISPLAY|_"
)
_CONDAS_FILES = ("etc/conda/activate.d/*.sh", "etc/conda/env_vars.d/*", "conda-meta/state")


def variables_to_pass(flags: Flags, say: Callable[[str], None]) -> dict[str, str]:
    wanted = {*_NAMES, *_named_by_environments()}
    wanted |= {name for name in os.environ if name.startswith(_PREFIXES) and name != "PYTHONHOME"}
    passed = {n: v for n, v in os.environ.items() if n in wanted and not _KEPT_BACK.fullmatch(n)}
    for file in _deepspeeds_files(flags.hostfile) if flags.hostfile else ():
        say(f"giving every host the variables in {file}")
        passed |= _read_deepspeeds(file)
    return passed | dict(_exported(flags.export))


def _named_by_environments() -> Iterator[str]:
    """Every word in the files of the modules that are loaded, and of conda's active environment."""
    files = [Path(name) for name in os.environ.get("_LMFILES_", "").split(":") if name]
    if prefix := os.environ.get("CONDA_PREFIX"):
        files += [file for pattern in _CONDAS_FILES for file in Path(prefix).glob(pattern)]
    for file in files:
        with contextlib.suppress(OSError):
            yield from re.findall(r"\w+", file.read_text(errors="replace"))


def _deepspeeds_files(hostfile: Path) -> list[Path]:
    """Those that DeepSpeed reads, and the one beside the hostfile. The later ones win."""
    name = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"
    files = ((folder / name).resolve() for folder in (Path.home(), hostfile.parent, Path()))
    return [file for file in dict.fromkeys(files) if file.is_file()]


def _read_deepspeeds(file: Path) -> dict[str, str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"can't read {file} as UTF-8 text: {error}.") from None
    found = {}
    for number, line in enumerate(map(str.strip, lines), start=1):
        if match := re.fullmatch(r"""(?:export +)?([A-Za-z_]\w*) *= *(["']?)([^\0]*)\2""", line):
            name, quote, value = match.groups()
            found[name] = value if quote == "'" else os.path.expandvars(value)
        elif line and not line.startswith("#"):
            raise UsageError(f"line {number} of {file} is not NAME=VALUE.")
    return found


def _exported(flags: Iterable[str]) -> Iterator[tuple[str, str]]:
    for text in flags:
        # A value may have commas of its own. It goes on until the next NAME=.
        for entry in map(str.strip, re.findall(r"[^,=]+=.*?(?=,\w+=|$)|[^,]+", text, re.DOTALL)):
            name, has_value, value = entry.partition("=")
            if not has_value and name not in os.environ:
                raise UsageError(f"--export names {name!r}, which is not set here.")
            if not name.isidentifier():
                raise UsageError(f"--export names {name!r}, which is not a variable's name.")
            yield name, value if has_value else os.environ[name]

"""The variables that a launch gives its hosts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from string import Template

from meshcoord_agent.config.flags import Flags
from meshcoord_agent.ssh import environments
from meshcoord_common.cli.commandline import VARIABLE_PREFIX
from meshcoord_common.rpc.credentials import TOKEN_VARIABLE
from meshcoord_protocol.errors import UsageError

_PREFIXES = (
    *("NCCL_", "RCCL_", "GLOO_", "UCX_", "FI_", "OMP_", "MKL_"),
    *("CUDA_", "CUBLAS_", "CUDNN_", "HSA_", "JAX_", "XLA_", "PJRT_", "LIBTPU_"),
    *("TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "PYTORCH_", "TRITON_", "PYTHON"),
    *("TORCHELASTIC_LOG_", "PET_", VARIABLE_PREFIX),
)
_NAMES = (
    *("PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "LOADEDMODULES"),
    *("CONDA_PREFIX", "CONDA_DEFAULT_ENV", "CONDA_EXE", "CONDA_PYTHON_EXE"),
)
# These are about this machine or this login to it, or hold what conda has replaced, secret or not.
_KEPT_BACK = re.compile(
    rf"CUDA_VISIBLE_DEVICES|NCCL_HOSTID|MESHCOORD_AGENT.*|{TOKEN_VARIABLE}|(SLURM|SSH|XDG)_.*"
    "|HOME|HOSTNAME|USER|LOGNAME|SHELL|PWD|TERM|TMPDIR|DISPLAY|_|CONDA_BACKUP_.*"
)
_SETTING = re.compile(r"(?:export\s+)?([A-Za-z_]\w*) *=([^\0]*)")
# In single quotes, in double quotes or bare, and with no more of a shell's syntax than variables.
_PLAIN = r"""[^"`\\$]|\$[A-Za-z_]|\$\{[A-Za-z_]\w*\}"""
_VALUE = re.compile(
    rf"""(?: *'([^']*)'| *"((?:{_PLAIN})*)"|((?:(?!')(?:{_PLAIN}))*?))(?:\s+#.*)?"""
)
# Outside of quotes, a shell would see another command or another setting here.
_GOES_ON = re.compile(r"[;&|<>]|\s[A-Za-z_]\w*=")


def variables_to_pass(flags: Flags, say: Callable[[str], None]) -> dict[str, str]:
    wanted, doubtful = environments.names_set(say)
    wanted.update(_NAMES)
    wanted |= {name for name in os.environ if name.startswith(_PREFIXES) and name != "PYTHONHOME"}
    passed = {n: v for n, v in os.environ.items() if n in wanted and not _KEPT_BACK.fullmatch(n)}
    for file in _deepspeeds_files(flags.hostfile) if flags.hostfile else ():
        say(f"giving every host the variables in {file}")
        passed |= _read_deepspeeds(file, {**os.environ, **passed})
    passed |= _exported(flags.export)
    if left := sorted(n for n in doubtful - passed.keys() if not _KEPT_BACK.fullmatch(n)):
        say(
            f"warning: not passing on {', '.join(left)}, which your modules or conda may have set, "
            "but which may be secret. Give what the hosts need with --export."
        )
    return passed


def _deepspeeds_files(hostfile: Path) -> list[Path]:
    """Those that DeepSpeed reads, and the one beside the hostfile. The later ones win."""
    name = os.environ.get("DS_ENV_FILE") or ".deepspeed_env"
    files = ((folder / name).resolve() for folder in (Path.home(), hostfile.parent, Path()))
    return [file for file in dict.fromkeys(files) if file.is_file()]


def _read_deepspeeds(file: Path, known: Mapping[str, str]) -> dict[str, str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"can't read {file} as UTF-8 text: {error}.") from None
    found: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, lines), start=1):
        where = f"line {number} of {file}"
        if match := _SETTING.fullmatch(line):
            found[match[1]] = _value_of(match[1], match[2], {**known, **found}, where)
        elif line and not line.startswith("#"):
            raise UsageError(f"{where} is not NAME=VALUE.")
    return found


def _value_of(name: str, text: str, known: Mapping[str, str], where: str) -> str:
    if not (parsed := _VALUE.fullmatch(text)) or _GOES_ON.search(parsed[3] or ""):
        raise UsageError(
            f"{where} needs a shell. Put single quotes around a value to keep it as it is. Or set "
            "one variable a line, with only $NAME and ${NAME}, no backslash, and quotes around "
            "the whole value or none."
        )
    literal, value, bare = parsed.groups()
    if literal is not None:
        return literal
    if value is None:
        value = ":".join(map(os.path.expanduser, bare.strip().split(":")))
    if name not in known:  # It adds to a list that is empty.
        own = rf"\$(?:{name}|\{{{name}\}})"
        value = re.sub(rf"^{own}(?:[:;, ]|$)|[:;, ]{own}(?=[:;, ]|$)", "", value)
    template = Template(value)
    for match in template.pattern.finditer(value):
        if (used := match["named"] or match["braced"]) and used not in known:
            raise UsageError(f"{where} uses ${used}, which is not set here.")
    return template.safe_substitute(known)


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

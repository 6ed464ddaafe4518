"""What should be the same on every host of a job. Whatever may be secret is given as a hash."""

from __future__ import annotations

import hashlib
import os
import platform
import sys
from functools import partial
from itertools import islice
from pathlib import Path

from meshcoord_agent.config.options import Options
from meshcoord_agent.script.arguments import by_name
from meshcoord_protocol.job import (
    ARGUMENTS_TRAIT,
    HASH_MARK,
    SCRIPT_NAME_TRAIT,
    SCRIPT_TRAIT,
    Runtime,
    Trait,
)

_PACKAGES = {
    Runtime.TORCH: ("torch",),
    Runtime.JAX: ("jax", "jaxlib", "libtpu"),
    Runtime.XLA: ("torch", "torch_xla", "libtpu"),
}
_SETTINGS = ("NCCL_", "XLA_")
_MEANT_TO_DIFFER = ("NCCL_HOSTID", "NCCL_DEBUG_FILE")
_MOST_ARGUMENTS = 128


def traits(options: Options) -> tuple[Trait, ...]:
    command, hashed = options.command, partial(_hashed, options.join.job)
    found = {
        "Python": platform.python_version(),
        ARGUMENTS_TRAIT: hashed(b"\0".join(map(os.fsencode, command.arguments))),
    }
    if (contents := command.contents()) is not None:
        found[SCRIPT_TRAIT] = hashed(contents)
    if options.join.submission:
        found[SCRIPT_NAME_TRAIT] = hashed(os.fsencode(command.module or command.file or ""))
    for package, version in _installed().items():
        if package in _PACKAGES[options.join.spec.runtime]:
            found[package] = version
        elif package.startswith("nvidia_nccl"):
            found["NCCL"] = version
    if options.inventory.driver:
        found["the GPU driver"] = options.inventory.driver
    for name, value in options.environment.items():
        if name.startswith(_SETTINGS) and name not in _MEANT_TO_DIFFER and name.isprintable():
            found[name] = hashed(os.fsencode(value))
    return tuple(Trait(name, value) for name, value in sorted(found.items()))


def arguments(options: Options) -> tuple[Trait, ...]:
    """The name of each of the script's flags, with a hash too short to give a value away."""
    values = by_name(options.command.arguments)
    return tuple(
        Trait(name, _hashed(options.join.job, os.fsencode("\0".join(words)), digits=5))
        for name, words in islice(values.items(), _MOST_ARGUMENTS)
    )


def _hashed(job: str, data: bytes, digits: int = 12) -> str:
    # With the job's name mixed in, equal values in two jobs don't show as equal.
    return HASH_MARK + hashlib.sha256(os.fsencode(job) + b"\0" + data).hexdigest()[:digits]


def _installed() -> dict[str, str]:
    """Versions from the names of .dist-info folders, which is far quicker than reading them."""
    folders = (folder for entry in reversed(sys.path) for folder in Path(entry).glob("*.dist-info"))
    parts = (folder.stem.partition("-") for folder in folders)
    return {name.lower(): version for name, _, version in parts}

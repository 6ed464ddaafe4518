"""Which runtime a script uses, as far as the imports in its source show."""

from __future__ import annotations

from meshcoord_agent.preload.command import Command
from meshcoord_agent.preload.find_module import find_module
from meshcoord_agent.preload.scan_imports import Imports, read_script
from meshcoord_protocol.job import Runtime
from meshcoord_protocol.rules.runtime_detection import FRAMEWORKS, SIGNS, runtime_of


def detect_runtime(command: Command) -> Runtime | None:
    """The script's runtime, or None if its imports don't tell."""
    if command.source is None:
        return None
    installed = {runtime for module, runtime in FRAMEWORKS.items() if find_module(module)}
    imported: set[str] = set()
    for action in read_script(command, {}, SIGNS):
        if isinstance(action, Imports) and (package := action.module.partition(".")[0]) in SIGNS:
            imported.add(package)
            if {SIGNS[each] for each in imported} >= installed:
                break
    # The import of a framework that isn't installed is behind a `try`, or never reached.
    usable = {package for package in imported if SIGNS[package] in installed}
    return runtime_of(
        usable or imported,
        f"{command.name} imports both jax and torch, so we can't tell which runs the job.\n"
        "Give --runtime jax, torch or xla.",
    )

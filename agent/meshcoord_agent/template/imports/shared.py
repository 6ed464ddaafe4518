"""The template's imports, which all of a host's workers share."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Collection
from dataclasses import replace
from typing import NoReturn

from meshcoord_agent.template.fork_safety import fork_hazard
from meshcoord_agent.template.imports import variables
from meshcoord_agent.template.imports.driver_guard import guarding_drivers
from meshcoord_agent.template.imports.hidden import HiddenModules, Mismatch, Need, Preloaded
from meshcoord_agent.template.imports.origin import OUR_PACKAGES, package_of
from meshcoord_agent.template.imports.output import Output
from meshcoord_agent.template.imports.tracing import ImportRequest, Trace
from meshcoord_agent.template.imports.variables import Reads

# Of `google`, we load only protobuf. A GOOGLE_ variable is some other library's.
_PREFIX_MEANS_NOTHING = {*OUR_PACKAGES, "google"}


class Unfit(Exception):
    """Workers can't be forked from this process. `module` is the import that made it so."""

    def __init__(self, why: str, module: str) -> None:
        self.why, self.module = why[:500], module


def preload(
    request: ImportRequest, hidden: HiddenModules, per_worker: Collection[str]
) -> list[Mismatch]:
    """Import a module under the settings that the script is expected to make, then hide it.

    It returns the earlier preloads that this one imported, and that didn't fit.
    """
    name, original = request["module"], variables.snapshot()
    if not request["is_implied"]:
        _check_foreseeable(request, Reads(packages=[name], native=[package_of(name)]))
    for earlier in request["after"]:
        importlib.import_module(earlier)
    variables.apply(request["settings"])

    trace, mismatches = Trace(name, hidden, Output(hold=False)), list[Mismatch]()
    hidden.on_mismatch = mismatches.append
    _import(name, trace, hidden)
    hidden.on_mismatch = None
    items = _split_by_package(trace, request)
    hidden.add(items, list(trace.modules))
    hidden.hide()
    variables.apply(variables.changes(variables.snapshot(), original))

    reads, sources = items[-1].reads, items[-1].sources
    _check_foreseeable(request, reads)
    if variable := reads.first_of(per_worker):
        raise Unfit(f"importing {name} reads {variable}, which differs by worker", name)
    if file := sources.shadow(request["path"], [*request["path"], *sys.path]):
        raise Unfit(f"{file} hides a module that {name} imports", name)
    if hazard := fork_hazard():
        raise Unfit(f"importing {name} {hazard}", name)
    return mismatches


def _import(name: str, trace: Trace, hidden: HiddenModules) -> None:
    # The library may catch what we raise, so the reason is kept here.
    problems: list[str] = []

    def refuse(what: str) -> NoReturn:
        problems.append(f"starts {what}")
        raise Unfit(what, name)

    try:
        with guarding_drivers(hidden, refuse), trace.watching():
            importlib.import_module(name)
    except BaseException as error:
        problems.append(f"raised {type(error).__name__}: {error}")
    if problems:
        raise Unfit(f"importing {name} {problems[0]}", name)


def _check_foreseeable(request: ImportRequest, reads: Reads) -> None:
    if variable := reads.first_of(request["uncertain"]):
        why = f"the script may set {variable} at run time, before that import"
        raise Unfit(why, request["module"])


def _split_by_package(trace: Trace, request: ImportRequest) -> list[Preloaded]:
    """An item for each package that came with the module, and last the module's own.

    A script that imports tqdm hasn't imported torch, though torch brought it in.
    """
    own, is_implied = package_of(request["module"]), request["is_implied"]
    packages = set(map(package_of, trace.modules))
    by_prefix = packages - {own, *_PREFIX_MEANS_NOTHING} if is_implied else packages | {own}
    # A package may load compiled code with ctypes, which leaves no module.
    native = set() if is_implied else {own, *trace.native_packages()}
    whole = trace.item(Reads(trace.read_by_anyone(), by_prefix, native), is_implied)
    pieces = []
    for package in sorted(packages - {own}):
        modules = {n: whole.modules.pop(n) for n in trace.modules if package_of(n) == package}
        bindings = [b for b in whole.bindings if _package_of_namespace(b.namespace) == package]
        origins = {name: at for name, at in whole.sources.origins.items() if name == package}
        pieces.append(
            Preloaded(
                name=package,
                wanted=whole.name,
                is_optional=is_implied,
                modules=modules,
                needs=[need for need in whole.needs if package_of(need.item.name) == package],
                environment=whole.environment,
                reads=Reads(trace.read_by[package], by_prefix & {package}, native & {package}),
                sources=replace(whole.sources, origins=origins, code={}),
                bindings=bindings,
            )
        )
    whole.needs += (Need(piece, {}) for piece in pieces)
    return [*pieces, whole]


def _package_of_namespace(namespace: dict[str, object]) -> str:
    return package_of(str(namespace.get("__name__")))

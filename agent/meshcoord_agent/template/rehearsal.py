"""A trial of the script's imports, in a child of the template that is then thrown away.

A library may set a variable as it is imported, and only then import the framework. If a worker
were the first to find that out, it would have to run the top of the script again.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from collections.abc import Iterable, Sequence
from typing import NoReturn

from meshcoord_agent.template import channel, linux
from meshcoord_agent.template.imports.ahead import ImportsAhead
from meshcoord_agent.template.imports.audit import remove_all
from meshcoord_agent.template.imports.hidden import HiddenModules, Mismatch, Preloaded
from meshcoord_agent.template.imports.tracing import ImportRequest
from meshcoord_agent.template.messages import Corrections, NeedsCorrections
from meshcoord_agent.template.standby import no_terminal

_MOST_SECONDS = 60


def corrections_for(mismatches: Iterable[Mismatch]) -> Corrections:
    found: Corrections = {}
    for mismatch in mismatches:
        if mismatch.set_by_imports:
            found.setdefault(mismatch.item.wanted, {}).update(mismatch.set_by_imports)
    return found


def rehearse(
    requests: Sequence[ImportRequest], until: Sequence[str], hidden: HiddenModules
) -> Corrections:
    """Try the imports in a child. It ends early once the modules in `until` have been imported."""
    template = os.getpid()
    ours, theirs = channel.pair()
    with ours, theirs:
        if (child := os.fork()) == 0:
            linux.die_with(template)
            _run(requests, until, hidden, theirs)
        os.waitpid(child, 0)
        channel.send(theirs, NeedsCorrections({}))  # For if it has died without an answer.
        answer, _ = channel.receive(ours)
    assert isinstance(answer, NeedsCorrections)
    return answer.corrections


def _run(
    requests: Sequence[ImportRequest],
    until: Sequence[str],
    hidden: HiddenModules,
    template: socket.socket,
) -> NoReturn:
    mismatches: list[Mismatch] = []

    def finish(why: str = "") -> NoReturn:
        with contextlib.suppress(BaseException):
            hidden.check_hidden()
            channel.send(template, NeedsCorrections(corrections_for(mismatches)))
            remove_all(imports.temporary_files)
        os._exit(0)

    def finish_if_done(item: Preloaded) -> None:
        if until and all(name in sys.modules for name in until):
            finish()

    signal.alarm(_MOST_SECONDS)
    hidden.on_mismatch = mismatches.append
    hidden.on_reveal.append(finish_if_done)
    imports = ImportsAhead(hidden, refuse=finish)
    try:
        with no_terminal():
            for request in requests:
                imports.load(request)
    finally:
        finish()

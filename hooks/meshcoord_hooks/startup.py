"""How our hooks get into a Python: as it starts, from the template, or at last from `init()`."""

import faulthandler
import os

from meshcoord_hooks import ending, features, link, monitor, table
from meshcoord_hooks.link import IS_JAX_JOB, KEEPS_EXECUTABLES, NO_MONITOR, SNAPSHOTS
from meshcoord_hooks.patches import Patcher

_patcher = Patcher()
_is_installed = False


def install() -> None:
    """Call it before any library is imported. Nothing is reported until `connect`."""
    global _is_installed
    _is_installed = True
    features.has_agent = True
    _patcher.add(table.EVERY_WORKER)
    _patcher.add([] if NO_MONITOR in os.environ else table.MONITORING)
    _patcher.add(table.JAX_JOB if IS_JAX_JOB in os.environ else [])
    _patcher.add(table.JAX_RESTARTS if KEEPS_EXECUTABLES in os.environ else [])
    _patcher.add(table.LIBRARY_LOOPS if SNAPSHOTS in os.environ else table.LIBRARY_STARTS)


def connect() -> None:
    """Report on this process, and on none that it forks."""
    if not link.news.open("news"):
        return
    for name, why in features.off.items():
        link.news.send(off=name, why=why)
    if link.stack.open("stack"):
        # Reading the frames of a thread that is running could crash us. The signalled one is still.
        faulthandler.register(link.STACK_SIGNAL, link.stack.fd, all_threads=False)
    if _is_installed and NO_MONITOR not in os.environ:
        monitor.connect()


def in_new_python() -> None:
    install()
    connect()
    ending.watch_sys_exit()


def in_session(is_jax: bool) -> None:
    """Add what a session needs, under another launcher or a wrapper that has left our hooks out."""
    ending.has_peers = True
    if not _is_installed and link.find_agent() and link.news.fd < 0:
        features.has_agent = True
        features.MONITOR.turn_off("a wrapper has replaced PYTHONPATH")
        connect()
    if not _is_installed and (is_jax or link.find_agent()):
        _patcher.add(table.SESSIONS)
        ending.watch_sys_exit()
    _patcher.add(table.JAX_JOB if is_jax else [])

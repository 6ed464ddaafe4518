"""All our hooks in a worker's Python, whether that is forked from the template or new."""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING or __package__:
    from meshcoord_agent.site import (
        meshcoord_exit,
        meshcoord_gloo,
        meshcoord_imports,
        meshcoord_jax,
        meshcoord_loaders,
        meshcoord_monitor,
        meshcoord_phases,
        meshcoord_recorder,
        meshcoord_sigterm,
        meshcoord_stacks,
        meshcoord_steps,
        meshcoord_teardown,
    )
else:  # Behind a wrapper, this folder may be all that the Python has of ours.
    import meshcoord_exit
    import meshcoord_gloo
    import meshcoord_imports
    import meshcoord_jax
    import meshcoord_loaders
    import meshcoord_monitor
    import meshcoord_phases
    import meshcoord_recorder
    import meshcoord_sigterm
    import meshcoord_stacks
    import meshcoord_steps
    import meshcoord_teardown
if TYPE_CHECKING:
    from typing import Any


class Hooks:
    """Make it before any library is imported. It reports nothing until it is connected."""

    def __init__(self) -> None:
        self.exit = meshcoord_exit.ExitWatch()
        self._monitors = "MESHCOORD_AGENT_NO_MONITOR" not in os.environ
        self._recorder = meshcoord_recorder.Recorder()
        self._phases = meshcoord_phases.Phases(self._recorder, meshcoord_steps.so_far)
        self._jitted = meshcoord_jax.JittedCalls(meshcoord_steps.count)
        self._monitor = meshcoord_monitor.Monitor(
            self._recorder, self._phases, self._jitted, meshcoord_steps.so_far
        )
        after_import = {
            meshcoord_steps.MODULE: meshcoord_steps.register,
            meshcoord_teardown.MODULE: self._after_c10d,
            meshcoord_jax.MODULE: self._after_jax,
            meshcoord_exit.CHECKPOINT_ERRORS: meshcoord_exit.keep_root_causes,
        }
        if self._monitors:
            after_import.update(self._phases.hooks())
        sys.meta_path.insert(0, meshcoord_imports.AfterImport(after_import))

    def connect(self) -> None:
        if (fd := meshcoord_stacks.dial()) is None:
            return
        agent, (socket_name, local_rank) = (
            meshcoord_sigterm.Notifier(fd),
            meshcoord_stacks.address(),
        )
        meshcoord_stacks.offer(fd)
        agent.send(f"{local_rank}\n".encode())
        meshcoord_sigterm.watch(agent)
        meshcoord_loaders.protect()
        meshcoord_steps.report_to(socket_name, local_rank)
        self.exit.report_to(agent)
        # Dialled now, since a socket that appears later is taken for a connection to a peer.
        if self._monitors and (fd := meshcoord_stacks.dial()) is not None:
            self._monitor.connect(meshcoord_sigterm.Notifier(fd), local_rank)

    def _after_c10d(self, c10d: "dict[str, Any]") -> None:
        set_world = c10d["_update_default_pg"]

        def note_world(world: object) -> None:
            self.exit.has_peers = True
            set_world(world)
            if self._monitors:
                meshcoord_steps.map_memory()
                self._recorder.on_world(c10d, world)
                self._phases.on_world(world)

        c10d["_update_default_pg"] = note_world
        meshcoord_teardown.wrap(c10d, self.exit)
        if self._monitors:
            self._phases.wrap_collectives(c10d)
            self._monitor.on_framework()
        meshcoord_gloo.wrap(c10d)

    def _after_jax(self, api: "dict[str, Any]") -> None:
        meshcoord_jax.warn_if_unexpected()
        if self._monitors:
            self._jitted.register(api)
            self._monitor.on_framework()

"""`init()`, and the Session that it returns."""

from __future__ import annotations

import contextlib
import math
import os
import time
from types import TracebackType
from typing import TYPE_CHECKING, Any

from meshcoord.agent_link import AgentLink
from meshcoord.place import Place, find_place
from meshcoord_protocol.errors import BarrierTimeout, Unavailable, UsageError
from meshcoord_protocol.job import BarrierFailure, Report
from meshcoord_protocol.limits import check_name
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.worker import EnterBarrier, Raised

if TYPE_CHECKING:
    from meshcoord.runtimes.torch import TorchWorld

_BARRIER_SECONDS = 1800.0

_current: Session | None = None


def init(
    *,
    runtime: str | None = None,
    mode: str | None = None,
    mesh: str | None = None,
    backend: str | None = None,
    timeout: float | None = None,
    groups: bool = True,
) -> Session:
    """Select this worker's device, start the runtime, and make and prove the mesh's groups.

    A second call returns the same session, until that is closed.

    Args:
        runtime: Fail unless the job has this runtime.
        mode: Fail unless the job has this mode.
        mesh: Axes such as "dp=-1,tp=4", for a job that was given no --mesh.
        backend: The torch backend. By default, NCCL on a GPU and Gloo otherwise.
        timeout: Seconds that a collective or a barrier may wait.
        groups: If false, touch no runtime. Ranks, coords and barrier() still work.
    """
    global _current
    started = time.monotonic()
    timeout = _checked_seconds(timeout)
    if mesh is not None and not isinstance(mesh, str):
        raise UsageError(f"mesh={mesh!r} must be text, such as 'dp=-1,tp=4'.")
    agent = AgentLink.find()
    place = _current._place if _current else find_place(agent, mesh)
    for name, asked, actual in (("runtime", runtime, place.runtime), ("mode", mode, place.mode)):
        if asked not in (None, actual):
            raise UsageError(f"init({name}={asked!r}), but this job's {name} is {actual}.")
    if _current:
        if mesh is not None and Mesh.parse(mesh).resolve(place.world_size) != place.mesh:
            raise UsageError(f"init(mesh={mesh!r}), but the open session has mesh {place.mesh}.")
        return _current

    world = _start_world(place, backend, timeout) if groups else None
    _current = Session(place, agent, world, timeout, time.monotonic() - started)
    return _current


class Session:
    """One worker's part in a job. Get it from `init()`."""

    def __init__(
        self,
        place: Place,
        agent: AgentLink | None,
        world: TorchWorld | None,
        timeout: float | None,
        init_seconds: float,
    ) -> None:
        self.rank = place.rank
        self.world_size = place.world_size
        self.local_rank = place.local_rank
        self.host_rank = place.host_rank
        self.generation = place.generation
        self.mode: str = place.mode.value
        self.coords = place.mesh.coords(place.rank)

        self._place = place
        self._agent = agent
        self._world = world
        self._timeout = timeout or _BARRIER_SECONDS
        self._init_seconds = init_seconds
        self._pid = os.getpid()
        self._closed = False
        self._report()

    def __repr__(self) -> str:
        coords = ",".join(f"{axis}={position}" for axis, position in self.coords.items())
        return f"<Session rank {self.rank} of {self.world_size} at {coords}>"

    @property
    def device(self) -> Any:
        """This worker's device, as the runtime's own object."""
        return self._runtime("device").device

    @property
    def devices(self) -> list[Any]:
        """All the devices that this worker owns."""
        return [self._runtime("devices").device]

    @property
    def mesh(self) -> Any:
        """The job's mesh, as the runtime's own object."""
        return self._runtime("mesh").mesh

    def group(self, *axes: str) -> Any:
        """The process group of the ranks that differ from this one only along these axes.

        A group of several axes is made at the first call, which every rank must make.
        """
        self._check_open("group()")
        if not axes or not all(isinstance(axis, str) for axis in axes):
            raise UsageError(
                f"group() takes the names of one or more axes of mesh {self._place.mesh}."
            )
        world = self._runtime("group()")
        known = len(world.reports)
        group = world.group(axes)
        if len(world.reports) > known:
            self._report()
        return group

    def barrier(self, name: str = "barrier", timeout: float | None = None) -> None:
        """Wait until every rank has reached the barrier of this name.

        It goes through the coordinator and uses no device. If it isn't passed within `timeout`
        seconds, or never can be, every waiting rank gets a BarrierTimeout that names the others.
        """
        self._check_open("barrier()")
        if not isinstance(name, str):
            raise UsageError(f"a barrier's name must be text, not {name!r}.")
        check_name("the barrier's name", name)
        seconds = _checked_seconds(timeout) or self._timeout
        if self._agent:
            reply = self._agent.ask(EnterBarrier(name, seconds))
            if isinstance(reply, BarrierFailure):
                raise BarrierTimeout(reply.message, reply.missing)
        elif self.world_size > 1:
            raise UsageError("barrier() needs a coordinator. Start the script with meshrun.")

    def close(self) -> None:
        """Destroy the groups that `init()` made. It does nothing a second time, or in a fork."""
        global _current
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        _current = None
        if self._world:
            self._world.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # Teardown makes our peers fail too, and they would be heard of first.
        if self._agent and os.getpid() == self._pid and (raised := Raised.of(error)):
            with contextlib.suppress(Unavailable):
                self._agent.ask(raised)
        self.close()

    def _runtime(self, wanted: str) -> TorchWorld:
        if self._world is None:
            raise UsageError(f"session.{wanted} isn't available after init(groups=False).")
        return self._world

    def _check_open(self, call: str) -> None:
        if self._closed:
            raise UsageError(f"{call} was called on a closed session. Call init() again.")

    def _report(self) -> None:
        if self._agent:
            backend, groups = (
                (self._world.backend, self._world.reports) if self._world else ("", [])
            )
            self._agent.ask(
                Report(
                    self._place.runtime,
                    backend,
                    self._init_seconds,
                    tuple(groups),
                    self._place.mesh,
                )
            )


def _start_world(place: Place, backend: str | None, timeout: float | None) -> TorchWorld:
    try:
        from meshcoord.runtimes.torch import TorchWorld
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise UsageError("init() needs PyTorch: pip install torch") from None
    return TorchWorld(place, backend, timeout)


def _checked_seconds(timeout: Any) -> float | None:
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if seconds is None:
        return None
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise UsageError(f"timeout={timeout!r} must be a number of seconds above 0.")
    return float(seconds)

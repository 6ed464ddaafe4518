"""`init()`, and the Session that it returns."""

from __future__ import annotations

import contextlib
import operator
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from meshcoord._agent_link import AgentLink
from meshcoord._agreement.agreement import Agreement, no_coordinator
from meshcoord._agreement.sharding_pins import pin
from meshcoord._group_options import GroupOptions, Switch, for_job, seconds
from meshcoord._identity import WorkerIdentity, find_identity
from meshcoord._runtimes.interface import RuntimeAdapter, start_runtime
from meshcoord._stepping import Stepper
from meshcoord_hooks import startup
from meshcoord_hooks.errors import exit_code_for
from meshcoord_protocol.errors import BarrierTimeout, UsageError
from meshcoord_protocol.job import Layout, Mode, Report, Runtime
from meshcoord_protocol.limits import check_name
from meshcoord_protocol.mesh import Mesh
from meshcoord_protocol.rules.compatibility import check_mode, mode_change

if TYPE_CHECKING:
    from meshcoord._snapshots.snapshot import Snapshot
    from meshcoord._snapshots.snapshots import Snapshots

T = TypeVar("T")

_BARRIER_SECONDS = 1800.0
# How long restart() waits for the other ranks to call it too.
_RESTART_SECONDS = 10.0
_MOST_REPORTED_GROUPS = 64

_current: Session | None = None


def init(
    *,
    runtime: str | None = None,
    mode: str | None = None,
    mesh: str | None = None,
    eager: Switch = None,
    split: Switch = None,
    backend: str | None = None,
    timeout: float | None = None,
    groups: bool = True,
) -> Session:
    """Select this worker's devices, start the runtime, and make and prove the mesh's groups.

    A second call returns the same session, until that is closed.

    Args:
        runtime: "torch", "jax" or "xla". Under meshrun, fail unless the job has it.
        mode: "per-device" or "spmd". Under meshrun, fail unless the job has it.
        mesh: Axes such as "dp=-1,tp=4", for a job that was given no --mesh.
        eager: Whether groups connect now or at first use. A bool, or a dict by axis.
        split: Whether groups are split from the world. A bool, or a dict by axis.
        backend: The torch backend. By default, NCCL on a GPU and Gloo otherwise.
        timeout: Seconds that a collective or a barrier may wait.
        groups: If false, touch no runtime. Ranks, coords and barrier() still work.
    """
    global _current
    started = time.monotonic()
    layout = Layout.parse(mode, mesh)
    wanted = None if runtime is None else Runtime.parse(runtime)
    asked = GroupOptions(eager, split, backend, seconds(timeout))
    agent = AgentLink.find()
    identity = (
        _current._identity if _current else find_identity(agent, layout.mesh, wanted, layout.mode)
    )
    if wanted not in (None, identity.runtime):
        hint = f" Give meshrun --runtime {wanted}." if agent else ""
        raise UsageError(f"init(runtime='{wanted}'), but this job's is {identity.runtime}.{hint}")
    if identity.runtime is Runtime.TORCH and layout.mode is Mode.SPMD:
        raise UsageError("init(mode='spmd'), but torch only has mode per-device.")
    if layout.mode and layout.mode is not identity.mode:
        raise UsageError(mode_change(identity.mode, layout.mode))
    if _current:
        _current._check_is_as_asked(layout.mesh, asked)
        return _current

    startup.in_session(is_jax=False)
    options = for_job(asked, identity.spec, identity.mesh)
    agreement = Agreement(
        agent, identity.rank, identity.world_size, options.timeout or _BARRIER_SECONDS
    )
    if groups:
        _check_all_alike("init()", identity, agreement, identity.mesh, options)
    adapter = start_runtime(identity, options) if groups else None
    _current = Session(identity, agent, agreement, adapter, options, time.monotonic() - started)
    return _current


def _check_all_alike(
    call: str, identity: WorkerIdentity, agreement: Agreement, mesh: Mesh, options: GroupOptions
) -> None:
    """torch's ranks compare their calls in its store. The other runtimes have only us."""
    if identity.runtime is not Runtime.TORCH and identity.assignment and identity.world_size > 1:
        agreement.agree(
            call, {"mesh": str(mesh), "eager": [options.is_eager([a]) for a in mesh.names]}
        )


def report_without_groups(agent: AgentLink, identity: WorkerIdentity) -> None:
    """Tell the agent that we will make steps, unless a session has told it more."""
    if not _current:
        agent.ask(Report(identity.runtime, "", 0.0, (), identity.mesh, tuple(identity.positions)))


def takes_snapshots() -> bool:
    """Whether the script has called `snapshot()` or `restore()`."""
    return bool(_current and _current._snapshots)


class Session:
    """One worker's part in a job. Get it from `init()`."""

    def __init__(
        self,
        identity: WorkerIdentity,
        agent: AgentLink | None,
        agreement: Agreement,
        adapter: RuntimeAdapter | None,
        options: GroupOptions,
        init_seconds: float,
    ) -> None:
        self._identity = identity
        self._agent = agent
        self._adapter = adapter
        self._options = options
        self._init_seconds = init_seconds
        self._agreement = agreement
        self._stepper = Stepper(agent, identity.world_size)
        self._snapshots: Snapshots | None = None
        self._pid = os.getpid()
        self._closed = False
        devices = identity.assignment.mesh.size if identity.assignment else identity.world_size
        self._axes = adapter.axes if adapter else identity.mesh.resolve(devices)
        self._positions = adapter.positions if adapter else identity.positions

        self.rank = identity.rank
        self.world_size = identity.world_size
        self.local_rank = identity.local_rank or 0
        self.host_rank = identity.host_rank
        self.generation = identity.generation
        self.mode: str = identity.mode.value
        self.coords = self._axes.coords(self._positions[0])
        self._report()

    def __repr__(self) -> str:
        coords = ",".join(f"{axis}={position}" for axis, position in self.coords.items())
        return f"<Session rank {self.rank} of {self.world_size} at {coords}>"

    @property
    def device(self) -> Any:
        """This worker's first device, as the runtime's own object."""
        return self._runtime("device").devices[0]

    @property
    def devices(self) -> list[Any]:
        """All the devices that this worker owns."""
        return list(self._runtime("devices").devices)

    @property
    def mesh(self) -> Any:
        """The job's mesh, as the runtime's own object."""
        return self._runtime("mesh").mesh

    def group(self, *axes: str) -> Any:
        """The process group of the ranks that differ from this one only along these axes.

        A group of several axes is made at the first call, which every rank should make.
        """
        if not axes or not all(isinstance(axis, str) for axis in axes):
            raise UsageError(f"group() takes the names of one or more axes of mesh {self._axes}.")
        with self._making_groups("group()") as adapter:
            return adapter.group(axes)

    def new_group(
        self,
        ranks: Iterable[int],
        *,
        eager: bool | None = None,
        split: bool | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """A process group of these ranks, in ascending order; None for a rank that isn't one.

        For a split, every rank must call this. Otherwise only the members need to.
        """
        members = self._checked_ranks(ranks)
        options = GroupOptions(eager, split, backend, seconds(timeout)).within(self._options)
        with self._making_groups("new_group()") as adapter:
            return adapter.new_group(members, options.check(None))

    def new_mesh(
        self,
        mesh: str,
        *,
        eager: Switch = None,
        split: Switch = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Another view of the same devices, such as "edp=-1,ep=8". Every rank must call this."""
        axes = Mesh.parse(mesh).resolve(self._axes.size)
        options = GroupOptions(eager, split, backend, seconds(timeout)).within(self._options)
        with self._making_groups("new_mesh()") as adapter:
            _check_all_alike(
                "new_mesh()", self._identity, self._agreement, axes, options.check(axes)
            )
            return adapter.new_mesh(axes, options)

    def step(self, step: int | None = None) -> None:
        """Call this once in each step, as often on every rank. `step` is only for show.

        It marks progress for --hang-timeout, and it is the only place where `should_stop` changes.
        From the first call on, SIGTERM asks for a stop, and doesn't end the process.
        """
        self._stepper.step(step)

    @property
    def should_stop(self) -> bool:
        """Whether to save and exit. It turns true at the same step on every rank."""
        if (should_stop := self._stepper.should_stop) and self._snapshots:
            self._snapshots.finish()  # The latest is the last, and so mustn't be left out.
        return should_stop

    def barrier(self, name: str = "barrier", timeout: float | None = None) -> None:
        """Wait until every rank has reached the barrier of this name.

        It goes through the coordinator and uses no device. If it isn't passed within `timeout`
        seconds, or never can be, every waiting rank gets a BarrierTimeout that names the others.
        """
        self._check_name("barrier()", name)
        with (
            self._adapter.waiting_for_all(f"barrier({name!r})")
            if self._adapter
            else contextlib.nullcontext()
        ):
            self._agreement.barrier(name, seconds(timeout))

    def agree(self, name: str, value: Any) -> None:
        """Raise Disagreement on every rank, unless all have an equal value.

        The order of dicts and sets doesn't matter. Only hashes and key names leave the process.
        """
        self._check_name("agree()", name)
        self._agreement.agree(name, value)

    def decide(self, name: str, pick: Callable[[], Any]) -> Any:
        """The run's one value of this name, on every rank and in every later generation.

        The first time, every rank must call this, and rank 0 calls `pick`, which returns JSON.
        """
        self._check_name("decide()", name)
        if not callable(pick):
            raise UsageError(f"decide() takes a function that makes the value, not {pick!r}.")
        return self._agreement.decide(name, pick)

    def pin_sharding(
        self, state: T, path: str | os.PathLike[str] | None = None, *, name: str = "state"
    ) -> T:
        """Give a model's or pytree's tensors the shardings that they had when first pinned.

        Every rank must call this. A tensor with no pin has its sharding on rank 0 recorded, if it
        has one yet. Pins last for the run, and with `path` beyond it. `name` keeps trees apart.
        """
        self._check_name("pin_sharding()", name)
        shardings = self._runtime("pin_sharding()").shardings
        key = f"{name}, mesh {self._axes}, {self.mode}"
        pinned: T = pin(
            state, shardings, self._agreement, key, None if path is None else Path(path)
        )
        return pinned

    def snapshot(self, step: int, state: Any, *, wait: bool = True) -> None:
        """Keep the state in the agent's memory, where it outlives this worker and this host.

        Every rank must call this at the same steps. `state` is a dict of models, optimizers and
        other objects with a state dict, tensors and plain data, or a JAX pytree. Once this returns,
        the script may change it. It does nothing for the latest step again, or with no agent.

        With `wait=False`, the script promises that parameters and optimizer state change only in
        `optimizer.step()`. torch's are then copied while it goes on, and that step waits for them.
        """
        if snapshots := self._snapshots_for("snapshot()"):
            # The last before a stop mustn't be left out.
            snapshots.take(step, state, wait=wait or self._stepper.is_stopping)

    def restore(self, state: Any, *, newer_than: int | None = None) -> Snapshot | None:
        """Load the job's newest whole snapshot, in this generation's sharding.

        Every rank must call this, and all get the same step. If all get None, nothing has changed.
        torch's objects are restored in place; for JAX, use the result's `state`. It raises
        SnapshotMismatch if the snapshot doesn't fit `state`. With `newer_than`, the step of the
        script's own checkpoint, only a snapshot of a later step is loaded.
        """
        snapshots = self._snapshots_for("restore()")
        return snapshots.restore(state, newer_than) if snapshots else None

    def restart(self, *, mode: str | None = None, mesh: str | None = None) -> NoReturn:
        """End this generation and start the next, perhaps in another mode or mesh.

        It spends none of --max-restarts. It raises SystemExit, so `finally` blocks and exit
        handlers run. If some rank hasn't called it within ten seconds, all are stopped instead.
        """
        agent, identity = self._need_agent("restart()"), self._identity
        assert identity.spec
        assert identity.assignment
        layout = Layout.parse(mode, mesh)
        if layout.mode:
            check_mode(
                identity.spec, layout.mode, self._axes.size, identity.assignment.not_per_device
            )
        if layout.mesh:
            layout.mesh.resolve(self._axes.size)
        if self._snapshots:
            self._snapshots.finish()
        agreement = Agreement(agent, self.rank, self.world_size, _RESTART_SECONDS)
        try:
            with self._stepper.leaving():
                agreement.agree("restart()", layout)
        except BarrierTimeout:
            self._stepper.give_sigterm_back()
            agent.ask(layout)
            # JAX would hold an orderly exit for peers that have been signalled, so go as they do.
            os.kill(self._pid, signal.SIGTERM)
        else:
            agent.ask(layout)
        sys.exit(0)

    def close(self) -> None:
        """Destroy the groups that we made. It does nothing a second time, or in a fork.

        While an exception is being raised or handled, it doesn't wait for other ranks. The groups'
        connections then stay open until the next `init()`, or the end of the process.
        """
        self._close(sys.exc_info()[1])

    def _close(self, error: BaseException | None) -> None:
        global _current
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        _current = None
        self._stepper.close()
        if self._snapshots:
            self._snapshots.close(has_failed=bool(exit_code_for(error)))
        if self._adapter:
            self._adapter.close(may_wait=not exit_code_for(error))

    def __enter__(self) -> Session:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(error)

    @contextlib.contextmanager
    def _making_groups(self, call: str) -> Iterator[RuntimeAdapter]:
        self._check_open(call)
        adapter = self._runtime(call)
        known = len(adapter.reports)
        yield adapter
        if known < min(len(adapter.reports), _MOST_REPORTED_GROUPS):
            self._report()

    def _check_is_as_asked(self, mesh: Mesh | None, asked: GroupOptions) -> None:
        if mesh and mesh.resolve(self._axes.size) != self._axes:
            raise UsageError(f"init(mesh='{mesh}'), but the open session has {self._axes}.")
        defaults = {
            "eager": True,
            "split": True,
            "backend": self._adapter and self._adapter.backend,
        }
        for name, value in vars(asked).items():
            given = getattr(self._options, name)
            if value not in (None, defaults.get(name) if given is None else given):
                raise UsageError(
                    f"init({name}={value!r}), but the open session was made otherwise."
                )

    def _runtime(self, wanted: str) -> RuntimeAdapter:
        if self._adapter is None:
            raise UsageError(f"session.{wanted} isn't available after init(groups=False).")
        return self._adapter

    def _snapshots_for(self, call: str) -> Snapshots | None:
        self._check_open(call)
        if self._agent and not self._snapshots:
            from meshcoord._snapshots.snapshots import Snapshots

            self._snapshots = Snapshots(
                self._agent, self._identity, self._agreement, self._axes, self.coords
            )
        return self._snapshots

    def _need_agent(self, call: str) -> AgentLink:
        if self._agent is None:
            raise no_coordinator(call)
        return self._agent

    def _check_open(self, call: str) -> None:
        if self._closed:
            raise UsageError(f"{call} was called on a closed session. Call init() again.")

    def _check_name(self, call: str, name: str) -> None:
        self._check_open(call)
        if not isinstance(name, str):
            raise UsageError(f"{call} takes a name as text, not {name!r}.")
        check_name(f"the name for {call}", name)

    def _checked_ranks(self, ranks: Iterable[int]) -> list[int]:
        with contextlib.suppress(TypeError):
            ranks = members = sorted(map(operator.index, ranks))
            if members and members == sorted(set(members) & set(range(self.world_size))):
                return members
        raise UsageError(
            f"new_group({ranks!r}) needs one or more different ranks, "
            f"each from 0 to {self.world_size - 1}."
        )

    def _report(self) -> None:
        if self._agent:
            adapter = self._adapter
            report = Report(
                runtime=self._identity.runtime,
                backend=adapter.backend if adapter else "",
                seconds=self._init_seconds,
                groups=tuple(adapter.reports[:_MOST_REPORTED_GROUPS]) if adapter else (),
                mesh=self._axes,
                positions=tuple(self._positions),
            )
            self._agent.ask(report)

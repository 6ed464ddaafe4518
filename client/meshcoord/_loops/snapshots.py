"""The snapshots of one call of `train()` or `fit()`. The adapters say what to keep, and when."""

from __future__ import annotations

import contextlib
import enum
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from meshcoord import _session
from meshcoord._agent_link import AgentLink
from meshcoord._agreement.agreement import Agreement
from meshcoord._identity import find_identity
from meshcoord._loops import calls
from meshcoord._loops.call_identity import Call, identify_call
from meshcoord._loops.interval import Interval
from meshcoord._loops.overrides import Unsupported
from meshcoord._snapshots.errors import Unrestorable
from meshcoord._snapshots.flattening import Survey
from meshcoord._snapshots.places import Place
from meshcoord._snapshots.restoring import STATE
from meshcoord._snapshots.snapshots import Snapshots, print_warning
from meshcoord._snapshots.values import generators
from meshcoord_hooks.features import raise_if_from_handler
from meshcoord_protocol.errors import BarrierTimeout, Error, SnapshotMismatch, Unavailable

_BARRIER_SECONDS = 1800.0
# A library's own resume isn't exact, so a checkpoint must be newer than this to win.
_STEPS_WORTH_REPEATING = 2
_LOOP, _ENDS = "loop", "earlier calls"


class Start(enum.Enum):
    AS_THE_LIBRARY_WOULD = enum.auto()
    FROM_SNAPSHOT = enum.auto()
    # The state is that with which this call has ended before.
    AT_THE_END = enum.auto()


class LoopSnapshots:
    """Every rank must make the same calls. If one has trouble, all stop taking snapshots."""

    def __init__(self) -> None:
        agent = AgentLink.find()
        assert agent
        identity = find_identity(agent, is_init=False)
        assert identity.spec
        self.rank, self.world_size = identity.rank, identity.world_size
        self.layout = str(identity.mesh)
        self.is_on = True
        # The objects to keep. An adapter may replace them between two restores.
        self.objects: dict[str, Any] = {}
        self._state = {_LOOP: self.objects, _ENDS: calls.books}
        self._every = identity.spec.snapshot_every or 0
        agreement = Agreement(agent, self.rank, self.world_size, _BARRIER_SECONDS)
        coords = identity.mesh.coords(identity.positions[0])
        self._snapshots = Snapshots(agent, identity, agreement, identity.mesh, coords, self._warn)
        self._trouble, self._call = "", Call("", "")
        self._said: set[str] = set()
        self._label: dict[str, Any] = {}
        self._start = Start.AS_THE_LIBRARY_WOULD
        # A later call's snapshot awaits the script, and must not be replaced.
        self._is_catching_up = False
        # It is the first call of any of this worker's processes.
        self._is_first = False
        # As the snapshots show, which are offered newest first.
        self._has_any_ended = False
        self._step = self._oldest = 0

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An error in here never reaches the script. All ranks hear of it at the next check."""
        try:
            yield
        except Exception as error:
            raise_if_from_handler(error)
            is_ours = isinstance(error, Unsupported | Error)
            why = str(error) if is_ours else f"it met {type(error).__name__}: {error}"
            self._trouble = self._trouble or why

    def identify(self, numbers: Any, names: Any, model: Any, optimizers: Any) -> None:
        """Both are the call's settings. Its `names`, such as folders, may have the time in them."""
        shapes = [tuple(each.shape) for each in model.parameters()]
        rates = [[v for v in each.defaults.values() if type(v) is float] for each in optimizers]
        self._call = identify_call([numbers, shapes, rates], names, calls.ends)

    def begin(self, step: int, is_finished: bool = False) -> Start:
        """Restore what there is. `step` is that of the checkpoint which the library has loaded."""
        with self.guard(), generators.undisturbed():
            Survey(self._state).add(Place(STATE), self._state)
        self._step, self._oldest = step, step if is_finished else step - _STEPS_WORTH_REPEATING
        if self._compare(0) is not None:
            self._restore(is_as_made=not step)
        self._interval = Interval(self._every, self._step, time.monotonic())
        if not self._is_first and self._start is Start.AS_THE_LIBRARY_WOULD:
            # Or a failure in this call's first steps would go back into the call before.
            self._step, self._interval.next_check = -1, 0
        return self._start

    def restore_again(self) -> None:
        """Undo what the library's hooks have done to the state since `begin`."""
        restored = self._step, self._label

        def choose(*its: Any) -> None:
            if its != restored:
                raise Unrestorable("another has been restored")

        if not self._snapshots.restore(self._state, choose=choose):
            raise Unavailable(f"the snapshot of step {self._step} was lost while being restored")

    def before_step(self, done: int, is_stopping: bool) -> None:
        """Call it when all that belongs to step `done` is over, and the next has yet to fetch."""
        if not self.is_on or self._is_catching_up or done == self._step:
            return
        if done < self._interval.next_check and not is_stopping:
            return
        began, self._step = time.monotonic(), done
        later = self._snapshots.seconds_after_return
        wait = self._compare(0 if is_stopping else self._interval.wait(done, began, later))
        if wait:
            self._interval.on_waiting(done, wait, time.monotonic())
        elif self.is_on:
            self._take(done, has_ended=False, wait=is_stopping)
            self._interval.on_taken(done, began, time.monotonic())

    def end(self, step: int) -> None:
        """Call it after the last step and epoch, before the library's closing work."""
        if self.is_on and not self._is_catching_up and self._compare(0) is not None:
            self._take(step, has_ended=True, wait=True)
            with self.guard():
                if self._call.name:
                    calls.keep_end(self._call.name, self.objects)
        self.is_on = False

    def close(self) -> None:
        with self.guard():
            self._snapshots.close(has_failed=True)  # Otherwise the last one has been waited for.

    def tell(self, message: str) -> None:
        if not self.rank:
            self._warn(message)

    def tell_of_unused(self, methods: list[str]) -> None:
        """These methods of the script's would have loaded something from a checkpoint."""
        if methods:
            self.tell(
                f"a snapshot is restored without {', '.join(methods)}. The objects' attributes are "
                "as they were, but whatever else that would load is not."
            )

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            print_warning(message)

    def _restore(self, is_as_made: bool) -> None:
        try:
            kept = self._snapshots.restore(self._state, None, self._choose, is_as_made)
        except SnapshotMismatch as error:
            kept = None
            self.tell(f"--snapshots starts afresh, since {str(error).splitlines()[0]}")
        except (BarrierTimeout, Unavailable) as error:
            kept, self._trouble = None, str(error)
        self._is_first = self._snapshots.attempts == 1
        if not kept:
            return
        if self._call.name not in self._label["before"]:
            self._start = Start.AT_THE_END if self._label["has_ended"] else Start.FROM_SNAPSHOT
            self._step = kept.step
            return
        self._is_catching_up = True
        if calls.ends[self._call.name]:
            calls.load_end(self._call.name, self.objects)
            self._start = Start.AT_THE_END
        else:
            self.tell(
                "this call of train() or fit() had ended before the restart, and runs again: its "
                "last state was sharded, or too large to keep. The later call's snapshot is kept."
            )

    def _choose(self, step: int, label: Any) -> str | None:
        if not label:
            raise Unrestorable("the script took it itself")
        self._label = label
        call = self._call
        if call.name in label["before"]:
            return _ENDS
        # Until a call has ended, the script has none to leave out. A resize may change any setting.
        self._has_any_ended |= label["has_ended"] or not label["is_first"]
        are_first = not self._has_any_ended and self._snapshots.attempts == 1
        is_alike = label["settings"] == call.settings or label["layout"] != self.layout
        if not (are_first and is_alike) and not (call.name and label["name"] == call.name):
            raise Unrestorable("it may be of another call of train() or fit()")
        if step < self._oldest:
            raise Unrestorable("the script's own checkpoint is newer")
        return None

    def _take(self, step: int, has_ended: bool, wait: bool) -> None:
        label = self._call._asdict() | {
            "before": [name for name in calls.ends if name != self._call.name],
            "is_first": self._is_first,
            "has_ended": has_ended,
            "layout": self.layout,
        }
        with self.guard():
            self._snapshots.take(step, self._state, label, wait, is_promised=False)

    def _compare(self, wait: int) -> int | None:
        """The longest of the ranks' waits, or None once snapshots are off.

        It goes through the script's own group, since training mustn't need the coordinator.
        """
        if _session.takes_snapshots():
            self.is_on = False
            return None
        is_alone = not (dist.is_available() and dist.is_initialized())
        if is_alone and self.world_size > 1:
            self._trouble = "its ranks have no process group"
        # The lowest rank that has trouble gives the highest number.
        numbers = [wait, self.world_size - self.rank if self._trouble else 0]
        if not is_alone and dist.get_world_size() > 1:
            numbers = _highest(numbers)
        if not numbers[1]:
            return numbers[0]
        self.is_on = False
        if numbers[1] == self.world_size - self.rank and not (is_alone and self.rank):
            self._warn(f"--snapshots is off, since {self._trouble.rstrip('.')}. Training goes on.")
        return None


def as_if_in_ddp(model: Any) -> Any:
    """A library leaves DDP out on one rank, and a job may shrink to that."""
    is_wrapped = any(
        isinstance(each, DistributedDataParallel) for each in (model, *model.children())
    )
    return model if is_wrapped else torch.nn.ModuleDict({"module": model})


def _highest(numbers: list[int]) -> list[int]:
    is_on_cpu = any(name in dist.get_backend() for name in ("gloo", "mpi", "cpu"))
    tensor = torch.tensor(
        numbers, device="cpu" if is_on_cpu else torch.accelerator.current_accelerator()
    )
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    highest: list[int] = tensor.tolist()
    return highest

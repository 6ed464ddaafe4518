"""Wraps the calls in which torch loads data, runs a backward pass, or waits for other ranks.

The wrappers tell the step timer of each change of phase, and the recorder of each send and recv.
They do nothing until the process is in a world of several ranks.
"""

import _thread
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING or __package__:
    from meshcoord_agent.site import meshcoord_recorder, meshcoord_timing
else:  # Behind a wrapper, this folder may be all that the Python has of ours.
    import meshcoord_recorder
    import meshcoord_timing
if TYPE_CHECKING:
    from collections.abc import Callable, MutableMapping
    from typing import Any

    from meshcoord_agent.site.meshcoord_recorder import Message, Recorder

    # A module's namespace.
    Module = dict[str, Any]
    # It is given a call's receiver and other arguments, and may return what to do with the result.
    Before = Callable[[Any, tuple[Any, ...]], Callable[[Any], object] | None]

# Methods of ProcessGroup, by the start of their names. NCCL runs them on the caller's own stream.
_COLLECTIVES = (
    *("allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all", "barrier"),
    *("broadcast", "gather", "monitored_barrier", "reduce", "_reduce_scatter", "scatter"),
)
_WAITING = meshcoord_timing.WAITING


class Phases:
    def __init__(self, recorder: "Recorder", count_steps: "Callable[[], int]") -> None:
        self.timer = meshcoord_timing.StepTimer(count_steps, self._choose_clock)
        # How often the training thread has issued an operation, or waited for one.
        self.communications = 0
        self._recorder = recorder
        # The thread that made the world, or 0 while there is nothing to watch.
        self._thread = 0
        os.register_at_fork(after_in_child=lambda: self.on_world(None))

    @property
    def is_waiting(self) -> bool:
        return self.timer.phase == _WAITING

    @property
    def may_be_computing(self) -> bool:
        """Whether an unfinished operation may be one that the script overlaps with its work."""
        return bool(self._thread and not self.is_waiting and self._unawaited)

    def on_world(self, world: "Any") -> None:
        self._thread = _thread.get_ident() if world is not None and world.size() > 1 else 0

    def hooks(self) -> "dict[str, Callable[[Module], None]]":
        """What to do after the import of each of these modules."""
        return {
            "torch._dynamo.trace_rules": _keep_out_of_graphs,
            "torch.autograd": self._wrap_backward,
            "torch.cuda.streams": lambda streams: self._wrap(streams["Stream"], "wait_event"),
            "torch.distributed": self._wrap_ddps_waits,
            "torch.distributed._functional_collectives": self._wrap_tensor_waits,
            "torch.utils.data.dataloader": lambda data: self._wrap(
                data["_BaseDataLoaderIter"], "__next__", meshcoord_timing.LOADING
            ),
        }

    def wrap_collectives(self, c10d: "Module") -> None:
        import functools
        import weakref

        # The operations that the script holds and has yet to wait for, each with its message.
        self._unawaited: MutableMapping[object, Message | None] = weakref.WeakKeyDictionary()
        self._c10d, group = c10d, c10d["ProcessGroup"]
        for name in [name for name in vars(group) if name.startswith(_COLLECTIVES)]:
            self._wrap(group, name, before=self._before_collective)
        for name, kind in (("send", "send"), ("recv", "recv"), ("recv_anysource", "recv")):
            self._wrap(group, name, before=functools.partial(self._before_message, kind))
        self._wrap(c10d["Work"], "wait", before=self._before_wait)
        self._wrap(c10d["torch"]._C.Future, "wait")

    def _wrap_ddps_waits(self, distributed: "Module") -> None:
        """DDP broadcasts its buffers from C++ in every forward pass."""
        for name in ("_broadcast_coalesced", "_verify_params_across_processes"):
            distributed[name] = self._wrapper(distributed[name], _WAITING, None)

    def _wrap_tensor_waits(self, collectives: "Module") -> None:
        for name in ("wait", "trigger_wait"):
            self._wrap(collectives["AsyncCollectiveTensor"], name)

    def _wrap_backward(self, autograd: "Module") -> None:
        autograd["_engine_run_backward"] = self._wrapper(
            autograd["_engine_run_backward"], meshcoord_timing.BACKWARD, self._before_backward
        )

    def _wrap(
        self, owner: type, name: str, phase: int = _WAITING, before: "Before | None" = None
    ) -> None:
        setattr(owner, name, self._wrapper(getattr(owner, name), phase, before))

    def _wrapper(self, function: "Any", phase: int, before: "Before | None") -> "Any":
        import functools

        @functools.wraps(function)
        def wrapper(receiver: object, *arguments: object, **options: object) -> object:
            earlier = after = result = None
            try:
                if self._thread and before:
                    after = _harmlessly(before, receiver, (*arguments, *options.values()))
                if self._thread and self._is_training_thread():
                    earlier = self.timer.enter(phase)
                    if phase == _WAITING:
                        self.communications += 1
                result = function(receiver, *arguments, **options)
                return result
            except BaseException as error:
                # The script's tracebacks stay as they would be without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                if earlier is not None:
                    self.timer.enter(earlier)
                if after:
                    _harmlessly(after, result)

        # To C++, this looks like a subclass's override. By its name pybind11 sees that it is the
        # override that calls, and doesn't call it again.
        wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
        return wrapper

    def _is_training_thread(self) -> bool:
        """A device's backward pass has a thread of its own, for which the script's waits."""
        if _thread.get_ident() == self._thread:
            return True
        return bool(self._c10d["torch"]._C._current_graph_task_id() != -1)

    def _before_collective(self, *_: object) -> "Any":
        return lambda work: self._keep(work, None)

    def _before_message(self, kind: str, group: object, arguments: "tuple[Any, ...]") -> "Any":
        """The arguments are the tensors, the peer unless any will do, and the tag."""
        peer = meshcoord_recorder.ANY_PEER if len(arguments) < 3 else arguments[1]
        if not isinstance(peer, int):
            return None
        message = self._recorder.count_message(group, peer, kind)
        return lambda work: self._keep(work, message)

    def _keep(self, work: object, message: "Message | None") -> None:
        if isinstance(work, self._c10d["Work"]):
            self._unawaited[work] = message

    def _before_wait(self, work: "Any", _: object) -> "Any":
        if not (message := self._unawaited.pop(work, None)):
            return None
        if self._is_training_thread():
            self._recorder.awaited = message
        return lambda has_ended: self._recorder.on_awaited(message, work if has_ended else None)

    def _before_backward(self, outputs: "Any", _: object) -> "Any":
        """DDP waits for its gradients in a callback at the pass's end. Queue ours before it."""
        torch, compiled = self._c10d["torch"], sys.modules.get("torch._dynamo.compiled_autograd")
        root = getattr(outputs[0], "grad_fn", None) if outputs else None
        is_outermost = torch._C._current_graph_task_id() == -1
        if not (root and is_outermost and _thread.get_ident() == self._thread):
            return None
        if torch.compiler.is_compiling() or getattr(compiled, "compiled_autograd_enabled", False):
            return None
        queue = torch.autograd.Variable._execution_engine.queue_callback
        hook = root.register_prehook(lambda _: queue(lambda: self.timer.enter(_WAITING)))
        return lambda _: hook.remove()

    def _choose_clock(self) -> meshcoord_timing.HostClock:
        """An event on a GPU that the script doesn't use would take that GPU's memory."""
        torch = self._c10d["torch"]
        if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(
            torch.cuda.current_device()
        ):
            return meshcoord_timing.CudaClock(torch.cuda)
        return meshcoord_timing.HostClock()


def _harmlessly(hook: "Callable[..., Any]", *arguments: object) -> "Any":
    """A library's own kind of group or Work may surprise us, and must still work."""
    try:
        return hook(*arguments)
    except Exception:
        return None


def _keep_out_of_graphs(trace_rules: "Module") -> None:
    """Have torch.compile pass over our wrappers, as it does over the calls that they wrap."""
    names = ("phases", "recorder", "timing")
    here = os.path.dirname(__file__)
    trace_rules["SKIP_DIRS"] += [os.path.join(here, f"meshcoord_{name}.py") for name in names]
    trace_rules["_recompile_re"]()

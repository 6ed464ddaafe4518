"""What our patches do for a script. Each feature can be off, and the agent is then told why."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import sys

from meshcoord_hooks import link
from meshcoord_hooks.hints import Any, Callable

# Why each is off, by its name. A template has no agent to tell, so its workers do.
off: dict[str, str] = {}
# Under another launcher, only the script's own output can tell of them.
has_agent = False
# In place of a first argument that was given by its name.
_BY_NAME = object()


class Feature:
    """`with feature:` guards code of ours: an error turns the feature off, and goes no further."""

    def __init__(self, name: str, *parts: Feature) -> None:
        """Its `parts` can't work without it."""
        self.name, self.is_on = name, True
        self.undo: list[Callable[[], object]] = [part._stop for part in parts]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self.fail(error)
        return isinstance(error, Exception)

    def fail(self, error: Exception) -> None:
        raise_if_from_handler(error)
        self.turn_off(f"it met {type(error).__name__}: {error}")

    def turn_off(self, why: str) -> None:
        if self.is_on:
            self._stop()
            report(self.name, why)

    def replace(self, owner: Any, name: str, new: Any) -> None:
        """Put a function of ours in a module's or class's, for as long as this feature is on."""
        own = vars(owner).get(name)

        def undo() -> None:
            if vars(owner).get(name) is new:  # Or else another library has wrapped ours.
                delattr(owner, name) if own is None else setattr(owner, name, own)

        setattr(owner, name, functools.update_wrapper(new, getattr(owner, name)))
        self.undo.append(undo)

    def wrap(self, owner: Any, name: str, before: Callable[..., Any]) -> None:
        """Have a function first call `before`, guarded, with the same arguments.

        That may return a function to call afterwards, with the result, or None after an error.
        """
        usual = getattr(owner, name)

        def wrapper(receiver: object = _BY_NAME, /, *others: object, **options: object) -> object:
            arguments = () if receiver is _BY_NAME else (receiver, *others)
            after = result = None
            try:
                with self:
                    after = self.is_on and before(*arguments, **options)
                result = usual(*arguments, **options)
                return result
            except BaseException as error:
                # The script's tracebacks stay as they would be without us.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                if after:
                    with self:
                        after(result)

        # To C++, this looks like a subclass's override. By its name and its first variable,
        # pybind11 sees that it is the override that calls, and doesn't call it again.
        wrapper.__code__ = wrapper.__code__.replace(co_name=usual.__name__)
        self.replace(owner, name, wrapper)

    def _stop(self) -> None:
        self.is_on = False
        while self.undo:
            self.undo.pop()()


def raise_if_from_handler(error: Exception) -> None:
    """What a signal's handler raises is the script's. One is given the frame that it stops."""
    handlers = [getattr(_signal.getsignal(each), "__code__", None) for each in range(1, 32)]
    step: Any = error.__traceback__
    while step := step.tb_next:
        frame = step.tb_frame
        given = (v if type(v) is tuple else (v,) for v in frame.f_locals.values())
        if frame.f_code in handlers or any(v is frame.f_back for each in given for v in each):
            raise error


def report(name: str, why: str) -> None:
    if name in off:
        return
    off[name] = why
    link.news.send(off=name, why=why)
    if not has_agent:
        print(f"meshcoord: warning: {name} is off: {why}", file=sys.stderr)


JAX_START = Feature("starting jax.distributed from the job's plan")
JAX_EXIT = Feature("exiting at once from a failed JAX script")
JAX_EXECUTABLES = Feature("keeping what JAX has compiled for the next restart")
FAILURES = Feature("early notice of a script's failure", JAX_EXIT)
SIGTERM_HANDLERS = Feature("waiting for SIGTERM handlers")
JAX_STEPS = Feature("counting JAX's steps")
STEPS = Feature("counting steps", JAX_STEPS)
SLOW_RANKS = Feature("naming slow ranks")
MONITOR = Feature("watching for stalls")
COLLECTIVES = Feature("following collectives, to prove deadlocks and name slow ranks", SLOW_RANKS)
NON_FINITE = Feature("noticing a loss that is NaN")
PROFILES = Feature("`coordinator profile`")
CAPTURES = Feature("keeping clear of CUDA graphs' captures", COLLECTIVES, PROFILES)
TEARDOWN = Feature("destroying groups without blocking a failed script")
GLOO_ADDRESS = Feature("giving Gloo this host's address")
LOADERS = Feature("keeping DataLoaders alive through SIGTERM")
ACCELERATE_CONFIG = Feature("checking that Accelerate's config is applied")
FRESH_STARTS = Feature("saying when a restart has lost all steps")
LIBRARY_SNAPSHOTS = Feature("--snapshots")
TRAINER_CHECKPOINTS = Feature("noticing Trainer's half-written checkpoints")
CHECKPOINT_CAUSES = Feature("showing the root cause of a failed checkpoint")

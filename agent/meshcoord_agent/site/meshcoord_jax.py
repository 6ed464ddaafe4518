"""Counts a JAX script's steps, from the calls of its jitted functions, with no change to it.

A training step takes and returns the model's whole state. So only the functions that handle about
as many arrays as any does are counted, and not an evaluation, a gradient's part or a helper.
"""

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

MODULE = "jax._src.api"
# These jit their own small functions, which a step may call many times.
_LIBRARIES = ("jax.", "optax.", "orbax.")
_ABOUT_AS_MANY = 0.9
RUNTIME_IS_DEFAULT = "MESHCOORD_AGENT_RUNTIME_IS_DEFAULT"
RUNTIME_HINT = (
    "We couldn't see which framework it uses, and took torch. For JAX, give --runtime jax."
)


def warn_if_unexpected() -> None:
    """Started as a torch job, each of its workers would run alone, or fail to find the others."""
    is_unexpected = RUNTIME_IS_DEFAULT in os.environ and "torch" not in sys.modules
    if is_unexpected and os.environ.get("LOCAL_RANK") == "0":
        print(f"meshrun: warning: the script imports jax. {RUNTIME_HINT}", file=sys.stderr)


class JittedCalls:
    def __init__(self, count_step: "Callable[[int], None]") -> None:
        self.calls = 0
        self._count_step = count_step
        # How many arrays each function takes and returns, by its id; 0 for a library's.
        self._arrays: dict[int, int] = {}
        self._most_arrays = 1
        self._call_sites: set[tuple[str, int]] = set()

    def register(self, api: "dict[str, Any]") -> None:
        """Use the hook that JAX calls after a compiled function, unless jax_debug_nans has it."""
        hook, self._flatten = api.get("_post_hook_state"), api["tree_flatten"]
        if hook is not None and hook.value is None:
            hook.set_global(self._after_call)

    def is_in_step(self, frame: "FrameType") -> bool:
        """Whether this is a step's call, which blocks while the device is too far behind."""
        return (frame.f_code.co_filename, frame.f_lineno) in self._call_sites

    def _after_call(self, function: object, *arguments_and_output: object) -> None:
        self.calls += 1
        if (arrays := self._arrays.get(id(function))) is None:
            is_a_librarys = str(getattr(function, "__module__", "")).startswith(_LIBRARIES)
            arrays = 0 if is_a_librarys else self._count_arrays(arguments_and_output)
            self._arrays[id(function)] = arrays
            self._most_arrays = max(self._most_arrays, arrays)
        if arrays >= _ABOUT_AS_MANY * self._most_arrays:
            self._count_step(id(function))
            if caller := sys._getframe().f_back:
                self._call_sites.add((caller.f_code.co_filename, caller.f_lineno))

    def _count_arrays(self, tree: object) -> int:
        try:
            return len(self._flatten(tree)[0])
        except Exception:  # A static argument need not be a valid tree.
            return 0

"""Counts a JAX script's steps, from the calls of its jitted functions, with no change to it.

A training step returns the model's whole state. So only the functions that return about as many
arrays as any does are counted, and not an evaluation's or a helper's.
"""

import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

MODULE = "jax._src.api"
# These jit their own small functions, which a step may call many times.
_LIBRARIES = ("jax.", "optax.", "orbax.")


class JittedCalls:
    def __init__(self, count_step: "Callable[[int], None]") -> None:
        self.calls = 0
        self._count_step = count_step
        # How many arrays each function returns, by its id; 0 for a library's.
        self._outputs: dict[int, int] = {}
        self._most_outputs = 1
        self._call_sites: set[tuple[str, int]] = set()

    def register(self, api: "dict[str, Any]") -> None:
        """Use the hook that JAX calls after a compiled function, unless jax_debug_nans has it."""
        hook, self._flatten = api.get("_post_hook_state"), api["tree_flatten"]
        if hook is not None and hook.value is None:
            hook.set_global(self._after_call)

    def is_in_step(self, frame: "FrameType") -> bool:
        """Whether this is a step's call, which blocks while the device is too far behind."""
        return (frame.f_code.co_filename, frame.f_lineno) in self._call_sites

    def _after_call(self, function: object, _: object, __: object, output: object) -> None:
        self.calls += 1
        if (outputs := self._outputs.get(id(function))) is None:
            is_a_librarys = str(getattr(function, "__module__", "")).startswith(_LIBRARIES)
            outputs = 0 if is_a_librarys else len(self._flatten(output)[0])
            self._outputs[id(function)] = outputs
            self._most_outputs = max(self._most_outputs, outputs)
        if 2 * outputs >= self._most_outputs:
            self._count_step(id(function))
            if caller := sys._getframe().f_back:
                self._call_sites.add((caller.f_code.co_filename, caller.f_lineno))

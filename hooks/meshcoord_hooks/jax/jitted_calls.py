"""Counts a JAX script's steps, from the calls of its jitted functions, with no change to it.

A training step takes and returns the model's whole state. So only the functions that handle about
as many arrays as any does are counted, and not an evaluation, a gradient's part or a helper.
"""

from __future__ import annotations

import sys
import types

from meshcoord_hooks import steps
from meshcoord_hooks.features import raise_if_from_handler
from meshcoord_hooks.hints import Any

# These jit their own small functions, which a step may call many times.
_LIBRARIES = ("jax.", "optax.", "orbax.")
_ABOUT_AS_MANY = 0.9

calls = 0
# How many arrays each function takes and returns; 0 for a library's. A dead one's id is used again.
_arrays: Any = {}
_most_arrays = 1
_call_sites: set[tuple[str, int]] = set()


def count(jax: Any) -> None:
    """Use the hook that JAX calls after a compiled function.

    JAX sets it anew whenever the script sets jax_debug_nans, even to false.
    """
    import weakref

    global _arrays
    _arrays, api = weakref.WeakKeyDictionary(), jax._src.api
    state = api._post_hook_state
    state.set_global(_counting_after(state.value))
    api._post_hook_state = types.SimpleNamespace(
        set_global=lambda hook: state.set_global(_counting_after(hook)),
        set_local=lambda hook: state.set_local(_counting_after(hook)),
    )


def is_in_step(frame: Any) -> bool:
    """Whether this is a step's call, which blocks while the device is too far behind."""
    return (frame.f_code.co_filename, frame.f_lineno) in _call_sites


def awaits_other_ranks() -> bool | None:
    """Whether an unfinished array is on a mesh that needs them. None if all are ready."""
    # jax.live_arrays() would start a backend, where there is none yet or it has been cleared.
    if not (backend := calls and sys.modules["jax"]._src.xla_bridge._default_backend):
        return None
    shardings = {array.sharding for array in backend.live_arrays() if not array.is_ready()}
    are_shared = (
        not each.is_fully_addressable or 1 < len(each.device_set) == backend.device_count()
        for each in shardings
    )
    return any(are_shared) if shardings else None


def _counting_after(jaxs_hook: Any) -> Any:
    def after_call(function: object = None, *arguments_and_output: object, **named: object) -> None:
        global calls, _most_arrays
        if jaxs_hook:
            jaxs_hook(function, *arguments_and_output, **named)
        calls += 1
        if (arrays := _arrays.get(function)) is None:
            is_a_librarys = str(getattr(function, "__module__", "")).startswith(_LIBRARIES)
            arrays = _arrays[function] = 0 if is_a_librarys else _count(arguments_and_output)
            _most_arrays = max(_most_arrays, arrays)
        if arrays >= _ABOUT_AS_MANY * _most_arrays:
            steps.count(id(function))
            if caller := sys._getframe().f_back:
                _call_sites.add((caller.f_code.co_filename, caller.f_lineno))

    return after_call


def _count(tree: object) -> int:
    try:
        return len(sys.modules["jax"].tree.leaves(tree))
    except Exception as error:  # A static argument need not be a valid tree.
        raise_if_from_handler(error)
        return 0

"""Counts a torch script's steps from its optimizers, with no change to the script."""

import sys

from meshcoord_hooks import steps
from meshcoord_hooks.features import STEPS
from meshcoord_hooks.hints import Any

_MODULE = "torch.optim.optimizer"
_FRAMES_SEARCHED = 10
# The variable that says which group ZeRO is stepping.
_ZERO_GROUPS = {
    "deepspeed.runtime.zero.stage_1_and_2": "group_no",
    "deepspeed.runtime.zero.stage3": "sub_group_id",
}


def count(torch: Any) -> None:
    sys.modules[_MODULE].register_optimizer_step_post_hook(_after_step)


def hide(dynamo: Any) -> None:
    """Have the compiler call `_keep_out_of_graphs`, and not trace it."""
    dynamo.assume_constant_result(_keep_out_of_graphs)


def _after_step(optimizer: object, *_: object) -> None:
    if _keep_out_of_graphs():
        _count(id(optimizer))


def _keep_out_of_graphs() -> bool:
    """Have torch.compile call `_count` after its graph, as it can a logging function.

    Traced, the count would cause a compilation at every step. Disabled, it would break the graph.
    """
    with STEPS:
        if config := sys.modules.get("torch._dynamo.config"):
            config.reorderable_logging_functions.add(_count)
    return STEPS.is_on


def _count(optimizer: int) -> None:
    """torch calls the hook for `super().step()` too, and for an optimizer inside another.

    ZeRO steps one optimizer for each group of parameters, so there each group counts as its own.
    """
    frame: Any = sys._getframe()
    depth, group = 0, None
    for _ in range(_FRAMES_SEARCHED):
        if not (frame := frame.f_back):
            break
        function, module = frame.f_code.co_name, frame.f_globals.get("__name__")
        if (module, function) == (_MODULE, "wrapper"):
            depth += 1
        elif module in _ZERO_GROUPS and function == "_optimizer_step":
            group = frame.f_locals.get(_ZERO_GROUPS[module])
    if depth <= 1:
        steps.count((optimizer, group))

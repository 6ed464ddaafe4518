"""Tells the agent of the first loss that is NaN or infinite.

A loss is what `backward()` starts from. A GPU's value is copied without waiting for it, and
read in some later step.
"""

from __future__ import annotations

import math
import sys

from meshcoord_hooks import link, steps
from meshcoord_hooks.hints import Any

# The step, the value on the host, and the event after which it is there.
_unread: list[tuple[int, Any, Any]] = []
_has_scaler = _has_told = False


def note_scaler(*_: object, **__: object) -> None:
    global _has_scaler
    _has_scaler = True


def before_backward(outputs: Any = (), *_: object, **options: object) -> None:
    torch = sys.modules["torch"]
    if _has_told or not (outputs and options.get("accumulate_grad")):
        return
    is_outermost = torch._C._current_graph_task_id() == -1
    if is_outermost and not torch.compiler.is_compiling():
        for output in outputs:
            _read(torch, getattr(output, "_local_tensor", output))


def _read(torch: Any, loss: Any) -> None:
    if type(loss) is not torch.Tensor or loss.numel() != 1 or not loss.is_floating_point():
        return
    if loss.is_cpu:
        _judge(steps.under_way(), loss.item())
    elif loss.is_cuda and not torch.cuda.is_current_stream_capturing():
        while _unread and _unread[0][2].query():
            step, earlier, _event = _unread.pop(0)
            _judge(step, earlier.item())
        copy = loss.detach().to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(loss.device).record_event()
        _unread.append((steps.under_way(), copy, copied))


def _judge(step: int, value: float) -> None:
    """A scaler may overflow a loss on purpose, and then skips the step. It makes none NaN."""
    global _has_told
    if not _has_told and (math.isnan(value) or (math.isinf(value) and not _has_scaler)):
        _has_told = True
        link.news.send(non_finite=step)

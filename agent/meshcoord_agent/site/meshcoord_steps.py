"""Counts a torch script's steps for the agent, from its optimizers, with no change to the script.

A step begins whenever an optimizer steps that has already done so since the last one began. So
several optimizers make one step, and accumulating gradients or skipping an update makes none.
"""

import _socket
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

MODULE = "torch.optim.optimizer"
# On the socket for stacks, this asks for the step memory.
REQUEST = b"steps\n"
# As in meshcoord_protocol.memory.step_memory, which a wrapper's Python may not have.
ROW, CALLS, INFERRED = 8, 0, 7
_FRAMES_SEARCHED = 10

_socket_name, _local_rank, _pid = "", 0, 0
_row: "memoryview | None" = None
# The ids of the optimizers that have had their part in the current step.
_stepped: "set[int]" = set()


def report_to(socket_name: str, local_rank: str) -> None:
    """Count the steps of this process, and of none that it forks."""
    global _socket_name, _local_rank, _pid
    _socket_name, _local_rank, _pid = socket_name, int(local_rank), os.getpid()


def register(optimizer_module: "dict[str, Any]") -> None:
    optimizer_module["register_optimizer_step_post_hook"](_after_step)


def _after_step(optimizer: object, arguments: object, options: object) -> None:
    if _keep_out_of_graphs():
        count(id(optimizer))


def _keep_out_of_graphs() -> bool:
    """Have torch.compile call `count` after its graph, as it can a logging function.

    Traced, the count would cause a compilation at every step. Disabled, it would break the graph.
    """
    if config := sys.modules.get("torch._dynamo.config"):
        config.reorderable_logging_functions.add(count)
    return True


# What torch.compiler.assume_constant_result sets: the compiler calls it, and doesn't trace it.
vars(_keep_out_of_graphs)["_dynamo_marked_constant"] = True


def count(optimizer: int) -> None:
    """Note that an optimizer has stepped, or whatever stands for one. Each has its own number."""
    if os.getpid() != _pid or _is_in_another_step():
        return
    if optimizer in _stepped or not _stepped:
        _stepped.clear()
        map_memory()[INFERRED] += 1
    _stepped.add(optimizer)


def _is_in_another_step() -> bool:
    """torch calls the hook for `super().step()` too, and for an optimizer inside another."""
    frame: FrameType | None = sys._getframe()
    steps = 0
    for _ in range(_FRAMES_SEARCHED):
        if not (frame := frame and frame.f_back):
            break
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == MODULE:
            steps += 1
    return steps > 1


def so_far() -> int:
    """The count of steps. It is 0 until the step memory has been mapped."""
    return 0 if _row is None else _row[INFERRED] or _row[CALLS]


def map_memory() -> memoryview:
    """This worker's row of the step memory."""
    global _row
    if _row is None:
        _row = _fetch_row()
    return _row


def _fetch_row() -> memoryview:
    import mmap

    agent = _socket.socket(_socket.AF_UNIX)
    try:
        agent.settimeout(2)
        agent.connect(_socket_name)
        agent.sendall(REQUEST)
        _, [(_, _, data)], *_ = agent.recvmsg(1, _socket.CMSG_LEN(4))
        memory = mmap.mmap(fd := int.from_bytes(data, sys.byteorder), 0)
        os.close(fd)
        return memoryview(memory).cast("q")[ROW * (1 + _local_rank) :][:ROW]
    except (OSError, ValueError):  # Nothing that the script does depends on this.
        return memoryview(bytearray(8 * ROW)).cast("q")
    finally:
        agent.close()

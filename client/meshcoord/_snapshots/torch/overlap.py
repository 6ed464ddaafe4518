"""Copying weights and optimizer state in a thread, while the next forward and backward pass run.

Every optimizer's step waits for the copy. If a tensor changes sooner, the copy is thrown away.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshcoord._snapshots.flattening import Flattened
from meshcoord._snapshots.torch import cuda_copies
from meshcoord._snapshots.values.arrays import library
from meshcoord._snapshots.values.containers import name_of
from meshcoord._snapshots.values.memory_copies import BACKGROUND

# Less is copied sooner than a thread is started.
_LEAST_BYTES = 4 * 2**20
# The rest of the state is cloned at once, and a GPU has little memory to spare for that.
_MOST_BYTES_CLONED = 64 * 2**20
_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)

# It is told whether the snapshot can wait, and how to see that it is sound. False if it must wait.
Write = Callable[[bool, Callable[[], bool]], bool]

# The copies that are under way, or that the agent has put off.
_pending: set[Overlap] = set()
_hooks: list[object] = []


def is_worth_it(state: Flattened) -> bool:
    pieces = state.pieces.values()
    later = sum(piece.shard.size for piece in pieces if piece.changes_only_in_step)
    now = sum(piece.shard.size for piece in pieces) - later
    optimizers = [each for each in state.objects if isinstance(each, torch.optim.Optimizer)]
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    # A CUDA graph's replay calls no hook.
    may_be_replayed = any(group.get("capturable") for group in groups)
    return (
        bool(optimizers and later >= _LEAST_BYTES and now <= _MOST_BYTES_CLONED)
        and not may_be_replayed
    )


class Overlap:
    """One snapshot's."""

    def __init__(self, state: Flattened, write: Write, is_promised: bool) -> None:
        """`is_promised` is whether the script has said that only optimizers change the weights."""
        # Why no later snapshot should overlap, if there is a reason.
        self.trouble = ""
        # Of training's time, after this call.
        self.seconds = 0.0
        self._write: Write | None = write
        self._pieces = [piece for piece in state.pieces.values() if piece.changes_only_in_step]
        for piece in state.pieces.values():
            if not piece.changes_only_in_step:
                frozen = library(piece.array.library).frozen(piece.shard.data)
                piece.shard = piece.shard._replace(data=frozen)

        tensors = [piece.shard.data for piece in self._pieces]
        self._versions = [tensor._version for tensor in tensors]
        # A write through `.data` leaves the version alone. On a GPU, a sum costs next to nothing.
        self._summed = [n for n, each in enumerate(tensors) if each.is_cuda or not is_promised]
        self._sums = [_sum(tensors[number]) for number in self._summed]
        shards = (p.shard.data for p in state.pieces.values() if p.array.library == "torch")
        devices = {shard.device for shard in shards if shard.is_cuda}
        self._events = {each: torch.cuda.current_stream(each).record_event() for each in devices}

        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_before_step))
            os.register_at_fork(before=_wait_for_all)
        self._thread = threading.Thread(target=self._run, name=BACKGROUND)
        _pending.add(self)
        self._thread.start()

    def wait(self) -> None:
        began = time.monotonic()
        self._thread.join()
        self.seconds += time.monotonic() - began

    def end(self, insists: bool = False) -> None:
        """If the agent has put it off, it is now left out, unless the caller `insists`."""
        self.wait()
        if insists and self._write:
            with self._on_own_streams():
                self._write(False, self._is_unchanged)
        self._let_go()

    def _run(self) -> None:
        assert self._write
        try:
            with self._on_own_streams():
                if not self._write(True, self._is_unchanged):
                    return
        except Exception as error:
            self.trouble = f"copying met {type(error).__name__}: {error}"
        if not self._events:  # It has had one of training's own cores.
            self.seconds += time.thread_time()
        self._write, self._pieces = None, []

    def _let_go(self) -> None:
        self._write, self._pieces = None, []
        _pending.discard(self)

    @contextlib.contextmanager
    def _on_own_streams(self) -> Iterator[None]:
        with contextlib.ExitStack() as streams:
            for device, event in self._events.items():
                (stream := cuda_copies.own_stream(device)).wait_event(event)
                streams.enter_context(torch.cuda.stream(stream))
                streams.callback(stream.synchronize)
            yield

    def _is_unchanged(self) -> bool:
        tensors = [piece.shard.data for piece in self._pieces]
        sums = _numbers([*self._sums, *(_sum(tensors[number]) for number in self._summed)])
        changed = [n for at, n in enumerate(self._summed) if sums[at] != sums[at + len(self._sums)]]
        changed += [n for n, each in enumerate(tensors) if each._version != self._versions[n]]
        for number in changed[:1]:
            name = name_of(self._pieces[number].path)
            self.trouble = f"{name} has changed outside of an optimizer's step()"
        return not changed


def _before_step(optimizer: Any, arguments: Any, options: Any) -> Any:
    # A compiled step can't wait. It then changes the tensors too soon, which is noticed.
    if torch.compiler.is_compiling() or not _pending:
        return None
    closure = arguments[1] if len(arguments) == 2 else options.get("closure")
    if closure is None or not type(optimizer).__module__.startswith("torch.optim."):
        _end_all()
        return None

    # Lightning has the forward and backward pass in there. torch's optimizers call it first.
    def closure_then_wait() -> Any:
        loss = closure()
        _end_all()
        return loss

    return arguments[:1], options | {"closure": closure_then_wait}


def _wait_for_all() -> None:
    for each in list(_pending):
        each.wait()


def _end_all() -> None:
    for each in list(_pending):
        each.end()


def _sum(tensor: Any) -> Any:
    """Of its bits, so that no change is lost in rounding."""
    if not tensor.is_contiguous():
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        tensor = tensor.permute(order).contiguous()
    data = tensor.detach().resolve_conj().resolve_neg().view(-1).view(torch.uint8)
    word = next(w for w in _WORDS if not (len(data) | data.storage_offset()) % w.itemsize)
    return data.view(word).sum(dtype=word)


def _numbers(scalars: Sequence[Any]) -> list[int]:
    """With one wait for the device."""
    device = next((each.device for each in scalars if each.is_cuda), "cpu")
    return (
        torch.stack([each.to(device, torch.int64) for each in scalars]).tolist() if scalars else []
    )

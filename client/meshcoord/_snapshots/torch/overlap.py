"""Copying weights and optimizer state in a thread, while the next forward and backward pass run.

Every optimizer's step waits for the copy. A copy that differs from what was there is thrown away.
"""

from __future__ import annotations

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshcoord._snapshots.flattening import Flattened
from meshcoord._snapshots.torch import cuda_copies
from meshcoord._snapshots.torch.tensors import bytes_of
from meshcoord._snapshots.values.arrays import library
from meshcoord._snapshots.values.containers import name_of
from meshcoord._snapshots.values.memory_copies import BACKGROUND, in_shares
from meshcoord._snapshots.writing import Check
from meshcoord_hooks.torch import captures

# Less is copied sooner than a thread is started.
_LEAST_BYTES = 4 * 2**20
# The rest of the state is cloned at once, and a GPU has little memory to spare for that.
_MOST_BYTES_CLONED = 64 * 2**20
_WORD_BYTES, _WORDS_SAMPLED = 8, 512
# A block's columns are summed before they are weighted, which a CPU does as fast as it reads.
# Both are prime, so that a tensor's rows don't line up with them, and a whole column's signs count.
_ROWS, _COLUMNS = 17, 4099
# The agent puts a snapshot off for less than this.
_RETRYING_SECONDS = 40.0

# It is told whether the snapshot can wait, and how to check its copy. False if it must wait.
Write = Callable[[bool, Check], bool]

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

    def __init__(self, state: Flattened, write: Write, is_promised: bool, interval: float) -> None:
        """`is_promised` is whether the script has said that only optimizers change the weights.

        `interval` is the seconds since the snapshot before.
        """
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
        # On a GPU, a whole sum costs next to nothing. On a CPU it is half as slow as the copy.
        is_sampled = is_promised and not any(tensor.is_cuda for tensor in tensors)
        self._sum = partial(_sum, is_sampled=is_sampled)
        self._sums = list(map(self._sum, tensors))
        shards = (p.shard.data for p in state.pieces.values() if p.array.library == "torch")
        devices = {shard.device for shard in shards if shard.is_cuda}
        self._events = {each: torch.cuda.current_stream(each).record_event() for each in devices}

        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_before_step))
            os.register_at_fork(before=_wait_for_all, after_in_child=_pending.clear)
            captures.preparations.append(_end_all)
        self._is_idle, self._has_ended = threading.Event(), threading.Event()
        name = "meshcoord copy" if devices else BACKGROUND
        self._thread = threading.Thread(target=self._run, args=[interval], name=name)
        _pending.add(self)
        self._thread.start()

    def wait(self) -> None:
        self._is_idle.wait()

    def end(self, insists: bool = False) -> None:
        """If the agent has put it off, it is now left out, unless the caller `insists`."""
        began = time.monotonic()
        self._has_ended.set()
        self._thread.join()
        self.seconds += time.monotonic() - began
        if insists:
            self._try(can_wait=False)
        self._write, self._pieces = None, []
        _pending.discard(self)

    def _run(self, interval: float) -> None:
        """If the agent puts it off, try again while training pauses, and as the script exits."""
        self._try(can_wait=True)
        give_up_at = (tried_at := time.monotonic()) + _RETRYING_SECONDS
        while self._write and tried_at < give_up_at and not self._has_ended.wait(0.1):
            is_exiting = not threading.main_thread().is_alive()
            if is_exiting or time.monotonic() > tried_at + max(1.0, 2 * interval):
                self._try(can_wait=True)
                tried_at = give_up_at if is_exiting else time.monotonic()
        if not self._events:  # It has had one of training's own cores.
            self.seconds += time.thread_time()

    def _try(self, can_wait: bool) -> None:
        self._is_idle.clear()
        try:
            with contextlib.ExitStack() as streams:
                for device, event in self._events.items():
                    (stream := cuda_copies.own_stream(device)).wait_event(event)
                    streams.enter_context(torch.cuda.stream(stream))
                    streams.callback(stream.synchronize)
                if self._write and self._write(can_wait, self._is_as_it_was):
                    self._write = None
        except Exception as error:
            self._write, self.trouble = None, f"copying met {type(error).__name__}: {error}"
        finally:
            self._is_idle.set()

    def _is_as_it_was(self, copies: Mapping[int, memoryview]) -> bool:
        """Where another rank has written a piece for this one, our own must still be as it was."""
        sums = [None if p.number in copies else self._sum(p.shard.data) for p in self._pieces]

        def sum_copies(share: int, threads: int) -> None:
            for at in range(share, len(sums), threads):
                if sums[at] is None:
                    copy = copies[self._pieces[at].number]
                    sums[at] = self._sum(torch.frombuffer(copy, dtype=torch.uint8))

        in_shares(sum_copies, sum(map(len, copies.values())))
        pairs = zip(self._pieces, _numbers(self._sums), _numbers(sums), strict=True)
        if changed := [piece for piece, before, after in pairs if before != after]:
            self.trouble = (
                f"{name_of(changed[0].path)} has changed outside of an optimizer's step()"
            )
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


def _sum(tensor: Any, is_sampled: bool = False) -> Any:
    """Of its bytes in row-major order, as integers so that no change is lost in rounding.

    Each place has a weight, so that rows which are only reordered show too.
    """
    data = bytes_of(tensor)
    data = data.clone() if data.storage_offset() % _WORD_BYTES else data
    in_words = len(data) - len(data) % _WORD_BYTES
    words = data[:in_words].view(torch.int64)
    if is_sampled:
        words = words[:: len(words) // _WORDS_SAMPLED | 1]
    while in_blocks := len(words) - len(words) % (_ROWS * _COLUMNS):
        blocks = _weighted_sum(words[:in_blocks].view(-1, _ROWS, _COLUMNS).sum(1))
        words = torch.cat([blocks, words[in_blocks:]])
    if in_words < len(data):
        words = torch.cat([words, data[in_words:].long()])
    return _weighted_sum(words)


def _weighted_sum(words: Any) -> Any:
    weights = _weights(words.device)[: words.shape[-1]]
    # Without the shift, an even number of changed signs in words' top bits would cancel out.
    return (words >> 32).bitwise_xor_(words).mul_(weights).sum(-1)


@cache
def _weights(device: Any) -> Any:
    draw = random.Random(0)
    weights = [draw.getrandbits(63) | 1 for _ in range(_ROWS * _COLUMNS + _WORD_BYTES)]
    return torch.tensor(weights, device=device)


def _numbers(scalars: Sequence[Any]) -> list[int]:
    """With one wait for the device."""
    device = next((each.device for each in scalars if each.is_cuda), "cpu")
    return torch.stack([each.to(device) for each in scalars]).tolist() if scalars else []

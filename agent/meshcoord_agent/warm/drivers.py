"""Keeps an opening from starting an accelerator's driver, which belongs to the running workers.

Many libraries ask about the GPU as they are imported. They are told what the host's devices
suggest, and each worker asks the driver before it goes on.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

_GPU_DRIVER = "the GPU driver"
# Each is a module, its function, and what calling that starts.
_STARTERS = (
    ("jax._src.xla_bridge", "backends", "JAX's backend"),
    ("torch.cuda", "_lazy_init", _GPU_DRIVER),
    ("torch.cuda", "device_count", _GPU_DRIVER),
    ("torch.cuda", "get_device_capability", _GPU_DRIVER),
    ("torch.cuda", "is_available", _GPU_DRIVER),
    ("torch.utils._triton", "has_triton", _GPU_DRIVER),
)
# It is put in the functions themselves, since libraries keep them and torch compares them.
_STAND_IN = "lambda *given, **named: __import__('sys').modules[{!r}].guard.call({}, given, named)"
_SETTINGS = ("CUDA_", "HIP_", "ROCR_", "PYTORCH_")


class DriverGuard:
    def __init__(self, pause: Callable[[str], None], capability: Sequence[int] | None) -> None:
        """`pause` returns only in a worker."""
        global guard
        guard = self
        self._pause, self._capability = pause, capability and tuple(capability)
        self._guarded: dict[int, tuple[Any, CodeType]] = {}
        self._answers: dict[int, object] = {}

    def guard_what_is_loaded(self) -> None:
        has_gpu_build = hasattr(sys.modules.get("torch._C"), "_cuda_getDeviceCount")
        for index, (module, name, what) in enumerate(_STARTERS):
            if index in self._guarded or (what == _GPU_DRIVER and not has_gpu_build):
                continue
            function: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            function = getattr(function, "__wrapped__", function)
            if (code := getattr(function, "__code__", None)) and not code.co_freevars:
                self._guarded[index] = function, code
                function.__code__ = eval(_STAND_IN.format(__name__, index)).__code__

    def stop_guarding(self) -> None:
        for function, code in self._guarded.values():
            function.__code__ = code

    def call(self, index: int, given: Any, named: Any) -> object:
        _, name, what = _STARTERS[index]
        if not given and not named and (answer := self._guess(name)) is not None:
            return self._answers.setdefault(index, answer)
        self._pause(f"it starts {what}")
        return self._guarded[index][0](*given, **named)

    def on_write(self, variable: str) -> None:
        """The driver would have started by now, and so would miss this."""
        if self._answers and variable.startswith(_SETTINGS):
            self._pause(f"it sets {variable} after asking about the GPU")

    def wrong_answer(self) -> str | None:
        """Start the driver, if the opening would have. Only a worker may call this."""
        for index, answer in self._answers.items():
            try:
                is_right = self._guarded[index][0]() == answer
            except Exception:  # A cold start will raise it where the script expects it.
                is_right = False
            if not is_right:
                return f"{_STARTERS[index][1]}()"
        return None

    def _guess(self, question: str) -> object:
        visible = vars(os.environ)["_data"].get(b"CUDA_VISIBLE_DEVICES")
        has_devices = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
        has_gpu = (has_devices or bool(self._capability)) and visible not in (b"", b"-1")
        match question:
            case "is_available":
                return has_gpu
            case "has_triton":
                return has_gpu and bool(importlib.util.find_spec("triton"))
            case "get_device_capability" if has_gpu:
                return self._capability
        return None


guard: DriverGuard

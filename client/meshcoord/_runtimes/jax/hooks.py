"""What makes an unmodified JAX script work under meshrun.

No variable can tell `jax.distributed.initialize()` its process count and id, so it is wrapped as
soon as jax has been imported. Every Python process of a JAX job loads this module as it starts,
so it imports nothing until then.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from meshcoord._runtimes.jax import exit_hooks

_installed = False


def install() -> None:
    global _installed
    if _installed:
        return
    _installed = True
    exit_hooks.watch()
    if "jax" in sys.modules:
        _adapt_jax()
    else:
        sys.meta_path.insert(0, _AfterImport())


def _adapt_jax() -> None:
    from meshcoord._runtimes.jax import distributed

    distributed.wrap()


class _AfterImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name != "jax":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                _adapt_jax()

            loader.exec_module = execute_and_adapt
        return spec

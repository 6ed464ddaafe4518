"""Has the agent keep what JAX compiles, so that a restart needn't compile it again.

JAX's own cache makes the keys, and turns executables into bytes. We are only its storage, and only
if the script has given it none. Unlike that cache, every process writes, however small an entry.
"""

import threading

from meshcoord_hooks import link
from meshcoord_hooks.features import JAX_EXECUTABLES
from meshcoord_hooks.hints import Any

# With these, processes wait for each other as they compile.
_OTHER_MODES = ("jax_enable_pgle", "jax_share_binary_between_hosts")


def keep(jax: Any) -> None:
    compiler, cache = jax._src.compiler, jax._src.compilation_cache
    usual_read, usual_write, usual_storage = (
        compiler._cache_read,
        compiler._cache_write,
        cache._get_cache,
    )
    # The storage for the call that a thread is in, and for each key that is being compiled.
    current, compiling = threading.local(), {}

    def with_storage(storage: object, call: Any, *arguments: object) -> Any:
        current.storage = storage
        try:
            return call(*arguments)
        finally:
            current.storage = None

    def get_storage(*arguments: object, **options: object) -> object:
        return getattr(current, "storage", None) or usual_storage(*arguments, **options)

    def read(*arguments: Any, **options: object) -> object:
        with JAX_EXECUTABLES:
            _, key, _, backend, devices = arguments
            is_off = any(getattr(jax.config, name, False) for name in _OTHER_MODES)
            if link.find_agent() and not (is_off or jax.config.jax_compilation_cache_dir):
                from meshcoord._runtimes.jax.executables import storage_for

                storage = storage_for(backend.platform, devices, jax._src.distributed.global_state)
                if (found := with_storage(storage, usual_read, *arguments))[0] is None:
                    compiling[key] = storage
                return found
        return usual_read(*arguments, **options)

    def write(*arguments: Any, **options: object) -> None:
        with JAX_EXECUTABLES:
            key, seconds, name, backend, executable, host_callbacks = arguments
            if storage := compiling.pop(key, None):
                # Those are objects of this process.
                if not host_callbacks:
                    entry = key, name, executable, backend, int(seconds)
                    with_storage(storage, cache.put_executable_and_time, *entry)
                return
        usual_write(*arguments, **options)

    JAX_EXECUTABLES.replace(cache, "_get_cache", get_storage)
    JAX_EXECUTABLES.replace(compiler, "_cache_read", read)
    JAX_EXECUTABLES.replace(compiler, "_cache_write", write)

"""Every patch: its feature, the module that it follows, and the private names that it needs.

`tests/hooks/test_moved_names.py` moves each of those names in turn.
"""

from meshcoord_hooks import ending, monitor, sigterm
from meshcoord_hooks import features as f
from meshcoord_hooks.jax import distributed, executables, jitted_calls
from meshcoord_hooks.patches import Patch, wrap
from meshcoord_hooks.torch import (
    accelerate_config,
    captures,
    checkpoints,
    gloo,
    libraries,
    loaders,
    losses,
    optimizers,
    phases,
    teardown,
    trainer_checkpoints,
    waits,
)

_C10D, _CHECKPOINT = "distributed.distributed_c10d", "torch.distributed.checkpoint"
_FUNCTIONAL = "torch.distributed._functional_collectives"
_NEW_WORLD = f"{_C10D}._update_default_pg"
_BACKENDS = f"{_C10D}._world.pg_backend_config"
_GROUPS = f"{_C10D}._world.pg_names", f"{_C10D}._world.pg_group_ranks", _BACKENDS
_NEW_GROUP = f"{_C10D}._new_process_group_helper"
_LIFE = _NEW_GROUP, "distributed.ProcessGroup.shutdown"
_RECORD = "_C._distributed_c10d._dump_fr_trace", "_C._distributed_c10d._dump_fr_trace_json"
# DDP broadcasts its buffers from C++ in every forward pass.
_DDPS_WAITS = "distributed._broadcast_coalesced", "distributed._verify_params_across_processes"
_TENSOR_WAITS = "AsyncCollectiveTensor.wait", "AsyncCollectiveTensor.trigger_wait"
_JAXS_CALLS = ("_src.api._post_hook_state", "_src.xla_bridge._default_backend")
_BACKWARD, _ENGINE = "autograd._engine_run_backward", "autograd.Variable._execution_engine"
_GRAPH_TASK = "_C._current_graph_task_id"
_FIRST_SCALING = "amp.GradScaler._lazy_init_scale_growth_tracker"
_NEXT_BATCH = "utils.data.dataloader._BaseDataLoaderIter.__next__"
_SKIPPED_FILES = "trace_rules.SKIP_DIRS", "trace_rules._recompile_re"
_LOADER_SIGNALS = "utils.data._utils.signal_handling._set_worker_signal_handlers"
_TRAINER, _TITAN = "transformers.trainer", "torchtitan.components.checkpoint"
_LIGHTNING = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"
_TRAIN_BEGINS, _FIT_BEGINS = "CallbackHandler.on_train_begin", "_FitLoop.on_run_start"
_COMPILER = (
    "_src.compiler._cache_read",
    "_src.compiler._cache_write",
    "_src.distributed.global_state",
)
_CACHE = "_src.compilation_cache._get_cache", "_src.compilation_cache.put_executable_and_time"

# A session adds these itself, where a wrapper has left our hooks out.
SESSIONS = [
    Patch(f.FAILURES, "threading", ending.watch, "_shutdown"),
    Patch(f.SIGTERM_HANDLERS, "_signal", sigterm.watch),
    Patch(f.CAPTURES, "torch", captures.follow),
]
EVERY_WORKER = [
    *SESSIONS,
    Patch(f.STEPS, "torch", optimizers.count, "optim.Optimizer.profile_hook_step"),
    Patch(f.STEPS, "torch._dynamo", optimizers.hide, "config.reorderable_logging_functions"),
    Patch(f.TEARDOWN, "torch", teardown.wrap, _BACKENDS, *_LIFE),
    Patch(f.GLOO_ADDRESS, "torch", gloo.wrap, "distributed.ProcessGroupGloo._Options"),
    wrap(f.LOADERS, "torch", loaders.in_fork, _LOADER_SIGNALS),
    wrap(f.LOADERS, "multiprocessing.spawn", loaders.before_spawning, "get_preparation_data"),
    wrap(f.LOADERS, "multiprocessing.util", loaders.before_starting_python, "spawnv_passfds"),
    wrap(f.CHECKPOINT_CAUSES, _CHECKPOINT, checkpoints.note_root_cause, "utils._wrap_exception"),
    Patch(f.ACCELERATE_CONFIG, "accelerate", accelerate_config.wrap, "Accelerator"),
    Patch(f.TRAINER_CHECKPOINTS, _TRAINER, trainer_checkpoints.wrap, "Trainer.train"),
    Patch(f.JAX_START, "jax", distributed.warn_if_unexpected),
]
# Those that --no-monitor leaves out.
MONITORING = [
    Patch(f.MONITOR, "torch", monitor.start),
    Patch(f.MONITOR, "jax", monitor.start),
    Patch(f.COLLECTIVES, "torch", phases.follow_world, _NEW_WORLD, *_GROUPS, *_RECORD),
    Patch(f.COLLECTIVES, "torch", phases.wrap_collectives, _GRAPH_TASK),
    wrap(f.COLLECTIVES, "torch", waits.note_groups_threads, _NEW_GROUP),
    Patch(f.COLLECTIVES, "torch._dynamo", phases.hide, *_SKIPPED_FILES),
    wrap(f.SLOW_RANKS, "torch", phases.waiting, "cuda.Stream.wait_event", *_DDPS_WAITS),
    wrap(f.SLOW_RANKS, _FUNCTIONAL, phases.waiting, *_TENSOR_WAITS),
    wrap(f.SLOW_RANKS, "torch", phases.loading, _NEXT_BATCH),
    wrap(f.SLOW_RANKS, "torch", phases.backward, _BACKWARD, needs=[_ENGINE]),
    wrap(f.NON_FINITE, "torch", losses.before_backward, _BACKWARD, needs=[_GRAPH_TASK]),
    wrap(f.NON_FINITE, "torch", losses.note_scaler, _FIRST_SCALING),
    Patch(f.JAX_STEPS, "jax", jitted_calls.count, *_JAXS_CALLS),
]
# For --snapshots. The client's adapters check the rest of what they need.
LIBRARY_LOOPS = [
    wrap(f.LIBRARY_SNAPSHOTS, _TRAINER, libraries.before_train, "Trainer.train"),
    *(wrap(f.LIBRARY_SNAPSHOTS, each, libraries.before_fit, "Trainer.fit") for each in _LIGHTNING),
    wrap(f.LIBRARY_SNAPSHOTS, _TITAN, libraries.before_load, "CheckpointManager.load"),
]
# Without it. The adapters number their steps, and so show where they begin.
LIBRARY_STARTS = [
    wrap(f.FRESH_STARTS, _TRAINER, libraries.note_trainers_start, _TRAIN_BEGINS),
    *(
        wrap(f.FRESH_STARTS, each, libraries.note_lightnings_start, _FIT_BEGINS)
        for each in _LIGHTNING
    ),
]
JAX_JOB = [
    Patch(f.JAX_START, "jax", distributed.wrap_initialize),
    Patch(f.JAX_EXIT, "jax", distributed.exit_at_once, "_src.api.clean_up"),
]
JAX_RESTARTS = [Patch(f.JAX_EXECUTABLES, "jax", executables.keep, *_COMPILER, *_CACHE)]

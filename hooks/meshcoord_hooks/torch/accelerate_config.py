"""Tells a user whose Accelerate config isn't in force. Only `accelerate launch` reads that file."""

from __future__ import annotations

import os
import sys

from meshcoord_hooks.features import ACCELERATE_CONFIG
from meshcoord_hooks.hints import Any

# Accelerate finds the other modes by itself, if it finds any.
_MODES = ("FSDP", "DEEPSPEED", "MEGATRON_LM")

_has_checked = False


def wrap(accelerate: Any) -> None:
    # That command always sets it. So does Trainer, but only later.
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        ACCELERATE_CONFIG.wrap(accelerate.Accelerator, "__init__", _before)


def _before(accelerator: Any, *_: object, **__: object) -> Any:
    return not _has_checked and os.environ.get("RANK") == "0" and (lambda _: _check(accelerator))


def _check(accelerator: Any) -> None:
    global _has_checked
    cache = os.path.join(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    if not os.path.isdir(os.path.expanduser(os.environ.get("HF_HOME", cache)) + "/accelerate"):
        return  # Most users have none, and are spared a slow import.
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file

    if not (hasattr(accelerator, "state") and os.path.isfile(default_config_file)):
        return
    _has_checked, config = True, load_config_from_file(default_config_file)
    unmet = []
    wanted, mode = config.distributed_type.value, accelerator.distributed_type.value
    is_alone = mode == "NO" and os.environ.get("WORLD_SIZE") != "1"
    if mode != wanted and (wanted in _MODES or is_alone):
        unmet.append(
            f"it asks for {wanted}, but "
            + ("each rank trains alone" if is_alone else f"this is {mode}")
        )
    compiler = (config.dynamo_config or {}).get("dynamo_backend", "NO")
    if compiler.upper() not in ("NO", accelerator.state.dynamo_plugin.backend.value):
        unmet.append(f"it asks for dynamo's {compiler}, which is off")
    if config.mixed_precision not in (None, "no", accelerator.mixed_precision):
        unmet.append(f"it asks for {config.mixed_precision}, which is off")
    if unmet:
        print(
            f"meshrun: warning: Accelerate's config {default_config_file} isn't applied: "
            f"{'; '.join(unmet)}. Only `accelerate launch` reads it. To apply it here, see "
            "docs/libraries.md in meshcoord's repository.",
            file=sys.stderr,
        )

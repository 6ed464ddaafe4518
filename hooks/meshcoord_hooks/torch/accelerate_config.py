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
        unmet.append(f"distributed type {mode}, and not {wanted}")
    compiler = (config.dynamo_config or {}).get("dynamo_backend", "NO")
    if compiler.upper() not in ("NO", accelerator.state.dynamo_plugin.backend.value):
        unmet.append(f"no compilation by {compiler}")
    if config.mixed_precision not in (None, "no", accelerator.mixed_precision):
        unmet.append(
            f"mixed precision {accelerator.mixed_precision}, and not {config.mixed_precision}"
        )
    if unmet:
        print(
            f"meshrun: warning: Accelerate's config {default_config_file} isn't applied, as it "
            f"isn't under torchrun. The script trains with {'; and with '.join(unmet)}. To apply "
            "it, see Accelerate in meshcoord's manual.",
            file=sys.stderr,
        )

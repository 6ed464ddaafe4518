#!/usr/bin/env bash
# with_accelerate_config.sh CONFIG.yaml meshrun [FLAGS] train.py
#
# An Accelerate script never reads its config file. `accelerate launch` does, and passes the
# settings on as variables. Without them, a script that was meant to use FSDP quietly uses DDP.
# So ask it for those variables, and run the command with them.
set -euo pipefail

exported=$(
  accelerate launch --config_file "$1" --num_processes 1 --num_machines 1 --machine_rank 0 \
    --main_process_ip 127.0.0.1 --main_process_port 0 --no_python bash -c 'export -p'
)
eval "$(grep -E '^declare -x (ACCELERATE|FSDP|PARALLELISM_CONFIG|MEGATRON_LM)_' <<<"$exported")"
exec "${@:2}"

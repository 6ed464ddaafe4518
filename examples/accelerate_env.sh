# source accelerate_env.sh CONFIG.yaml
#
# An Accelerate script never reads its config file. `accelerate launch` does, and passes the
# settings on as variables. So ask it for those, and then launch with meshrun as you would with
# torchrun. Without them a script that was meant to use FSDP quietly uses DDP.

accelerate_settings=$(
  accelerate launch --config_file "$1" --num_processes 1 --num_machines 1 --machine_rank 0 \
    --main_process_ip 127.0.0.1 --main_process_port 0 --no_python bash -c 'export -p'
) || return
eval "$(grep -E '^declare -x (ACCELERATE|FSDP|PARALLELISM_CONFIG|MEGATRON_LM)_' <<<"$accelerate_settings")"
unset accelerate_settings

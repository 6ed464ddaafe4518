#!/bin/bash
# MESHCOORD_COORDINATOR=login1:29400 sbatch resilient.sbatch train.py [ARGS...]
#
# The coordinator is outside the allocation, so the job survives the loss of any node: one is kept
# as a spare. Two minutes before the time limit, every rank sees should_stop at the same step, and
# the job goes back into the queue. On preemption Slurm sends the same signal, and requeues by itself.

#SBATCH --nodes=5
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
##SBATCH --gpus-per-node=8
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append

: "${MESHCOORD_COORDINATOR:?must be the address of a running coordinator}"
job="$SLURM_JOB_NAME-$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"

# One agent's end must not end the others.
srun --no-kill --kill-on-bad-exit=0 --wait=0 meshrun --job "$job" --spares 1 --max-restarts 3 "$@"
code=$?

# srun gives the worst code of any agent, even one whose place a spare has taken.
case $(coordinator status "$job" --json) in
  *'"phase": "succeeded"'*) exit 0 ;;
  # Every agent was signalled. To end the job for good, use plain scancel or a stop.
  *'"reason": "every host was signalled'* | *'"reason": "every host has gone'*)
    scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit "$code"

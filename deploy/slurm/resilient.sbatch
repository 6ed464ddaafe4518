#!/bin/bash
# MESHCOORD_COORDINATOR=login1:29400 sbatch resilient.sbatch train.py [ARGS...]
#
# The coordinator is outside the allocation, and one node is kept as a spare. So the job survives
# the loss of any node but the first, on which Slurm runs this script and srun.
#
# Two minutes before the time limit, all ranks stop at one step, their snapshot is written to disk,
# and the job goes back into the queue. It then goes on from there. On preemption Slurm sends the
# same signal, and requeues by itself.

#SBATCH --nodes=5
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
##SBATCH --gpus-per-node=8
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append

: "${MESHCOORD_COORDINATOR:?must be the address of a running coordinator}"
job="$SLURM_JOB_NAME-$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}"
# All nodes must share it. The job's id stays the same when it is requeued.
snapshots="${MESHCOORD_SNAPSHOT_DIR:-$PWD/snapshots-$SLURM_JOB_ID}"

# One agent's end must not end the others.
srun --no-kill --kill-on-bad-exit=0 --wait=0 meshrun --job "$job" --spares 1 --max-restarts 3 \
  --snapshot-dir "$snapshots" --shutdown-timeout 120 "$@"
code=$?

# srun gives the worst code of any agent, even one whose place a spare has taken.
case $(coordinator status "$job" --json) in
  *'"phase": "succeeded"'*) exit 0 ;;
  # Every agent was signalled. To end the job for good, use plain scancel or a stop.
  *'"reason": "every host was signalled'* | *'"reason": "every host has gone'*)
    scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit "$code"

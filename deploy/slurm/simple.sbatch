#!/bin/bash
# sbatch simple.sbatch train.py [ARGS...]
#
# One agent on each node. They find the hosts, the GPUs and each other from Slurm's variables.

#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
##SBATCH --gpus-per-node=8

srun meshrun --max-restarts 3 "$@"

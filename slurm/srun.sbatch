#!/bin/bash
# One task for each GPU. With the environment activated, and your site's options after `sbatch`:
#
#   sbatch slurm/srun.sbatch train_star.py --config wflw --opts data=/datasets/WFLW
#
# Two minutes before its time is up, the job saves, requeues itself, and later continues.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of srun do not take the CPUs over from sbatch.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit python "$@"

#!/bin/bash
# One torchrun for each node. With the environment activated, and your site's options after `sbatch`:
#
#   sbatch slurm/torchrun.sbatch train_star.py --config wflw --opts data=/datasets/WFLW
#
# Two minutes before its time is up, the job saves, requeues itself, and later continues.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export MASTER_ADDR=$SLURMD_NODENAME  # this script runs on the first node
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# SLURM signals only torchrun, which passes USR1 on. It kills ranks that need longer than this; torch 2.11 allows 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=110
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit bash -c '
    exec torchrun --nnodes="$SLURM_NNODES" --node-rank="$SLURM_NODEID" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
        --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
        --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 "$@"' bash "$@"

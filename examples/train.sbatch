#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

export HF_SENTINEL_ON_BAD_ROW=skip
exec hf-sentinel run --restarts 3 --hang-timeout 1800 -- \
    srun --kill-on-bad-exit \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
        --rdzv-backend c10d --rdzv-endpoint "$(hostname):29500" --rdzv-id "$SLURM_JOB_ID" \
        train.py data

#!/usr/bin/env bash
# Train under Slurm, through time limits and pre-emption, from an activated environment.
# Usage: sbatch slurm.sbatch CONFIG [--KEY VALUE...]
#SBATCH --job-name=uniter
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -uo pipefail

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --kill-on-bad-exit torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_host:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m uniter pretrain --config "$@" &
training=$!

# Ask one rank to stop: all save and exit. The launchers are not signalled, as they would give their
# ranks only half a minute. This script runs on the first host, and the job ends when it does.
save() {
    pkill -USR1 --uid "$UID" --oldest --full -- '-u -m uniter pretrain'
    until wait "$training"; status=$?; ! kill -0 "$training" 2>/dev/null; do :; done
}
# USR1 comes five minutes before the limit. TERM is a pre-emption, which Slurm itself requeues, or
# an scancel, which must not be.
trap 'save; exec scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'save; exit "$status"' TERM HUP
wait "$training"

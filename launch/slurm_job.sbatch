#!/usr/bin/env bash
#SBATCH --job-name=adats
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@180
# Submitted by slurm.sh, with the interpreter and then the arguments of python -m adats_jax.main.
# Three minutes before the time limit the tasks get SIGTERM and save, and the job goes back in the queue.
set -uo pipefail

command=("$1" -m adats_jax.main "${@:2}")
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  command+=("--job=$SLURM_ARRAY_TASK_ID")
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # The bare id of one task also names the whole array.
fi
if ((${SLURM_NTASKS:-1} > 1)); then command+=(--distributed); fi

# Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit=1 "--cpus-per-task=${SLURM_CPUS_PER_TASK:-1}" "${command[@]}"
status=$?
if ((status == 143)); then scontrol requeue "$job"; fi
exit "$status"

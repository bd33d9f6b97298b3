#!/usr/bin/env bash
#SBATCH --job-name=adats
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
# Submitted by slurm.sh, with the interpreter and then the arguments of python -m adats_jax.main.
# Three minutes before the time limit this script gets SIGUSR1. It has the tasks save, and requeues the job.
set -uo pipefail

command=("$1" -m adats_jax.main "${@:2}")
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  command+=("--job=$SLURM_ARRAY_TASK_ID")
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # The bare id of one task also names the whole array.
fi
# Slurm 23.02.3 and 23.02.4 set SLURM_NTASKS only if --ntasks was given.
tasks=${SLURM_NTASKS:-$((${SLURM_JOB_NUM_NODES:-1} * ${SLURM_NTASKS_PER_NODE:-1}))}
if ((tasks > 1)); then command+=(--distributed); fi

# srun's status cannot tell a time limit from a failure. After a failure it stops the other tasks, which exit 143;
# at a time limit a task may abort when its leader has gone. So only the signal decides.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$job"' USR1
# Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit=1 "--ntasks=$tasks" "--cpus-per-task=${SLURM_CPUS_PER_TASK:-1}" "${command[@]}" &
step=$!
wait "$step"
status=$?
if $out_of_time; then
  wait "$step" # The signal cut the first wait short.
  status=$?
  if ((status)); then scontrol requeue "$job"; fi
fi
exit "$status"

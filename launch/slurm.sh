#!/usr/bin/env bash
# Submits a job to Slurm, with one process for each GPU.
#
# usage: launch/slurm.sh [--nodes N] [--gpus N] [--sweep] [--sbatch OPTION]... [--dry-run] -- ARGUMENTS...
#
#   --nodes   nodes for each job (1)
#   --gpus    GPUs on each node (1)
#   --sweep   submit a sweep config's jobs as an array, and a job that gathers them when they have ended
#   --sbatch  one more option for sbatch, such as --sbatch=--partition=gpu or --sbatch=--time=08:00:00
#
# ARGUMENTS go to python -m adats_jax.main. PYTHON names the interpreter (.venv/bin/python, else python3).
# Every node must see this folder, the workdir and the interpreter.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=launch/commands.sh
source "$here/commands.sh"

nodes=1 gpus=1 sweep=false sbatch=(--parsable)
parse_options "nodes gpus sbatch+" sweep "$@"
set -- ${JOB[@]+"${JOB[@]}"}
require_count --nodes "$nodes"
require_count --gpus "$gpus"
python=$(find_python "$here")
size=("--nodes=$nodes" "--gpus-per-node=$gpus" "--ntasks-per-node=$gpus" "--ntasks=$((nodes * gpus))")
job=("$here/slurm_job.sbatch" "$python" "$@")

if ! $sweep; then
  run sbatch "${size[@]}" "${sbatch[@]}" "${job[@]}"
  exit
fi
count=$("$python" -m adats_jax.main "$@" --list | wc -l)
submit=(sbatch "--array=0-$((count - 1))" "${size[@]}" "${sbatch[@]}" "${job[@]}")
if $DRY_RUN; then
  quote "${submit[@]}"
  array=ARRAY_JOB_ID
else
  array=$("${submit[@]}")
  printf '%s\n' "$array"
fi
# afterany, so that the report is made, and names what is missing, even if a job fails.
run sbatch "--dependency=afterany:${array%%;*}" --nodes=1 --gpus-per-node=1 --ntasks-per-node=1 --ntasks=1 \
  "${sbatch[@]}" "${job[@]}" --gather

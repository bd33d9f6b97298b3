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

nodes=1 gpus=1 sweep=false options=(--parsable)
while (($#)); do
  TAKEN=1
  case ${1%%=*} in
    --nodes) read_value "$@" && nodes=$VALUE ;;
    --gpus) read_value "$@" && gpus=$VALUE ;;
    --sbatch) read_value "$@" && options+=("$VALUE") ;;
    --sweep) sweep=true ;;
    --dry-run) DRY_RUN=true ;;
    -h | --help) usage && exit ;;
    --) shift && break ;;
    *) die "unknown option $1; arguments for the job go after --" ;;
  esac
  shift "$TAKEN"
done
require_count --nodes "$nodes"
require_count --gpus "$gpus"
python=$(find_python "$here")
size=("--nodes=$nodes" "--gpus-per-node=$gpus" "--ntasks-per-node=$gpus")
job=("$here/slurm_job.sbatch" "$python" "$@")

if ! $sweep; then
  run sbatch "${size[@]}" "${options[@]}" "${job[@]}"
  exit
fi
count=$("$python" -m adats_jax.main "$@" --list | wc -l)
submit=(sbatch "--array=0-$((count - 1))" "${size[@]}" "${options[@]}" "${job[@]}")
if $DRY_RUN; then
  quote "${submit[@]}"
  array=ARRAY_JOB_ID
else
  array=$("${submit[@]}")
  printf '%s\n' "$array"
fi
# afterany, so that the report is made, and names what is missing, even if a job fails.
run sbatch "--dependency=afterany:${array%%;*}" --nodes=1 --gpus-per-node=1 --ntasks-per-node=1 \
  "${options[@]}" "${job[@]}" --gather

#!/usr/bin/env bash
# Runs one job as several processes on this machine's CPU, joined over loopback.
#
# usage: launch/local.sh [--processes N] [--devices N] [--port PORT] [--dry-run] -- ARGUMENTS...
#
#   --processes  how many processes (2)
#   --devices    CPU devices in each (1)
#   --port       the coordinator's port (29500)
#
# ARGUMENTS go to python -m adats_jax.main. PYTHON names the interpreter (.venv/bin/python, else python3).
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=launch/commands.sh
source "$here/commands.sh"

processes=2 devices=1 port=29500
parse_options "processes devices port" "" "$@"
set -- ${JOB[@]+"${JOB[@]}"}
require_count --processes "$processes"
require_count --devices "$devices"
require_count --port "$port"
python=$(find_python "$here")

children=()
trap 'kill -TERM "${children[@]}" 2>/dev/null || true' TERM INT
for ((id = 0; id < processes; id++)); do
  command=(env JAX_PLATFORMS=cpu "JAX_NUM_CPU_DEVICES=$devices" "$python" -m adats_jax.main
    "--coordinator=127.0.0.1:$port" "--num_processes=$processes" "--process_id=$id" "$@")
  if $DRY_RUN; then
    printf '%s &\n' "$(quote "${command[@]}")"
  else
    "${command[@]}" &
    children+=($!)
  fi
done
$DRY_RUN && exit

# When one process fails, the others would wait for it for minutes. They get a moment to finish saving.
status=0 grace=20
while ((${#children[@]})); do
  sleep 0.5 || true
  running=()
  for child in "${children[@]}"; do
    if kill -0 "$child" 2>/dev/null; then
      running+=("$child")
    else
      wait "$child" || { code=$? && status=$((status ? status : code)); }
    fi
  done
  children=(${running[@]+"${running[@]}"})
  if ((status && ${#children[@]} && --grace < 0)); then kill -KILL "${children[@]}" 2>/dev/null || true; fi
done
exit "$status"

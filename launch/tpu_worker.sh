#!/usr/bin/env bash
# Runs on each TPU worker, from the shipped code. tpu.sh calls it with install, start ARGUMENTS..., stop or status.
set -euo pipefail
cd "$(dirname "$0")/.."
state=$HOME/adats-job
mkdir -p "$state"

# The job holds this lock for as long as it lives, which a process id could not show after a reboot.
is_running() {
  ! flock --nonblock "$state/lock" true
}

case $1 in
  install)
    # The TPU images have an older Python than the project needs.
    python3 -m pip install --quiet --user uv
    [[ -x $state/venv/bin/python ]] || python3 -m uv venv --python 3.12 "$state/venv"
    python3 -m uv pip install --quiet --python "$state/venv/bin/python" --constraint launch/jax-constraint.txt \
      --editable '.[experiments]' 'jax[tpu]'
    ;;
  start)
    exec 9>"$state/lock"
    flock --wait 2 9 || { echo "a job is already running on $(hostname)" >&2 && exit 1; }
    rm -f "$state/status"
    # In a session of its own, and with no terminal, the job outlives SSH.
    setsid nohup bash launch/tpu_worker.sh supervise "${@:2}" >>"$state/log" 2>&1 </dev/null &
    ;;
  supervise)
    # A crash in compiled code then leaves a Python traceback in the log too.
    PYTHONFAULTHANDLER=1 "$state/venv/bin/python" -m adats_jax.main --distributed "${@:2}" &
    echo $! >"$state/pid"
    status=0
    wait $! || status=$?
    echo "$status" >"$state/status"
    ;;
  stop)
    if is_running; then kill -TERM "$(cat "$state/pid")"; fi
    flock --wait 120 "$state/lock" true || kill -KILL "$(cat "$state/pid")"
    ;;
  status)
    if is_running; then
      echo "job running"
    elif [[ -f $state/status ]]; then
      echo "job exited $(cat "$state/status")"
    else
      echo "job absent"
    fi
    ;;
  *) echo "unknown command $1" >&2 && exit 2 ;;
esac

"""Run an experiment: train a backbone, cache its features, calibrate, evaluate and report."""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from adats_jax.errors import InputError, check_whole_number
from adats_jax.experiment.extras import require_experiments
from adats_jax.experiment.settings import STAGES
from adats_jax.runtime.console import FAILED, TERMINATED, exit_status, show_progress


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m adats_jax.main",
        description=__doc__,
        epilog="Any config key can be set as --config.train.epochs=10. Running a command again resumes it.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", default="quickstart", help="a config file, or a shipped one by name (quickstart)")
    parser.add_argument("--workdir", help="a local or gs:// folder for everything the run makes (runs/CONFIG)")
    parser.add_argument("--stages", default=",".join(STAGES), help="the stages to run (%(default)s)")
    parser.add_argument("--download", action="store_true", help="only download and prepare the datasets")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="KEY=A,B,...",
        help="run at each value of a config key, for one table and one plot; give it again for another key",
    )
    grid = parser.add_argument_group("grids of jobs", "Without these, a config such as paper_sweep runs every job.")
    choice = grid.add_mutually_exclusive_group()
    choice.add_argument("--list", action="store_true", help="list the jobs, and which have finished")
    choice.add_argument("--job", type=int, metavar="INDEX", help="run one job")
    choice.add_argument("--gather", action="store_true", help="make one report of the finished jobs")
    hosts = parser.add_argument_group("several processes")
    hosts.add_argument("--distributed", action="store_true", help="let JAX find its cluster (Cloud TPU, Slurm)")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="or name process 0's address")
    hosts.add_argument("--num_processes", type=int, metavar="N")
    hosts.add_argument("--process_id", type=int, metavar="I")
    return parser


def _overrides(arguments: list[str]) -> dict[str, str]:
    """Parse --config.KEY=VALUE and --config.KEY VALUE into text by key. A key with no value is set to true."""
    overrides = {}
    while arguments:
        flag, has_value, text = arguments.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise InputError(f"unknown argument {flag}; see --help")
        if not has_value:
            value_follows = arguments and not arguments[0].startswith("--")
            text = arguments.pop(0) if value_follows else "true"
        overrides[flag.removeprefix("--config.")] = text
    return overrides


def _join_cluster(flags: argparse.Namespace) -> None:
    from adats_jax.experiment.training import cluster

    explicit = flags.coordinator, flags.num_processes, flags.process_id
    if any(value is not None for value in explicit):
        if None in explicit or not 0 <= flags.process_id < flags.num_processes:
            raise InputError("--coordinator, --num_processes and --process_id (from 0) go together")
    elif not flags.distributed:
        return
    cluster.join(flags.coordinator, flags.num_processes, flags.process_id)
    if not cluster.is_leader():
        show_progress(logging.ERROR)


def _run(flags: argparse.Namespace, overrides: dict[str, str]) -> None:
    require_experiments()
    from adats_jax.experiment.config import load_config

    stages = flags.stages.split(",")
    unknown = sorted(set(stages) - set(STAGES))
    if unknown:
        raise InputError(f"there is no stage {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    config = load_config(flags.config)

    from adats_jax.experiment import remote, sweeps
    from adats_jax.experiment.pipeline import prepare_data, run_experiment
    from adats_jax.runtime.compilation import use_persistent_cache

    workdir = remote.as_path(flags.workdir or f"runs/{Path(flags.config).stem}")
    is_grid = sweeps.is_grid(config)
    if not is_grid and (flags.list or flags.gather or flags.job is not None):
        raise InputError(f"--list, --job and --gather need a sweep config, and {flags.config} is not one")
    jobs = sweeps.expand(config, overrides, flags.sweep)
    if flags.list:
        print(sweeps.list_jobs(jobs, workdir))
        return
    chosen = [] if flags.gather else jobs
    if flags.job is not None:
        chosen = [jobs[check_whole_number(flags.job, "--job", 0, len(jobs) - 1)]]

    _join_cluster(flags)
    use_persistent_cache(is_alone=not (flags.distributed or flags.coordinator))
    with remote.reporting_store_errors():
        if flags.download:
            for job in chosen:
                prepare_data(job.settings)
        elif flags.sweep:
            sweeps.run_sweep(jobs, workdir, stages)
        else:
            for job in chosen:
                run_experiment(job.settings, workdir / job.name, stages)
            if is_grid and flags.job is None and "report" in stages:
                sweeps.gather(jobs, workdir)


def main(arguments: Sequence[str] | None = None) -> int:
    flags, rest = _parser().parse_known_args(arguments)
    show_progress(logging.INFO)
    from adats_jax.runtime.preemption import Preempted, stop_at_once

    is_in_cluster = flags.distributed or flags.coordinator
    try:
        with stop_at_once():
            status = exit_status(lambda: _run(flags, _overrides(rest)))
    except Preempted:
        print("Stopped. Finished work is saved; the same command resumes.", file=sys.stderr)
        status = TERMINATED
    except (Exception, SystemExit):
        if not is_in_cluster:
            raise
        traceback.print_exc()
        status = FAILED
    if status and is_in_cluster:
        # An orderly exit would wait for the other processes, which may be waiting for this one.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


if __name__ == "__main__":
    sys.exit(main())

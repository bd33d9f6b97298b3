"""A grid of runs: one job for each dataset, backbone, loss and seed, and one report for them all."""

import copy
import dataclasses
import itertools
import logging
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from adats_jax.errors import InputError
from adats_jax.experiment import scoring, stages
from adats_jax.experiment.config import convert, load_config, override, to_settings
from adats_jax.experiment.lock import hold_workdir
from adats_jax.experiment.plan import Member, Plan
from adats_jax.experiment.reporting import write_experiment_report
from adats_jax.experiment.results import read_plan, write_results
from adats_jax.experiment.settings import RunSettings, Settings
from adats_jax.experiment.training import cluster

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Grid:
    configs: tuple[str, ...] = ("cifar100",)
    backbones: tuple[str, ...] = ("resnet50",)
    losses: tuple[str, ...] = ("cross_entropy",)
    seeds: tuple[int, ...] = (0,)


@dataclasses.dataclass(frozen=True)
class Job:
    group: str  # Jobs that differ only in their seed share this, and make an ensemble.
    settings: Settings

    @property
    def name(self) -> str:
        return f"{self.group}-seed{self.settings.seeds[0]}"


def is_sweep(config: Any) -> bool:
    return "sweep" in config


def expand(config: ConfigDict, overrides: dict[str, str]) -> list[Job]:
    """Keys under `sweep` change the grid. Any other key changes every job."""
    shared = dict(config.get("overrides", ()))
    for key, text in overrides.items():
        if key.startswith("sweep."):
            override(config, key, text)
        else:
            shared[key] = text
    for key, axis in (("model.name", "backbones"), ("train.loss", "losses"), ("seeds", "seeds")):
        if key in shared:
            raise InputError(f"in a sweep, config.{key} comes from config.sweep.{axis}; set that instead")
    grid = convert(_Grid, config.sweep, "config.sweep")
    bases = {name: load_config(name) for name in grid.configs}
    jobs = []
    for name, backbone, loss, seed in itertools.product(*dataclasses.astuple(grid)):
        job = copy.deepcopy(bases[name])
        for key, value in (shared | {"model.name": backbone, "train.loss": loss, "seeds": (seed,)}).items():
            override(job, key, value)
        settings = to_settings(job)
        jobs.append(Job(f"{epath.Path(name).stem}-{settings.model.label}-{loss}", settings))
    if not jobs or len({job.name for job in jobs}) < len(jobs):
        raise InputError("each axis of config.sweep needs at least one entry, and no entry twice")
    return jobs


def _results_depend_on(settings: Settings) -> Settings:
    return dataclasses.replace(settings, run=RunSettings(), data=dataclasses.replace(settings.data, data_dir=""))


def finished_plan(job: Job, workdir: epath.Path) -> Plan | None:
    """None unless the job's workdir holds results of these very settings."""
    plan = read_plan(workdir / job.name)
    return plan if plan is not None and _results_depend_on(plan.settings) == _results_depend_on(job.settings) else None


def list_jobs(jobs: list[Job], workdir: epath.Path) -> str:
    states = ("finished" if finished_plan(job, workdir) else "to do" for job in jobs)
    return "\n".join(
        f"{index}\t{job.name}\t{state}" for index, (job, state) in enumerate(zip(jobs, states, strict=True))
    )


def gather(jobs: list[Job], workdir: epath.Path) -> None:
    """Report on the finished jobs, with an ensemble of each group's seeds. Needs no images."""
    plans, rows, missing = [], [], []
    with hold_workdir(workdir):
        for group, grouped in itertools.groupby(jobs, lambda job: job.group):
            found = {job.name: finished_plan(job, workdir) for job in grouped}
            done = [plan for plan in found.values() if plan is not None]
            missing += [name for name, plan in found.items() if plan is None]
            if len({plan.sets for plan in done}) > 1:
                raise InputError(f"the jobs of {group} were run on different data; run them again on the same")
            if not done:
                continue
            members = tuple(member for plan in done for member in plan.members)
            settings = dataclasses.replace(done[0].settings, seeds=tuple(member.seed for member in members))
            plans.append(dataclasses.replace(done[0], workdir=workdir, settings=settings, members=members))
            scored: list[Member] = list(members)
            for plan in done:  # Jobs that an earlier release finished may lack today's fits and scores.
                stages.calibrate(plan, [one.members for one in plan.by_backbone()])
                scoring.evaluate(plan, list(plan.members))
            if len(done) < len(found) and len(found) > 1 and settings.evaluate.ensemble:
                missing.append(f"{group}-ensemble")
            elif (ensemble := plans[-1].ensemble()) is not None:
                stages.calibrate(plans[-1], [(ensemble,)])
                scoring.evaluate(plans[-1], [ensemble])
                scored.append(ensemble)
            rows += scoring.collect_rows(plans[-1], scored)
        if not plans:
            raise InputError(f"none of the {len(jobs)} jobs has finished in {workdir} with this config; see --list")
        if missing:
            _logger.warning("Missing: %s", ", ".join(missing))
        if cluster.is_leader():
            write_results(workdir, rows, jobs=[job.name for job in jobs], missing=missing)
            write_experiment_report(workdir, plans, rows, missing)
        cluster.barrier("gathered")

"""A grid of runs: one job for each dataset, backbone, loss and seed, and one report for them all."""

import copy
import dataclasses
import itertools
import logging
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from adats_jax.errors import InputError
from adats_jax.experiment.config import convert, load_config, override, to_settings
from adats_jax.experiment.lock import hold_workdir
from adats_jax.experiment.plan import Plan
from adats_jax.experiment.results import describe_code, has_current_features, read_plan, write_results
from adats_jax.experiment.settings import CalibrateSettings, RunSettings, Settings
from adats_jax.experiment.stages.calibrate import calibrate
from adats_jax.experiment.stages.evaluate import collect, evaluate
from adats_jax.experiment.stages.report import write_experiment_report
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
    """The jobs of a grid. Overrides of keys under `sweep` change the grid, and any others change every job."""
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
    for name, backbone, loss, seed in itertools.product(grid.configs, grid.backbones, grid.losses, grid.seeds):
        job = copy.deepcopy(bases[name])
        own = {"model.name": backbone, "train.loss": loss, "seeds": (seed,)}
        for key, value in (shared | own).items():
            override(job, key, value)
        settings = to_settings(job)
        jobs.append(Job(f"{epath.Path(name).stem}-{settings.model.label}-{loss}", settings))
    if not jobs or len({job.name for job in jobs}) < len(jobs):
        raise InputError("each axis of config.sweep needs at least one entry, and no entry twice")
    return jobs


def _features_depend_on(settings: Settings) -> Settings:
    """The settings, with those that do not affect a job's features reset, for comparison.

    Gathering fits whatever a job lacks, so the methods and their options may differ.
    """
    data = dataclasses.replace(settings.data, data_dir="")
    copies = settings.calibrate.augmented_copies if settings.calibrate.augmented else 0
    return dataclasses.replace(
        settings, run=RunSettings(), data=data, calibrate=CalibrateSettings(augmented_copies=copies)
    )


def finished_plan(job: Job, workdir: epath.Path) -> Plan | None:
    """A finished job's plan. None unless its workdir holds the networks and features of these settings and code."""
    plan = read_plan(workdir / job.name)
    if plan is None or _features_depend_on(plan.settings) != _features_depend_on(job.settings):
        return None
    if not has_current_features(workdir / job.name, job.settings):
        return None
    return dataclasses.replace(plan, settings=job.settings)


def list_jobs(jobs: list[Job], workdir: epath.Path) -> str:
    lines = []
    for index, job in enumerate(jobs):
        state = "finished" if finished_plan(job, workdir) else "to do"
        lines.append(f"{index}\t{job.name}\t{state}")
    return "\n".join(lines)


def gather(jobs: list[Job], workdir: epath.Path) -> None:
    """Report on the finished jobs, with an ensemble of each group's seeds. Needs no images."""
    plans = []
    scored = []
    missing = []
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
            combined = dataclasses.replace(done[0], workdir=workdir, settings=settings, members=members)
            plans.append(combined)
            for plan in done:  # A job lacks fits and scores if their settings or their code have changed.
                calibrate(plan)
                evaluate(plan, plan.fits())
                scored += collect(plan, plan.fits())
            if len(done) < len(found) and len(found) > 1 and settings.evaluate.ensemble:
                missing.append(f"{group}-ensemble")
                continue
            ensemble = combined.ensemble()
            if ensemble is not None:
                calibrate(dataclasses.replace(combined, members=()), ensemble)
                evaluate(combined, [ensemble])
                scored += collect(combined, [ensemble])
        if not plans:
            raise InputError(f"none of the {len(jobs)} jobs has finished in {workdir} with this config; see --list")
        if missing:
            _logger.warning("Missing: %s", ", ".join(missing))
        if cluster.is_leader():
            rows = [one.row for one in scored]
            code = describe_code(jobs[0].settings)
            write_results(workdir, rows, code=code, jobs=[job.name for job in jobs], missing=missing)
            write_experiment_report(workdir, plans, scored, missing)
        cluster.barrier("gathered")

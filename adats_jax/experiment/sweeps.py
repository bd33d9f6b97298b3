"""Sweeps: one job for each combination of the values of some config keys, and one report for them all.

- `--sweep` names any keys. Its jobs share one workdir, and so every stage that those keys leave alone.
- A config with the key `sweep` is the paper's grid. Each job has a folder of its own, so that a cluster can run them
  side by side, and the report has the paper's tables.
"""

import copy
import dataclasses
import itertools
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from adats_jax.errors import InputError
from adats_jax.experiment import remote
from adats_jax.experiment.config import convert, load_config, override, to_settings
from adats_jax.experiment.lock import hold_workdir
from adats_jax.experiment.pipeline import run_stages
from adats_jax.experiment.plan import Plan
from adats_jax.experiment.results import describe_code, describe_plan, has_current_features, read_plan, write_results
from adats_jax.experiment.settings import CalibrateSettings, RunSettings, Settings
from adats_jax.experiment.stages.calibrate import calibrate
from adats_jax.experiment.stages.evaluate import collect, evaluate
from adats_jax.experiment.stages.report import write_experiment_report
from adats_jax.experiment.tables.sweep import Setting, sweep_plot, sweep_table
from adats_jax.experiment.training import cluster
from adats_jax.report.rendering import FORMATS, as_text

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")
_KEYS_OF_GRID = {"model.name": "backbones", "train.loss": "losses", "seeds": "seeds"}  # And the axis of each.
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Grid:
    configs: tuple[str, ...] = ("cifar100",)
    backbones: tuple[str, ...] = ("resnet50",)
    losses: tuple[str, ...] = ("cross_entropy",)
    seeds: tuple[int, ...] = (0,)


class Job(NamedTuple):
    values: dict[str, Any]  # Of the swept keys.
    settings: Settings
    group: str = ""  # The jobs of a grid that differ only in their seed share this, and make an ensemble.

    @property
    def name(self) -> str:
        """That of its folder in the workdir. Outside a grid it is empty, and the job runs in the workdir itself."""
        return self.group and f"{self.group}-seed{self.settings.seeds[0]}"


def is_grid(config: ConfigDict) -> bool:
    return "sweep" in config


def _combinations(config: ConfigDict, fixed: Mapping[str, Any], axes: Mapping[str, Sequence[Any]]) -> Iterator[Job]:
    """With no axes, there is one job."""
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        changed = copy.deepcopy(config)
        for key, value in {**fixed, **values}.items():
            override(changed, key, value)
        yield Job(values, to_settings(changed))


def _axes_of_flags(sweeps: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for sweep in sweeps:
        key, _, text = sweep.removeprefix("config.").partition("=")
        values = [value.strip() for value in _COMMA_OUTSIDE_BRACKETS.split(text)]
        if len(values) < 2 or not all(values) or key in axes:
            raise InputError(
                f"--sweep is {sweep}, but takes each key once, with two or more values: calibrate.paper_latent=2,16,64"
            )
        axes[key] = values
    return axes


def _grid_jobs(config: ConfigDict, overrides: Mapping[str, str]) -> list[Job]:
    """Overrides of keys under `sweep` change the grid, and any others change every job."""
    fixed = dict(config.get("overrides", ()))
    for key, text in overrides.items():
        if key.startswith("sweep."):
            override(config, key, text)
        else:
            fixed[key] = text
    grid = convert(_Grid, config.sweep, "config.sweep")
    axes = {}
    for key, axis in _KEYS_OF_GRID.items():
        if key in fixed:
            raise InputError(f"in a sweep, config.{key} comes from config.sweep.{axis}; set that instead")
        axes[key] = getattr(grid, axis)
    return [
        job._replace(group=f"{epath.Path(name).stem}-{job.settings.model.label}-{job.settings.train.loss}")
        for name in grid.configs
        for job in _combinations(load_config(name), fixed, axes)
    ]


def expand(config: ConfigDict, overrides: Mapping[str, str], sweeps: Sequence[str] = ()) -> list[Job]:
    """The jobs of a command. All are checked before any work starts."""
    if is_grid(config):
        if sweeps:
            raise InputError("--sweep takes the config of a single run, and this one is a grid of jobs")
        jobs = _grid_jobs(config, overrides)
    else:
        jobs = list(_combinations(config, overrides, _axes_of_flags(sweeps)))
    if not jobs:
        raise InputError("each axis of config.sweep needs at least one entry")
    if len({job.name or job.settings for job in jobs}) < len(jobs):
        raise InputError("two values of the sweep mean the same; leave one out")
    return jobs


def _write_report(folder: epath.Path, settings: list[Setting]) -> None:
    table = sweep_table(settings)
    plot = sweep_plot(settings)
    for suffix, render in FORMATS.items():
        remote.write_file(folder / f"table{suffix}", render(table).encode())
    for kind in ("png", "pdf"):
        remote.write_file(folder / f"plot.{kind}", plot.render(kind))
    print(as_text(table), flush=True)
    _logger.info("Wrote the table and the plot in %s", folder)


def run_sweep(jobs: list[Job], workdir: epath.Path, wanted: Collection[str]) -> None:
    """Run the jobs of `--sweep`, and write their table and plot."""
    folder = workdir / "sweeps" / "+".join(jobs[0].values)
    settings = []
    runs = []
    with hold_workdir(workdir):
        for values, variant, _ in jobs:
            _logger.info("With %s:", ", ".join(f"{key}={value}" for key, value in values.items()))
            plan, _, scored = run_stages(variant, workdir, wanted)
            settings.append(Setting(values, scored))
            runs.append({"values": values, **describe_plan(plan)})
        if settings[0].scored:
            rows = [one.row | {"values": setting.values} for setting in settings for one in setting.scored]
            write_results(folder, rows, code=describe_code(jobs[0].settings), runs=runs)
            if "report" in wanted:
                _write_report(folder, settings)
        cluster.barrier("swept")


def _features_depend_on(settings: Settings) -> Settings:
    """The settings, with those that do not affect a job's features reset, for comparison.

    Gathering fits whatever a job lacks, so the methods and their options may differ.
    """
    data = dataclasses.replace(settings.data, data_dir="")
    views = settings.calibrate.augmented_copies if settings.calibrate.augmented else 0
    return dataclasses.replace(
        settings, run=RunSettings(), data=data, calibrate=CalibrateSettings(augmented_copies=views)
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

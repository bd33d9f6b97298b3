"""`--sweep`: one config at several values of any of its keys, with one table and one plot.

All the runs use one workdir. What is stored there is named by its inputs, so they share whatever a key leaves alone.
"""

import copy
import itertools
import logging
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from etils import epath
from ml_collections import ConfigDict

from adats_jax.errors import InputError
from adats_jax.experiment import remote
from adats_jax.experiment.config import override, to_settings
from adats_jax.experiment.lock import hold_workdir
from adats_jax.experiment.pipeline import run_stages
from adats_jax.experiment.results import describe_code, describe_plan, write_results
from adats_jax.experiment.settings import Settings
from adats_jax.experiment.tables.sweep import Setting, sweep_plot, sweep_table
from adats_jax.experiment.training import cluster
from adats_jax.report.rendering import FORMATS, as_text

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^(\[]*[)\]])")
_logger = logging.getLogger(__name__)


class Variant(NamedTuple):
    values: dict[str, str]  # By key, as they were typed.
    settings: Settings


def _parse(sweeps: Sequence[str]) -> dict[str, list[str]]:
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


def expand(config: ConfigDict, sweeps: Sequence[str]) -> list[Variant]:
    """One variant for each combination of the swept values. All are checked before any work starts."""
    axes = _parse(sweeps)
    variants = []
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        changed = copy.deepcopy(config)
        for key, value in values.items():
            override(changed, key, value)
        variants.append(Variant(values, to_settings(changed)))
    if len({variant.settings for variant in variants}) < len(variants):
        raise InputError("two values of --sweep mean the same; leave one out")
    return variants


def _write_report(folder: epath.Path, settings: list[Setting]) -> None:
    table = sweep_table(settings)
    plot = sweep_plot(settings)
    for suffix, render in FORMATS.items():
        remote.write_file(folder / f"table{suffix}", render(table).encode())
    for kind in ("png", "pdf"):
        remote.write_file(folder / f"plot.{kind}", plot.render(kind))
    print(as_text(table), flush=True)
    _logger.info("Wrote the table and the plot in %s", folder)


def run_sweep(variants: list[Variant], workdir: epath.Path, wanted: Collection[str]) -> None:
    folder = workdir / "sweeps" / "+".join(variants[0].values)
    settings = []
    runs = []
    with hold_workdir(workdir):
        for values, variant in variants:
            _logger.info("With %s:", ", ".join(f"{key}={value}" for key, value in values.items()))
            plan, _, scored = run_stages(variant, workdir, wanted)
            settings.append(Setting(values, scored))
            runs.append({"values": values, **describe_plan(plan)})
        if settings[0].scored:
            rows = [one.row | {"values": setting.values} for setting in settings for one in setting.scored]
            write_results(folder, rows, code=describe_code(variants[0].settings), runs=runs)
            if "report" in wanted:
                _write_report(folder, settings)
        cluster.barrier("swept")

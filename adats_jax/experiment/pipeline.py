"""One run, stage by stage."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from etils import epath

from adats_jax.calibrators.methods import BASELINE_METHOD, find_method
from adats_jax.errors import InputError
from adats_jax.experiment import remote
from adats_jax.experiment.backbones.flax_modules import Variables
from adats_jax.experiment.classifier import check_replaceable, write_classifier
from adats_jax.experiment.code import current_code
from adats_jax.experiment.lock import hold_workdir
from adats_jax.experiment.members import plan_members
from adats_jax.experiment.plan import Plan
from adats_jax.experiment.results import describe_code, describe_plan, write_results
from adats_jax.experiment.run_inputs import RunInputs
from adats_jax.experiment.settings import STAGES, Settings
from adats_jax.experiment.stages.calibrate import calibrate
from adats_jax.experiment.stages.evaluate import Scored, collect, evaluate
from adats_jax.experiment.stages.extract import extract
from adats_jax.experiment.stages.report import write_experiment_report
from adats_jax.experiment.stages.train import final_weights, train
from adats_jax.experiment.training import cluster, estimate
from adats_jax.experiment.training.checkpoints import whole_steps

_CLASSIFIER = "classifier"
_logger = logging.getLogger(__name__)


class Run(NamedTuple):
    plan: Plan
    inputs: RunInputs
    scored: list[Scored]  # It is empty unless the stages reach the scores, and on every process but the leader.


def prepare_data(settings: Settings) -> None:
    """Download and prepare every dataset that a run reads."""
    sets = RunInputs(settings, will_train=False).images
    _logger.info("All %d sets of images are ready.", len(sets))


def run_stages(settings: Settings, workdir: epath.Path, wanted: Collection[str]) -> Run:
    """Run the `wanted` stages, except for the report."""
    current_code(settings)  # Before anything slow, so that the digests are of the code that was imported.
    for method in settings.calibrate.methods:  # A wrong import path is found before any training.
        find_method(method)
    inputs = RunInputs(settings, will_train="train" in wanted and not remote.exists(workdir / "backbones"))
    members = plan_members(workdir, settings, inputs.networks.specs)
    untrained = [member for member in members if not member.is_trained()]
    if "train" in wanted and not settings.model.weights and not inputs.was_announced:
        estimate.announce(settings, inputs.networks.to_train, inputs.splits.size("train"), len(untrained))
    # Training alone needs no evaluation set. Any other run makes sure of them all before it trains.
    sets = () if set(wanted) == {"train"} else tuple(images.spec for images in inputs.images)
    plan = Plan(
        workdir=workdir,
        settings=settings,
        sets=sets,
        members=members,
        train_rows=inputs.splits.size("train"),
        calibration_rows=inputs.splits.size("calibration"),
    )
    if "train" in wanted:
        train(plan, inputs)
    if "extract" in wanted:
        extract(plan, inputs)
    if set(wanted) <= {"train", "extract"}:
        return Run(plan, inputs, [])
    ensemble = plan.ensemble()
    evaluated = plan.fits() + ([] if ensemble is None else [ensemble])
    if "calibrate" in wanted:
        calibrate(plan, ensemble)
    if "evaluate" in wanted:
        evaluate(plan, evaluated)
    has_scores = cluster.is_leader() and ("evaluate" in wanted or "report" in wanted)
    return Run(plan, inputs, collect(plan, evaluated) if has_scores else [])


def _export(run: Run, variables: Variables, recommended: str) -> None:
    """Write the first seed's network with the recommended calibrator, or one temperature if that is not stored."""
    stored = {method.label: method for method in run.plan.methods if method.is_stored}
    method = stored.get(recommended, stored[BASELINE_METHOD])
    folder = run.plan.workdir / _CLASSIFIER
    calibrator = run.plan.members[0].calibrator(method)
    splits = run.inputs.splits
    value_ranges = splits.source.value_ranges()
    write_classifier(folder, run.inputs.networks.to_train, variables, splits.class_names, calibrator, value_ranges)
    _logger.info("Wrote the network, calibrated by %s, in %s", method.label, folder)


def _check_export(settings: Settings, folder: epath.Path) -> None:
    check_replaceable(folder)
    if Path(settings.model.initial_weights).expanduser().resolve().is_relative_to(Path(folder).resolve()):
        raise InputError(f"this run would replace its own initial weights, in {folder}; give it another --workdir")


def _weights_to_export(run: Run) -> Variables | None:
    """The first seed's weights, or None if its checkpoints are gone. Every process takes part in reading them."""
    member = run.plan.members[0]
    if cluster.ask_leader(lambda: bool(whole_steps(member.folder))):
        return final_weights(member, run.inputs)
    _logger.warning(
        "The checkpoints in %s are gone, so %s/ is not written for this report.", member.folder, _CLASSIFIER
    )
    return None


def run_experiment(settings: Settings, workdir: epath.Path, wanted: Collection[str] = STAGES) -> None:
    exports = "report" in wanted and bool(settings.model.initial_weights)
    if exports:
        _check_export(settings, workdir / _CLASSIFIER)
    with hold_workdir(workdir):
        run = run_stages(settings, workdir, wanted)
        weights = _weights_to_export(run) if exports else None
        if run.scored:
            rows = [one.row for one in run.scored]
            write_results(workdir, rows, code=describe_code(settings), **describe_plan(run.plan))
        if run.scored and "report" in wanted:
            recommended = write_experiment_report(workdir, [run.plan], run.scored)
            if weights is not None:
                _export(run, weights, recommended)
        cluster.barrier("finished")

"""One run, stage by stage."""

from collections.abc import Collection

from etils import epath

from adats_jax.calibrators.methods import find_method
from adats_jax.experiment import estimate, scoring, stages
from adats_jax.experiment.inputs import Inputs
from adats_jax.experiment.lock import hold_workdir
from adats_jax.experiment.plan import Member, Plan, plan_members
from adats_jax.experiment.reporting import write_experiment_report
from adats_jax.experiment.results import describe_plan, write_results
from adats_jax.experiment.settings import STAGES, Settings
from adats_jax.experiment.training import cluster


def _run_stages(settings: Settings, workdir: epath.Path, wanted: Collection[str]) -> None:
    for method in settings.calibrate.methods:  # A wrong import path is found before any training.
        find_method(method)
    inputs = Inputs(settings, will_train="train" in wanted)
    members = plan_members(workdir, settings, inputs.networks.specs)
    untrained = [member for member in members if not member.is_trained()]
    if "train" in wanted and not settings.model.weights and not inputs.was_announced:
        estimate.announce(settings, inputs.networks.to_train, inputs.splits.size("train"), len(untrained))
    # Training alone needs no evaluation set. Any other run makes sure of them all before it trains.
    sets = () if set(wanted) == {"train"} else tuple(images.spec for images in inputs.images)
    plan = Plan(workdir, settings, sets, members, inputs.splits.size("train"), inputs.splits.size("calibration"))
    if "train" in wanted:
        stages.train(plan, inputs)
    if "extract" in wanted:
        stages.extract(plan, inputs)
    if set(wanted) <= {"train", "extract"}:
        return
    ensemble = plan.ensemble()
    pooled: list[Member] = [] if ensemble is None else [ensemble]
    if "calibrate" in wanted:
        stages.calibrate(plan, [*(one.members for one in plan.by_backbone()), *((member,) for member in pooled)])
    if "evaluate" in wanted:
        scoring.evaluate(plan, [*members, *pooled])
    if cluster.is_leader() and ("evaluate" in wanted or "report" in wanted):
        rows = scoring.collect_rows(plan, [*members, *pooled])
        write_results(workdir, rows, **describe_plan(plan))
        if "report" in wanted:
            write_experiment_report(workdir, [plan], rows)
    cluster.barrier("finished")


def run_experiment(settings: Settings, workdir: epath.Path, wanted: Collection[str] = STAGES) -> None:
    with hold_workdir(workdir):
        _run_stages(settings, workdir, wanted)

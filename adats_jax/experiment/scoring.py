"""The evaluate stage: every method on every set, one set at a time."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.internal import only_tempers
from adats_jax.calibrators.methods import ADAPTED_SUFFIX, AUGMENTED_SUFFIX
from adats_jax.errors import InputError
from adats_jax.evaluation.predictions import UNCALIBRATED, Prediction, predict_all
from adats_jax.evaluation.scores import score_probabilities
from adats_jax.experiment import remote
from adats_jax.experiment.paper import PAPER_METHODS
from adats_jax.experiment.plan import Ensemble, Member, Plan, SetSpec, loss_label
from adats_jax.experiment.stages import announce_stage, load_calibrators
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.progress import progress_bar
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.batch import MIN_ROWS

Row = dict[str, Any]
_Loader = Callable[[Member], dict[str, Calibrator]]


def _with_adapted(
    plan: Plan, spec: SetSpec, calibrators: dict[str, Calibrator], outputs: ClassifierOutputs
) -> dict[str, Calibrator]:
    """Each corrupted set is adapted to alone, without its labels or class shares. The paper's methods are left be."""
    if not plan.settings.evaluate.adapted or spec.role != "corrupted" or len(outputs) < MIN_ROWS:
        return calibrators
    ours = (label for label in calibrators if label not in PAPER_METHODS and AUGMENTED_SUFFIX not in label)
    return calibrators | {
        label + ADAPTED_SUFFIX: calibrators[label].adapt(outputs.logits, outputs.features) for label in ours
    }


def _score_set(plan: Plan, member: Member, spec: SetSpec, calibrators: _Loader) -> list[Row]:
    outputs, bins = member.outputs(spec), plan.settings.evaluate.bins
    is_ensemble = isinstance(member, Ensemble)

    def row(method: str, ensemble: str | None, prediction: Prediction, has_logits: bool) -> Row:
        scaled = outputs.logits / prediction.temperatures[:, None] if has_logits else None
        return {
            "dataset": spec.name,
            "method": method,
            "seed": None if is_ensemble else member.seed,
            "ensemble": ensemble,
            "trained_on": plan.with_role("test")[0].name,
            "backbone": member.backbone,
            "loss": loss_label(plan.settings),
            "role": spec.role,
            "corruption": spec.corruption,
            "severity": spec.severity,
            "rows": len(outputs),
            **score_probabilities(prediction.probabilities, outputs.labels, None, bins, scaled),
            "mean_temperature": float(prediction.temperatures.mean(dtype=np.float64)),
        }

    rows, own = [], _with_adapted(plan, spec, calibrators(member), outputs)
    for method, prediction in predict_all(own, outputs).items():
        # Dempster-Shafer reads the size of the logits, which pooling and fusing do not keep.
        has_logits = not is_ensemble and (method == UNCALIBRATED or only_tempers(own[method]))
        rows.append(row(method, "pooled" if is_ensemble else None, prediction, has_logits))
    if isinstance(member, Ensemble):
        loaded = ((calibrators(one), one.outputs(spec)) for one in member.members)
        each = [predict_all(_with_adapted(plan, spec, fitted, theirs), theirs) for fitted, theirs in loaded]
        for method in each[0]:
            mean = Prediction(*(np.mean(part, axis=0) for part in zip(*(one[method] for one in each), strict=True)))
            rows.append(row(method, "members", mean, False))
    return rows


def evaluate(plan: Plan, members: list[Member]) -> None:
    """Processes share out the sets, and each uses its own devices."""
    key = plan.scores_key
    wanted = [(member, spec) for member in members for spec in plan.evaluation_sets]
    # A user's method may have changed in any file that it imports, so its scores are never reused.
    may_reuse = all(method.is_stored for method in plan.methods)
    missing = cluster.pending(wanted, lambda pair: may_reuse and remote.exists(pair[0].scores_path(pair[1], key)))
    announce_stage("evaluate", len(missing), len(wanted))
    calibrators = functools.cache(functools.partial(load_calibrators, plan))
    for member, spec in progress_bar(cluster.my_share(missing), unit="set"):
        scores = {"version": 1, "rows": _score_set(plan, member, spec, calibrators)}
        remote.write_json(member.scores_path(spec, key), scores)
    cluster.barrier("evaluated")


def collect_rows(plan: Plan, members: list[Member]) -> list[Row]:
    rows, key = [], plan.scores_key
    for member in members:
        for spec in plan.evaluation_sets:
            if not remote.exists(member.scores_path(spec, key)):
                raise InputError(f"{spec.name} has not been scored with this config; run the evaluate stage first")
            rows += json.loads(member.scores_path(spec, key).read_text())["rows"]
    return rows

"""The evaluate stage: every method on every set, one set at a time."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.internal import only_tempers
from adats_jax.calibrators.methods import ADAPTED_SUFFIX, AUGMENTED_SUFFIX
from adats_jax.errors import InputError
from adats_jax.evaluation.bootstrap import Resampled, ece_if_calibrated, resample
from adats_jax.evaluation.predictions import UNCALIBRATED, Prediction, predict_all
from adats_jax.evaluation.score_table import RowScores, score_rows, total_scores, with_log_evidence
from adats_jax.experiment import remote
from adats_jax.experiment.calibrating import load_calibrators
from adats_jax.experiment.plan import Ensemble, Member, Plan, SetSpec, loss_label
from adats_jax.experiment.published import PAPER_METHODS
from adats_jax.experiment.stages import announce_stage
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.cluster import progress_bar
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.monitoring.batch import MIN_ROWS

Row = dict[str, Any]
FLOOR = "ece_if_calibrated"
_Loader = Callable[[Member], dict[str, Calibrator]]


class Scored(NamedTuple):
    """One method on one set. Every method gets the same resamples of the set's rows, so any two can be paired."""

    row: Row  # As in results.json.
    resampled: Resampled


def _with_adapted(
    plan: Plan, spec: SetSpec, calibrators: dict[str, Calibrator], outputs: ClassifierOutputs
) -> dict[str, Calibrator]:
    """Each corrupted set is adapted to alone, without its labels or class shares. The paper's methods are left be."""
    if not plan.settings.evaluate.adapted or spec.role != "corrupted" or len(outputs) < MIN_ROWS:
        return calibrators
    ours = (
        label for label in calibrators if label not in (*PAPER_METHODS, "adats-paper") and AUGMENTED_SUFFIX not in label
    )
    return calibrators | {
        label + ADAPTED_SUFFIX: calibrators[label].adapt(outputs.logits, outputs.features) for label in ours
    }


def _score_set(plan: Plan, member: Member, spec: SetSpec, calibrators: _Loader) -> list[Scored]:
    outputs = member.outputs(spec)
    bins = plan.settings.evaluate.bins
    is_ensemble = isinstance(member, Ensemble)

    rows: list[Row] = []
    by_image: list[RowScores] = []

    def add(method: str, ensemble: str | None, prediction: Prediction, has_logits: bool) -> None:
        scores, classwise_ece = score_rows(prediction.probabilities.__getitem__, outputs.labels, None, bins, 1)
        if has_logits:
            scores = with_log_evidence(scores, outputs.logits / prediction.temperatures[:, None])
        by_image.append(scores)
        row = {
            "dataset": spec.name,
            "method": method,
            "seed": None if is_ensemble else member.seed,
            "fit_seed": member.fit_seed,
            "ensemble": ensemble,
            "trained_on": plan.with_role("test")[0].name,
            "backbone": member.backbone,
            "loss": loss_label(plan.settings),
            "role": spec.role,
            "corruption": spec.corruption,
            "severity": spec.severity,
            "rows": len(outputs),
            **total_scores(scores, bins, classwise_ece),
            "mean_temperature": float(prediction.temperatures.mean(dtype=np.float64)),
            FLOOR: ece_if_calibrated(scores, bins, 0),
        }
        rows.append(row)

    own = _with_adapted(plan, spec, calibrators(member), outputs)
    for method, prediction in predict_all(own, outputs).items():
        # Dempster-Shafer reads the size of the logits, which pooling and fusing do not keep.
        has_logits = not is_ensemble and (method == UNCALIBRATED or only_tempers(own[method]))
        add(method, "pooled" if is_ensemble else None, prediction, has_logits)
    if isinstance(member, Ensemble):
        loaded = ((calibrators(one), one.outputs(spec)) for one in member.members)
        each = [predict_all(_with_adapted(plan, spec, fitted, theirs), theirs) for fitted, theirs in loaded]
        for method in each[0]:
            mean = Prediction(*(np.mean(part, axis=0) for part in zip(*(one[method] for one in each), strict=True)))
            add(method, "members", mean, False)
    resampled = resample(dict(enumerate(by_image)), np.arange(len(outputs)), bins, 0)
    return list(map(Scored, rows, resampled.values()))


def _to_bytes(scored: list[Scored]) -> bytes:
    fields = zip(Resampled._fields, zip(*(one.resampled for one in scored), strict=True), strict=True)
    arrays = {name: np.array(values) for name, values in fields}
    rows = json.dumps([one.row for one in scored]).encode()
    return safetensors.numpy.save(arrays | {"rows": np.frombuffer(rows, np.uint8)})


def _from_bytes(content: bytes) -> list[Scored]:
    arrays = safetensors.numpy.load(content)
    resampled = map(Resampled, *(arrays[name] for name in Resampled._fields))
    return list(map(Scored, json.loads(arrays["rows"].tobytes()), resampled))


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
        remote.write_file(member.scores_path(spec, key), _to_bytes(_score_set(plan, member, spec, calibrators)))
    cluster.barrier("evaluated")


def collect(plan: Plan, members: list[Member]) -> list[Scored]:
    scored = []
    key = plan.scores_key
    for member in members:
        for spec in plan.evaluation_sets:
            if not remote.exists(member.scores_path(spec, key)):
                raise InputError(
                    f"{spec.name} has not been scored with this config and code; run the evaluate stage first"
                )
            scored += _from_bytes(member.scores_path(spec, key).read_bytes())
    return scored

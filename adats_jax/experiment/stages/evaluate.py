"""The evaluate stage: every method on every set, one set at a time."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.methods import ADAPTED_SUFFIX, AUGMENTED_SUFFIX
from adats_jax.drift.monitoring.batch import MIN_ROWS
from adats_jax.errors import InputError
from adats_jax.evaluation.bootstrap import Resampled, ece_if_calibrated, resample
from adats_jax.evaluation.predictions import UNCALIBRATED, Prediction, predict_all
from adats_jax.evaluation.score_table import RowScores, score_rows, total_scores, with_log_evidence
from adats_jax.experiment import remote
from adats_jax.experiment.plan import Ensemble, Member, Plan, SetSpec, loss_label
from adats_jax.experiment.stages import announce_stage
from adats_jax.experiment.stages.calibrate import load_calibrators
from adats_jax.experiment.tables.published import PAPER_METHODS
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.cluster import progress_bar
from adats_jax.inputs.record import ClassifierOutputs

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
    """The calibrators and, for a corrupted set, a copy of each that is adapted to that set alone.

    Adapting sees neither labels nor class shares. The paper's methods and the augmented ones are not adapted.
    """
    if not plan.settings.evaluate.adapted or spec.role != "corrupted" or len(outputs) < MIN_ROWS:
        return calibrators
    adapted = {}
    for label, calibrator in calibrators.items():
        is_of_paper = label in (*PAPER_METHODS, "adats-paper")
        if not is_of_paper and AUGMENTED_SUFFIX not in label:
            adapted[label + ADAPTED_SUFFIX] = calibrator.adapt(outputs.logits, outputs.features)
    return calibrators | adapted


def _mean_prediction(predictions: list[Prediction]) -> Prediction:
    return Prediction(
        probabilities=np.mean([one.probabilities for one in predictions], axis=0),
        temperatures=np.mean([one.temperatures for one in predictions], axis=0),
    )


def _score_set(plan: Plan, member: Member, spec: SetSpec, calibrators: _Loader) -> list[Scored]:
    outputs = member.outputs(spec)
    bins = plan.settings.evaluate.bins
    is_ensemble = isinstance(member, Ensemble)

    rows: list[Row] = []
    by_image: list[RowScores] = []

    def add(method: str, ensemble: str | None, prediction: Prediction, has_logits: bool) -> None:
        scores, classwise_ece = score_rows(
            lambda part: prediction.probabilities[part], outputs.labels, weights=None, bins=bins
        )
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
            FLOOR: ece_if_calibrated(scores, bins, seed=0),
        }
        rows.append(row)

    own = _with_adapted(plan, spec, calibrators(member), outputs)
    for method, prediction in predict_all(own, outputs).items():
        # Dempster-Shafer reads the size of the logits, which pooling and fusing do not keep.
        has_logits = not is_ensemble and (method == UNCALIBRATED or own[method].state.only_tempers)
        add(method, "pooled" if is_ensemble else None, prediction, has_logits)
    if isinstance(member, Ensemble):
        by_member = []
        for one in member.members:
            fitted = calibrators(one)
            its_outputs = one.outputs(spec)
            by_member.append(predict_all(_with_adapted(plan, spec, fitted, its_outputs), its_outputs))
        for method in by_member[0]:
            mean = _mean_prediction([predictions[method] for predictions in by_member])
            add(method, "members", mean, has_logits=False)
    resampled = resample(dict(enumerate(by_image)), units=np.arange(len(outputs)), bins=bins, seed=0)
    return list(map(Scored, rows, resampled.values()))


def _to_bytes(scored: list[Scored]) -> bytes:
    arrays = {name: np.array([getattr(one.resampled, name) for one in scored]) for name in Resampled._fields}
    rows = json.dumps([one.row for one in scored]).encode()
    return safetensors.numpy.save(arrays | {"rows": np.frombuffer(rows, np.uint8)})


def _from_bytes(content: bytes) -> list[Scored]:
    arrays = safetensors.numpy.load(content)
    scored = []
    for index, row in enumerate(json.loads(arrays["rows"].tobytes())):
        fields = {name: arrays[name][index] for name in Resampled._fields}
        scored.append(Scored(row, Resampled(**fields)))
    return scored


def evaluate(plan: Plan, members: list[Member]) -> None:
    """Work out and store the scores that are missing. Processes share out the sets, and each uses its own devices."""
    key = plan.scores_key
    wanted = [(member, spec) for member in members for spec in plan.evaluation_sets]
    # A user's method may have changed in any file that it imports, so its scores are never reused.
    may_reuse = all(method.is_stored for method in plan.methods)

    def is_scored(pair: tuple[Member, SetSpec]) -> bool:
        member, spec = pair
        return may_reuse and remote.exists(member.scores_path(spec, key))

    missing = cluster.pending(wanted, is_scored)
    announce_stage("evaluate", len(missing), len(wanted))
    calibrators = functools.cache(functools.partial(load_calibrators, plan))
    for member, spec in progress_bar(cluster.my_share(missing), unit="set"):
        scored = _score_set(plan, member, spec, calibrators)
        remote.write_file(member.scores_path(spec, key), _to_bytes(scored))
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

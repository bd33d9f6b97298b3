"""Out-of-distribution detection: how well each method's confidence tells test rows from rows of no known class."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.serving.inference import make_predictor
from adats_jax.evaluation.predictions import SetPredictions, predict_all
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.metrics.ranking import auroc, false_positive_rate
from adats_jax.runtime.chunks import padded
from adats_jax.runtime.compilation import default_settings

NOVELTY = "novelty"
KNOWN_KEPT = 0.95  # The field's convention.


@jax.jit
def _detection(doubt: jax.Array, is_known: jax.Array, weights: jax.Array) -> dict[str, jax.Array]:
    return {
        "auroc": auroc(-doubt, is_known, weights),
        "fpr_at_95": false_positive_rate(-doubt, is_known, weights, KNOWN_KEPT),
    }


def _doubt(probabilities: np.ndarray) -> np.ndarray:
    """One less the confidence. Summing the other classes keeps apart rows whose confidence rounds to 1."""
    is_top = np.arange(probabilities.shape[1]) == probabilities.argmax(axis=1)[:, None]
    return probabilities.sum(axis=1, where=~is_top)


def detection_rows(
    known: SetPredictions,
    unknown: ClassifierOutputs,
    calibrators: Mapping[str, Calibrator],
    for_novelty: Calibrator | None,
) -> list[dict[str, Any]]:
    """For each method, the AUROC and the false positive rate of telling `known` rows from `unknown` ones.

    `for_novelty` adds a row for that calibrator's `novelty`. It must not have been fitted on the `known` rows.
    """
    doubts = {
        method: np.concatenate([_doubt(known.predictions[method].probabilities), _doubt(prediction.probabilities)])
        for method, prediction in predict_all(calibrators, unknown).items()
    }
    if for_novelty is not None:
        predictor = make_predictor(for_novelty.state, novelty=True)
        doubts[NOVELTY] = np.concatenate([predictor.on_checked(one)[NOVELTY] for one in (known.outputs, unknown)])
    is_known = np.arange(len(known.outputs) + len(unknown)) < len(known.outputs)
    weights = np.concatenate([known.outputs.row_weights, unknown.row_weights])
    with default_settings():
        scores = {method: _detection(*padded((doubt, is_known, weights))) for method, doubt in doubts.items()}
    about = {"dataset": known.name, "unknown_rows": len(unknown)}
    return [{**about, "method": method, **jax.tree.map(float, own)} for method, own in scores.items()]

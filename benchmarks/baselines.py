"""Our baselines beside other libraries' versions of them: test NLL, and the time of a warm fit.

python -m benchmarks.baselines FOLDER [--methods vector,dirichlet,isotonic]

FOLDER is as for benchmarks.quality. Our `fit` also fits five folds for its sets and thresholds, so the peer is timed
both once, and for those six fits.

The peers are probmetrics for `vector`, or for two classes scikit-learn's sigmoid; `LogisticRegressionCV` for
`dirichlet`, up to 26 classes; and scikit-learn's isotonic, whose probabilities of 0 cost it much NLL.
"""

import argparse
import functools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import adats_jax as adats
from benchmarks.measuring import Arrays, median_seconds, print_table, read_sets, seconds

_FOLDS = 5


class Scores(ClassifierMixin, BaseEstimator):
    """A classifier whose input is its own scores."""

    def __init__(self, as_log_odds: bool) -> None:
        self.as_log_odds = as_log_odds

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> "Scores":
        self.classes_ = np.arange(probabilities.shape[1])
        return self

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)

    def decision_function(self, probabilities: np.ndarray) -> np.ndarray:
        if self.as_log_odds:
            return np.log(probabilities[:, 1] / probabilities[:, 0])
        return probabilities[:, 1] if len(self.classes_) == 2 else probabilities


def fit_peer(method: str, probabilities: np.ndarray, labels: np.ndarray) -> Any:
    if method == "dirichlet":  # With an L2 penalty, it is a logistic regression on the log-probabilities.
        regression = LogisticRegressionCV(Cs=np.logspace(-4, 0, 5), cv=3, scoring="neg_log_loss", max_iter=300)
        return make_pipeline(FunctionTransformer(np.log), regression).fit(probabilities, labels)
    if method == "vector" and probabilities.shape[1] > 2:
        from probmetrics.calibrators import VectorScalingCalibrator

        return VectorScalingCalibrator().fit(probabilities, labels)
    scores = FrozenEstimator(Scores(method == "vector").fit(probabilities, labels))
    every_row = np.arange(len(labels))
    kind = "sigmoid" if method == "vector" else "isotonic"
    return CalibratedClassifierCV(scores, method=kind, cv=[(every_row, every_row)]).fit(probabilities, labels)


def _logs(rows: Arrays, calibration: Arrays) -> np.ndarray:
    """Both sides get these. Zeros are raised by a twentieth of the smallest step, as for the other benchmarks."""
    seen = calibration.get("probabilities")
    logits = rows["logits"] if seen is None else np.log(rows["probabilities"] + seen[seen > 0].min() / 20)
    return log_softmax(logits.astype(np.float64), axis=1)


def side_by_side(method: str, calibration: Arrays, test: Arrays) -> list[float]:
    logs = _logs(calibration, calibration)
    later = _logs(test, calibration)
    labels = calibration["labels"].astype(int)
    ours = functools.partial(adats.fit, logs, labels, method=method)
    theirs = functools.partial(fit_peer, method, np.exp(logs), labels)
    predictions = ours().predict_proba(later), np.float64(theirs().predict_proba(np.exp(later)))
    nlls = [adats.evaluate(one, test["labels"])["nll"] for one in predictions]
    once = seconds(theirs)
    folds = np.arange(len(labels)) % _FOLDS
    # Folds are of one size, so one stands for all five.
    fold = seconds(functools.partial(fit_peer, method, np.exp(logs[folds > 0]), labels[folds > 0]))
    return [*nlls, nlls[0] / nlls[1], median_seconds(ours, 1), once, once + _FOLDS * fold]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", default="vector,dirichlet,isotonic")
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    sets = read_sets(flags.folder)
    header = ["set", "NLL: ours", "peer's", "ratio", "seconds: ours", "peer, one fit", "peer, six fits"]
    for method in flags.methods.split(","):
        figures = {name: side_by_side(method, one["calibration"], one["test"]) for name, one in sets.items()}
        figures["median"] = list(np.median(list(figures.values()), axis=0))
        print_table(f"`{method}`", header, [[name, *(f"{one:.4f}" for one in row)] for name, row in figures.items()])


if __name__ == "__main__":
    main()

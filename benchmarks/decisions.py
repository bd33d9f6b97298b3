"""Sets and thresholds on random re-splits, beside MAPIE's split conformal sets on one temperature.

python -m benchmarks.decisions FOLDER [--splits 20]

FOLDER is as for benchmarks.quality. Each set's calibration and test rows are pooled and split again at random.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin

import adats_jax as adats
from adats_jax.evaluation.predictions import COVERAGE
from benchmarks.measuring import Arrays, inputs, one_temperature, print_table, read_sets, take

_METHODS = ("temperature", "adats", "auto")


class _Given(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose input is its probabilities."""

    def fit(self, probabilities: np.ndarray, labels: np.ndarray) -> "_Given":
        self.classes_ = np.arange(probabilities.shape[1])
        self.n_features_in_ = probabilities.shape[1]
        return self

    def predict_proba(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def predict(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.argmax(axis=1)


def mapie_sets(calibration: Arrays, test: Arrays) -> np.ndarray:
    """An empty set is given its likeliest class, as ours are."""
    predict = one_temperature(calibration)
    seen = predict(calibration)
    new = predict(test)
    conformal = SplitConformalClassifier(_Given().fit(seen, calibration["labels"]), COVERAGE, "lac")
    sets = conformal.conformalize(seen, calibration["labels"]).predict_set(new)[1][..., 0]
    return sets | (np.arange(new.shape[1]) == new.argmax(axis=1)[:, None])


def one_split(calibration: dict, test: Arrays, target: float) -> dict[str, list[float]]:
    """Each contender's coverage, set size, share answered, and whether its answers met the target."""
    rows = np.arange(len(test["labels"]))
    labels = test["labels"]
    sets: Any = mapie_sets(calibration, test)
    results = {"MAPIE": [sets[rows, labels].mean(), sets.sum(axis=1).mean(), np.nan, np.nan]}
    for method in _METHODS:
        calibrator = adats.fit(**calibration, method=method)
        sets = calibrator.predict_set(**inputs(test), coverage=COVERAGE)
        answered = calibrator.accept(**inputs(test), accuracy=target)
        right = (calibrator.predict_proba(**inputs(test)).argmax(axis=1) == labels)[answered]
        results[method] = [
            sets[rows, labels].mean(),
            sets.sum(axis=1).mean(),
            answered.mean(),
            right.sum() >= target * len(right),
        ]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=20)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    of_sets = []
    of_answers = []
    everything = []
    for name, splits in read_sets(flags.folder).items():
        pooled = {
            role: np.concatenate([values, splits["test"][role]]) for role, values in splits["calibration"].items()
        }
        count = len(splits["calibration"]["labels"])
        errors = np.mean(pooled.get("logits", pooled.get("probabilities")).argmax(axis=1) != pooled["labels"])  # type: ignore[union-attr]
        target = round(1 - errors / 3, 3)  # A third of the errors: neither out of reach nor met by every row.
        orders = (np.random.default_rng(seed).permutation(len(pooled["labels"])) for seed in range(flags.splits))
        runs = [one_split(take(pooled, order[:count]), take(pooled, order[count:]), target) for order in orders]
        means = {contender: np.mean([run[contender] for run in runs], axis=0) for contender in runs[0]}
        of_sets.append([name, *(f"{mean[0]:.1%} / {mean[1]:.3f}" for mean in means.values())])
        of_answers.append([name, f"{target:.1%}", *(f"{means[one][2]:.1%} / {means[one][3]:.0%}" for one in _METHODS)])
        everything.append([means[method][2:] for method in _METHODS])
    of_answers.append(["mean", "", *(f"{share:.1%} / {met:.0%}" for share, met in np.mean(everything, axis=0))])
    print_table(f"{COVERAGE:.0%} sets: coverage / mean size", ["set", "MAPIE", *_METHODS], of_sets)
    print_table("accept: rows answered / splits that met the target", ["set", "target", *_METHODS], of_answers)


if __name__ == "__main__":
    main()

"""The test NLL of other calibrators on a folder of tables, written to its peers.json.

pip install lightgbm==4.7.0 numba probmetrics==1.3.0 scikit-learn==1.9.1 torch venn-abers==1.5.4
python -m benchmarks.peers FOLDER

FOLDER is one of tables, with features, as for benchmarks.defaults. Nothing here imports the code under test.
"""

import argparse
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import lightgbm
import numpy as np
from probmetrics.calibrators import get_calibrator
from scipy.special import softmax
from sklearn.model_selection import KFold

from benchmarks.measuring import Arrays, one_temperature, take

Predictor = Callable[[Arrays], np.ndarray]

_FEW_ROWS = 200
_FOLDS = 5
_MOST_ROUNDS = 300
_PATIENCE = 20
_TREES = {
    "num_leaves": 6,
    "learning_rate": 0.05,
    # These two bring it closest to its figures on the development tables. With no penalty, it is 5% worse there.
    "lambda_l2": 10,
    "min_data_in_leaf": 10,
    "num_threads": 1,
    "seed": 0,
    "verbose": -1,
}


def _mixed(probabilities: np.ndarray, calibration: Arrays) -> np.ndarray:
    """With a little of the uniform distribution, as probmetrics advises, so that no peer loses by a zero."""
    weight = 1 / (len(calibration["labels"]) + 1)
    return (1 - weight) * probabilities + weight / probabilities.shape[1]


def _nll(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log(probabilities[np.arange(len(labels)), labels].clip(1e-30)).mean())


def uncalibrated(calibration: Arrays) -> Predictor:
    return lambda rows: _mixed(rows["probabilities"], calibration)


def _from_probmetrics(name: str, calibration: Arrays) -> Predictor:
    calibrator = get_calibrator(name).fit(calibration["probabilities"], calibration["labels"])
    return lambda rows: np.asarray(calibrator.predict_proba(rows["probabilities"]), np.float64)


def _mixed_from_probmetrics(name: str, calibration: Arrays) -> Predictor:
    predict = _from_probmetrics(name, calibration)
    return lambda rows: _mixed(predict(rows), calibration)


def sigmoid(calibration: Arrays) -> Predictor:
    """scikit-learn's, through the wrapper that lets it take probabilities."""
    return _mixed_from_probmetrics("platt", calibration)


def isotonic(calibration: Arrays) -> Predictor:
    """scikit-learn's, through the same wrapper."""
    return _mixed_from_probmetrics("isotonic", calibration)


def venn_abers(calibration: Arrays) -> Predictor:
    """It never predicts a zero, so it is not mixed."""
    return _from_probmetrics("ivap", calibration)


def logistic(calibration: Arrays) -> Predictor:
    """What probmetrics recommends: Platt scaling for two classes, and structured matrix scaling for more."""
    return _mixed_from_probmetrics("logistic", calibration)


def _logits(probabilities: np.ndarray) -> np.ndarray:
    """As LightGBM keeps its scores: the log-odds for two classes, and a column for each class for more."""
    logs = np.log(probabilities)
    return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs


def _probabilities(logits: np.ndarray) -> np.ndarray:
    columns = np.column_stack([np.zeros_like(logits), logits]) if logits.ndim == 1 else logits
    return softmax(columns, axis=1)


def boosted_residual(calibration: Arrays) -> Predictor:
    """LightGBM on the logits and features, started from probmetrics' logits. Folds choose its rounds."""
    start = logistic(calibration)
    labels = calibration["labels"]
    classes = calibration["probabilities"].shape[1]
    objective = {"objective": "binary"} if classes == 2 else {"objective": "multiclass", "num_class": classes}
    settings = _TREES | objective

    def columns(rows: Arrays) -> np.ndarray:
        return np.column_stack([_logits(start(rows)), rows["features"]])

    def dataset() -> lightgbm.Dataset:
        return lightgbm.Dataset(columns(calibration), labels, init_score=_logits(start(calibration)))

    folds = KFold(_FOLDS, shuffle=True, random_state=0).split(labels)
    stop = lightgbm.early_stopping(_PATIENCE, verbose=False)
    history = lightgbm.cv(settings, dataset(), _MOST_ROUNDS, folds=list(folds), callbacks=[stop])
    losses = np.asarray(next(values for name, values in history.items() if name.endswith("logloss-mean")))
    # The start comes first, so that no trees at all can be the choice.
    rounds = int(np.argmin([_nll(start(calibration), labels), *losses]))
    if rounds == 0:
        return start
    trees = lightgbm.train(settings, dataset(), rounds)
    return lambda rows: _probabilities(_logits(start(rows)) + trees.predict(columns(rows), raw_score=True))


PEERS: dict[str, Callable[[Arrays], Predictor]] = {
    "uncalibrated": uncalibrated,
    "one temperature": one_temperature,
    "scikit-learn sigmoid": sigmoid,
    "scikit-learn isotonic": isotonic,
    "venn-abers": venn_abers,
    "probmetrics logistic": logistic,
    "boosted residual": boosted_residual,
}


def _tasks(path: Path) -> Iterator[tuple[str, Arrays, Arrays]]:
    """As benchmarks.defaults reads them. That module imports JAX, which the peers' environment need not have."""
    arrays = dict(np.load(path))
    split = int(arrays.pop("calibration_rows"))
    shared = {"labels": arrays.pop("labels").astype(int), "features": arrays.pop("features").astype(np.float32)}
    for classifier, stored in arrays.items():
        probabilities = stored.astype(np.float64)
        rows = {"probabilities": probabilities / probabilities.sum(axis=1, keepdims=True), **shared}
        for size, count in ((_FEW_ROWS, _FEW_ROWS), ("all", split)):
            yield f"{path.stem}/{classifier}/{size}", take(rows, slice(count)), take(rows, slice(split, None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore", FutureWarning)  # probmetrics passes arguments that scikit-learn deprecates.
    warnings.filterwarnings("ignore", "All-NaN slice", module="venn_abers")  # It tests for that case itself.
    warnings.filterwarnings("ignore", "The least populated class")  # Of folds that a frozen classifier never uses.
    losses: dict[str, dict[str, float]] = {peer: {} for peer in PEERS}
    for path in sorted(folder.glob("*.npz")):
        for task, calibration, test in _tasks(path):
            labels = test.pop("labels")
            for peer, fit in PEERS.items():
                losses[peer][task] = round(_nll(fit(calibration)(test), labels), 5)
        print(path.stem, flush=True)
    (folder / "peers.json").write_text(json.dumps(losses, indent=1) + "\n")


if __name__ == "__main__":
    main()

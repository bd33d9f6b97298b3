"""The tracker on classifiers served over time, and its cost.

python -m benchmarks.tracking [FOLDER ...] [--parts streams,troubles,accuracy,unlabelled,cost] [--peer]

Each classifier in a FOLDER has calibration.npz, and stream.npz with a `period` from 0 for each row. `cost` makes up its
rows. --peer adds NannyML's estimate of accuracy, after `pip install nannyml statsmodels`.

The published streams have these rows, periods and classes: bank, 28,000, 56 and 2; electricity, 32,928, 49 and 2; gas,
5,000, 20 and 6; weather, 12,410, 34 and 2. The first two have LightGBM, and the others an MLP.
"""

import argparse
import functools
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

import adats_jax as adats
from benchmarks.measuring import (
    Arrays,
    in_new_process,
    inputs,
    made_up_outputs,
    median_seconds,
    one_temperature,
    peak_gibibytes,
    print_table,
    read_sets,
    seconds,
    take,
)

_COVERAGE = 0.9
_RECALL = 0.9
_WINDOW = 8
_SEEDS = 3
_LATER_BY = 3  # Periods, for the class that is labelled late.
_SETTINGS = {"10% of labels, 1 period late": (0.1, 1), "all labels, 4 periods late": (1.0, 4)}
_PERIOD_ROWS = 10_000
_SEGMENTS = 7
_COST_PERIODS = (50, 500)
_AROUND = 10


class Stream(NamedTuple):
    calibration: Arrays
    rows: Arrays
    periods: list[np.ndarray]
    frozen: adats.Calibrator
    baseline: np.ndarray  # One temperature's probabilities.

    def nll(self, probabilities: Any) -> float:
        return adats.evaluate(probabilities, self.rows["labels"])["nll"]

    def known(self, share: float, seed: int) -> list[np.ndarray]:
        """The rows of each period that ever get a label."""
        is_known = np.random.default_rng(seed).random(len(self.baseline)) < share
        return [rows[is_known[rows]] for rows in self.periods]

    @property
    def correct(self) -> np.ndarray:
        return self.baseline.argmax(axis=1) == self.rows["labels"]

    @property
    def accuracies(self) -> np.ndarray:
        return np.array([self.correct[rows].mean() for rows in self.periods])

    @property
    def frozen_nll(self) -> float:
        return self.nll(self.frozen.predict_proba(**inputs(self.rows)))

    def recall(self, flagged: Any) -> float:
        return flagged[self.rows["labels"] == 1].mean()


class Served(NamedTuple):
    nll: float
    coverage: float
    recall: float  # Of class 1.
    history: list[dict[str, Any]]


def prepare(splits: dict[str, Arrays], method: str, shuffle: bool = False) -> Stream:
    """`shuffle` deals the calibration rows and the stream's afresh, so that nothing drifts."""
    calibration = splits["calibration"]
    rows = dict(splits["stream"])
    period = rows.pop("period")
    if shuffle:
        pooled = {name: np.concatenate([calibration[name], rows[name]]) for name in rows}
        order = np.random.default_rng(0).permutation(len(pooled["labels"]))
        calibration = take(pooled, order[len(period) :])
        rows = take(pooled, order[: len(period)])
    periods = [np.flatnonzero(period == step) for step in range(period.max() + 1)]
    frozen = adats.fit(**inputs(calibration), labels=calibration["labels"], method=method)
    return Stream(calibration, rows, periods, frozen, one_temperature(calibration)(rows))


def tracked(stream: Stream, share: float, delay: int, seed: int, late_class: int | None = None) -> Served:
    """No label comes before its row has been served."""
    tracker = adats.Tracker(stream.frozen, _COVERAGE, recall=_RECALL)
    labels = stream.rows["labels"].astype(int)
    due = np.full(len(labels), -1)
    for step, known in enumerate(stream.known(share, seed)):
        due[known] = step + delay + _LATER_BY * (labels[known] == late_class)
    served = np.zeros_like(stream.baseline)
    sets = np.zeros(stream.baseline.shape, bool)
    flagged = np.zeros(len(labels), bool)
    for step, now in enumerate(stream.periods):
        tracker.label(np.flatnonzero(due == step), labels[due == step])
        rows = inputs(take(stream.rows, now))
        calibrator = tracker.calibrator
        served[now] = calibrator.predict_proba(**rows)
        sets[now] = calibrator.predict_set(**rows)
        flagged[now] = calibrator.flag(**rows, positive=1)
        tracker.observe(**rows, ids=now, period=step)
    return Served(
        stream.nll(served), sets[np.arange(len(sets)), labels].mean(), stream.recall(flagged), tracker.history()
    )


def sliding_platt(stream: Stream, share: float, delay: int, seed: int) -> float:
    """The NLL of a slope and a bias for each class, fitted to the last periods' labels with a weak prior."""
    logs = np.log(stream.baseline + 1e-30)
    known = stream.known(share, seed)
    labels = stream.rows["labels"].astype(int)
    served = stream.baseline.copy()

    def scaled(parameters: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return log_softmax((1 + parameters[0]) * logs[rows] + parameters[1:], axis=1)

    def loss(parameters: np.ndarray, rows: np.ndarray) -> float:
        return -scaled(parameters, rows)[np.arange(len(rows)), labels[rows]].sum() + parameters @ parameters / 2

    for step in range(delay, len(known)):
        window = np.concatenate(known[: step - delay + 1][-_WINDOW:])
        best = minimize(loss, np.zeros(1 + logs.shape[1]), (window,)).x
        served[stream.periods[step]] = np.exp(scaled(best, stream.periods[step]))
    return stream.nll(served)


def _print_with_mean(title: str, header: list[str], formats: list[str], figures: dict[str, Any]) -> None:
    figures = figures | {"mean": np.mean(list(figures.values()), axis=0)}
    print_table(title, ["stream", *header], [[name, *map(format, row, formats)] for name, row in figures.items()])


def streams(sets: dict[str, dict[str, Arrays]]) -> None:
    header = ["frozen", "Platt on a window", "tracker", "tracker from `adats`", "shuffled, against frozen"]
    header += ["coverage: frozen", "tracker", "recall: frozen", "tracker"]
    for setting, (share, delay) in _SETTINGS.items():
        figures = {}
        for name, splits in sets.items():
            default = prepare(splits, "auto")
            kept = prepare(splits, "adats")
            shuffled = prepare(splits, "auto", shuffle=True)
            (nll, coverage, recall), (kept_nll, _, _), (shuffled_nll, _, _) = (
                np.mean([tracked(one, share, delay, seed)[:3] for seed in range(_SEEDS if share < 1 else 1)], axis=0)
                for one in (default, kept, shuffled)
            )
            platt = np.mean([sliding_platt(default, share, delay, seed) for seed in range(_SEEDS)])
            recalled = default.recall(default.frozen.flag(**inputs(default.rows), recall=_RECALL, positive=1))
            frozen_sets = default.frozen.predict_set(**inputs(default.rows), coverage=_COVERAGE)
            covered = frozen_sets[np.arange(len(frozen_sets)), default.rows["labels"].astype(int)].mean()
            ratios = np.array([default.frozen_nll, platt, nll, kept_nll]) / default.nll(default.baseline)
            figures[name] = [*ratios, shuffled_nll / shuffled.frozen_nll, covered, coverage, recalled, recall]
        _print_with_mean(f"NLL against one frozen temperature: {setting}", header, [".3f"] * 5 + [".1%"] * 4, figures)


def troubles(sets: dict[str, dict[str, Arrays]]) -> None:
    figures = {}
    for name, splits in sets.items():
        stream = prepare(splits, "auto")
        shuffled = prepare(splits, "auto", shuffle=True)
        few = [tracked(stream, 0.01, 1, seed) for seed in range(_SEEDS)]
        lows, highs = np.array([[one["accuracy_interval"] for one in run.history] for run in few]).transpose(2, 0, 1)
        holds = (lows <= stream.accuracies) & (stream.accuracies <= highs)
        figures[name] = [max(run.nll for run in few) / stream.frozen_nll, holds.mean(), 100 * (highs - lows).mean()]
        for one, late_class in ((shuffled, 0), (shuffled, 1), (stream, 0)):
            worst = max(tracked(one, 0.1, 1, seed, late_class).nll for seed in range(_SEEDS))
            figures[name].append(worst / one.frozen_nll)
    header = ["1% of labels", "its interval holds", "width", "shuffled, class 0 late", "class 1", "drift, class 0 late"]
    formats = [".3f", ".1%", ".0f", ".3f", ".3f", ".3f"]
    _print_with_mean(f"NLL against the frozen calibrator: the worst of {_SEEDS} draws", header, formats, figures)


def nannyml_accuracies(stream: Stream) -> np.ndarray:
    """Confidence-based performance estimation, which reads no labels but those of the calibration rows."""
    os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"
    import nannyml
    import pandas as pd

    warnings.filterwarnings("ignore", "The resulting number of chunks")  # Each period is one chunk.

    def frame(probabilities: np.ndarray) -> Any:
        return pd.DataFrame(probabilities).add_prefix("p").assign(predicted=probabilities.argmax(axis=1))

    classes = stream.baseline.shape[1]
    reference = frame(one_temperature(stream.calibration)(stream.calibration))
    estimator = nannyml.CBPE(
        metrics=["accuracy"],
        y_pred_proba="p1" if classes == 2 else {index: f"p{index}" for index in range(classes)},
        y_pred="predicted",
        y_true="label",
        problem_type="classification_binary" if classes == 2 else "classification_multiclass",
        chunk_number=1,
    ).fit(reference.assign(label=stream.calibration["labels"].astype(int)))
    results = (estimator.estimate(frame(stream.baseline[rows])).filter(period="analysis") for rows in stream.periods)
    return np.array([result.to_df()["accuracy", "value"].item() for result in results])


def accuracy(sets: dict[str, dict[str, Arrays]], peer: bool) -> None:
    figures = {}
    for name, splits in sets.items():
        stream = prepare(splits, "auto")
        runs = []
        truth = stream.accuracies
        for seed in range(_SEEDS):
            history = tracked(stream, 0.1, 1, seed).history
            estimates, intervals = (
                np.array([one[key] for one in history]) for key in ("accuracy", "accuracy_interval")
            )
            means = [stream.correct[rows].mean() for rows in stream.known(0.1, seed)[:-1]]
            errors = np.abs(means - truth[:-1]).mean(), np.abs(estimates - truth).mean()
            holds = (intervals[:, 0] <= truth) & (truth <= intervals[:, 1])
            runs.append([*errors, holds.mean(), np.diff(intervals).mean()])
        peer_error = [np.abs(nannyml_accuracies(stream) - truth).mean()] if peer else []
        figures[name] = 100 * np.r_[peer_error, np.mean(runs, axis=0)]
    header = [*["error: NannyML"] * peer, "error: labelled rows' mean", "tracker", "interval holds, %", "width"]
    _print_with_mean("A period's accuracy, in points, with 10% of labels", header, [".1f"] * len(header), figures)


def unlabelled(sets: dict[str, dict[str, Arrays]]) -> None:
    figures = {}
    for name, splits in sets.items():
        ratios = []
        bare = {part: {role: rows[role] for role in rows if role != "features"} for part, rows in splits.items()}
        for stream in (prepare(bare, "auto"), prepare(splits, "adats"), prepare(splits, "auto")):
            batches = [inputs(take(stream.rows, rows)) for rows in stream.periods]
            adapted = stream.baseline.copy()
            for rows, batch in zip(stream.periods, batches, strict=True):
                adapted[rows] = stream.frozen.adapt(**batch).predict_proba(**batch)
            ratios.append(stream.nll(adapted) / stream.frozen_nll)
        drifts = [stream.frozen.monitor(**batch) for batch in batches]
        misses = [
            not one.accuracy_interval[0] <= truth <= one.accuracy_interval[1]
            for one, truth in zip(drifts, stream.accuracies, strict=True)
        ]
        figures[name] = [*ratios, np.mean([not one.has_estimate for one in drifts]), np.mean(misses)]
    header = ["`adapt`: no features", "`adats`", "`auto`", "`monitor` cannot estimate", "its interval misses"]
    _print_with_mean(
        "Without labels: NLL against frozen, and shares of periods", header, [".3f"] * 3 + [".0%"] * 2, figures
    )


def period_costs() -> list[list[str]]:
    """A period is the last one's labels, for 10% of its rows, and then its own rows. The store is a file."""
    data = made_up_outputs(5000 + 2 * _PERIOD_ROWS, 64, 10)
    rng = np.random.default_rng(0)
    calibrator = adats.fit(**take(data, slice(5000)), method="auto")
    times = []
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        tracker = adats.Tracker(calibrator, path=folder)
        due = (np.arange(0), np.arange(0))
        for period in range(1, max(_COST_PERIODS) + 1):
            now = take(data, 5000 + rng.choice(2 * _PERIOD_ROWS, _PERIOD_ROWS, replace=False))
            now["logits"][:, 0] += 3 * np.sin(period / 10)
            ids = period * _PERIOD_ROWS + np.arange(_PERIOD_ROWS)
            labelling = seconds(functools.partial(tracker.label, *due))
            observe = functools.partial(tracker.observe, **inputs(now), ids=ids, period=period, by=ids % _SEGMENTS)
            times.append(labelling + seconds(observe))
            due = ids[::10], now["labels"][::10]
            if period in _COST_PERIODS:
                predicting = median_seconds(functools.partial(calibrator.predict_proba, **inputs(now)), _AROUND)
                taken = np.median(times[-_AROUND:])
                size = Path(folder, "tracker.sqlite").stat().st_size
                figures = f"{taken:.2f}", f"{taken / predicting:.1f}", f"{peak_gibibytes():.2f}", f"{size / 2**20:.0f}"
                rows.append([str(period), *figures, f"{1000 * median_seconds(tracker.history, 3) / period:.1f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--parts", default="streams,troubles,accuracy,unlabelled,cost")
    parser.add_argument("--peer", action="store_true")
    flags = parser.parse_args()
    parts = flags.parts.split(",")
    sets = {name: splits for one in flags.folders for name, splits in read_sets(one).items() if "stream" in splits}
    if "streams" in parts and sets:
        streams(sets)
    if "troubles" in parts and sets:
        troubles(sets)
    if "accuracy" in parts and sets:
        accuracy(sets, flags.peer)
    if "unlabelled" in parts and sets:
        unlabelled(sets)
    if "cost" in parts:
        header = [
            "period",
            "seconds",
            "against predicting its rows",
            "peak GiB",
            "store, MiB",
            "`history`, ms a period",
        ]
        print_table(
            f"A period of {_PERIOD_ROWS:,} rows, {_SEGMENTS} segments, 10 classes and 64 features",
            header,
            in_new_process(period_costs),
        )


if __name__ == "__main__":
    main()

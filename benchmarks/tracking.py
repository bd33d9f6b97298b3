"""The tracker on classifiers served over time, and its cost.

python -m benchmarks.tracking [FOLDER] [--parts streams,accuracy,unlabelled,cost] [--peer]

Each classifier in FOLDER has calibration.npz, and stream.npz with a `period` from 0 for each row. `cost` makes up its
rows. --peer adds NannyML's estimate of accuracy, after `pip install nannyml statsmodels`.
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

_COVERAGE, _WINDOW, _SEEDS = 0.9, 8, 3
_SETTINGS = {"10% of labels, 1 period late": (0.1, 1), "all labels, 4 periods late": (1.0, 4)}
_PERIOD_ROWS, _COST_PERIODS, _AROUND = 10_000, (50, 500), 10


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


def prepare(splits: dict[str, Arrays], method: str, shuffle: bool = False) -> Stream:
    """`shuffle` deals the calibration rows and the stream's afresh, so that nothing drifts."""
    calibration, rows = splits["calibration"], dict(splits["stream"])
    period = rows.pop("period")
    if shuffle:
        pooled = {name: np.concatenate([calibration[name], rows[name]]) for name in rows}
        order = np.random.default_rng(0).permutation(len(pooled["labels"]))
        calibration, rows = take(pooled, order[len(period) :]), take(pooled, order[: len(period)])
    periods = [np.flatnonzero(period == step) for step in range(period.max() + 1)]
    frozen = adats.fit(**inputs(calibration), labels=calibration["labels"], method=method)
    return Stream(calibration, rows, periods, frozen, one_temperature(calibration)(rows))


def tracked(stream: Stream, share: float, delay: int, seed: int) -> tuple[float, float, list[dict[str, Any]]]:
    """The NLL and the coverage as served, and the history. No label comes before its row has been served."""
    tracker, known, labels = adats.Tracker(stream.frozen, _COVERAGE), stream.known(share, seed), stream.rows["labels"]
    served, sets = np.zeros_like(stream.baseline), np.zeros(stream.baseline.shape, bool)
    for step, now in enumerate(stream.periods):
        if step >= delay:
            tracker.label(known[step - delay], labels[known[step - delay]])
        rows, calibrator = inputs(take(stream.rows, now)), tracker.calibrator
        served[now], sets[now] = calibrator.predict_proba(**rows), calibrator.predict_set(**rows, coverage=_COVERAGE)
        tracker.observe(**rows, ids=now, period=step)
    return stream.nll(served), sets[np.arange(len(sets)), labels.astype(int)].mean(), tracker.history()


def sliding_platt(stream: Stream, share: float, delay: int, seed: int) -> float:
    """The NLL of a slope and a bias for each class, fitted to the last periods' labels with a weak prior."""
    logs, known = np.log(stream.baseline + 1e-30), stream.known(share, seed)
    labels, served = stream.rows["labels"].astype(int), stream.baseline.copy()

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
    header += ["coverage: frozen", "tracker"]
    for setting, (share, delay) in _SETTINGS.items():
        figures = {}
        for name, splits in sets.items():
            fused, kept = prepare(splits, "adats-fused"), prepare(splits, "adats")
            shuffled = prepare(splits, "adats-fused", shuffle=True)
            (nll, coverage), (kept_nll, _), (shuffled_nll, _) = (
                np.mean([tracked(one, share, delay, seed)[:2] for seed in range(_SEEDS if share < 1 else 1)], axis=0)
                for one in (fused, kept, shuffled)
            )
            platt = np.mean([sliding_platt(fused, share, delay, seed) for seed in range(_SEEDS)])
            frozen, frozen_shuffled = (
                one.nll(one.frozen.predict_proba(**inputs(one.rows))) for one in (fused, shuffled)
            )
            frozen_sets = fused.frozen.predict_set(**inputs(fused.rows), coverage=_COVERAGE)
            covered = frozen_sets[np.arange(len(frozen_sets)), fused.rows["labels"].astype(int)].mean()
            ratios = np.array([frozen, platt, nll, kept_nll]) / fused.nll(fused.baseline)
            figures[name] = [*ratios, shuffled_nll / frozen_shuffled, covered, coverage]
        _print_with_mean(f"NLL against one frozen temperature: {setting}", header, [".3f"] * 5 + [".1%"] * 2, figures)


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
        stream, runs = prepare(splits, "adats-fused"), []
        truth = stream.accuracies
        for seed in range(_SEEDS):
            history = tracked(stream, 0.1, 1, seed)[2]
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
        for stream in (prepare(splits, "adats"), prepare(splits, "adats-fused")):
            batches, adapted = [inputs(take(stream.rows, rows)) for rows in stream.periods], stream.baseline.copy()
            for rows, batch in zip(stream.periods, batches, strict=True):
                adapted[rows] = stream.frozen.adapt(**batch).predict_proba(**batch)
            ratios.append(stream.nll(adapted) / stream.nll(stream.frozen.predict_proba(**inputs(stream.rows))))
        drifts = [stream.frozen.monitor(**batch) for batch in batches]
        misses = [
            not one.accuracy_interval[0] <= truth <= one.accuracy_interval[1]
            for one, truth in zip(drifts, stream.accuracies, strict=True)
        ]
        figures[name] = [*ratios, np.mean([not one.has_estimate for one in drifts]), np.mean(misses)]
    header = ["`adapt`: `adats`", "`adats-fused`", "`monitor` cannot estimate", "its interval misses"]
    _print_with_mean(
        "Without labels: NLL against frozen, and shares of periods", header, [".3f", ".3f", ".0%", ".0%"], figures
    )


def period_costs() -> list[list[str]]:
    """A period is the last one's labels, for 10% of its rows, and then its own rows. The store is a file."""
    data, rng = made_up_outputs(5000 + 2 * _PERIOD_ROWS, 64, 10), np.random.default_rng(0)
    calibrator = adats.fit(**take(data, slice(5000)), method="adats-fused")
    times, rows = [], []
    with tempfile.TemporaryDirectory() as folder:
        tracker, due = adats.Tracker(calibrator, path=folder), (np.arange(0), np.arange(0))
        for period in range(1, max(_COST_PERIODS) + 1):
            now = take(data, 5000 + rng.choice(2 * _PERIOD_ROWS, _PERIOD_ROWS, replace=False))
            now["logits"][:, 0] += 3 * np.sin(period / 10)
            ids = period * _PERIOD_ROWS + np.arange(_PERIOD_ROWS)
            labelling = seconds(functools.partial(tracker.label, *due))
            times.append(labelling + seconds(functools.partial(tracker.observe, **inputs(now), ids=ids, period=period)))
            due = ids[::10], now["labels"][::10]
            if period in _COST_PERIODS:
                predicting = median_seconds(functools.partial(calibrator.predict_proba, **inputs(now)), _AROUND)
                taken, size = np.median(times[-_AROUND:]), Path(folder, "tracker.sqlite").stat().st_size
                figures = f"{taken:.2f}", f"{taken / predicting:.1f}", f"{peak_gibibytes():.2f}", f"{size / 2**20:.0f}"
                rows.append([str(period), *figures])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--parts", default="streams,accuracy,unlabelled,cost")
    parser.add_argument("--peer", action="store_true")
    flags = parser.parse_args()
    parts, sets = flags.parts.split(","), read_sets(flags.folder) if flags.folder else {}
    if "streams" in parts and sets:
        streams(sets)
    if "accuracy" in parts and sets:
        accuracy(sets, flags.peer)
    if "unlabelled" in parts and sets:
        unlabelled(sets)
    if "cost" in parts:
        header = ["period", "seconds", "against predicting its rows", "peak GiB", "store, MiB"]
        print_table(
            f"A period of {_PERIOD_ROWS:,} rows, 10 classes and 64 features", header, in_new_process(period_costs)
        )


if __name__ == "__main__":
    main()

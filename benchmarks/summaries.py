"""Whether a summary's intervals hold, and what the default costs a classifier that is calibrated already.

python -m benchmarks.summaries FOLDER [--draws 5]

FOLDER is one of tables, as for benchmarks.defaults.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import adats_jax as adats
from benchmarks.defaults import Task, mean_nll, read_tasks
from benchmarks.measuring import Arrays, print_table

_SIZES = ("200", "all")
_FLOOR = 1e-4  # Under the probabilities that labels are drawn from, so that no drawn label is called impossible.


def _fit(rows: dict[str, Any], method: str = "auto") -> adats.Calibrator:
    return adats.fit(**rows, method=method)


def intervals_hold(task: Task) -> list[bool]:
    """Whether the gain on the test rows is within the stated interval: over one temperature, and over `vector`."""
    calibrator = _fit(task.calibration)
    summary = calibrator.summary
    nll = mean_nll(calibrator, task.test)
    holds = []
    for method, interval in {"temperature": summary.gain_interval, "vector": summary.gain_over_vector_interval}.items():
        gain = 1 - nll / mean_nll(_fit(task.calibration, method), task.test)
        holds.append(interval is not None and interval[0] <= gain <= interval[1])
    return holds


def _with_drawn_labels(rows: Arrays, rng: np.random.Generator) -> Arrays:
    probabilities = rows["probabilities"].astype(np.float64) + _FLOOR
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    return rows | {"probabilities": probabilities, "labels": rng.multinomial(1, probabilities).argmax(axis=1)}


def if_calibrated(task: Task, rng: np.random.Generator) -> tuple[float, bool]:
    """With labels drawn from the classifier itself: the share of NLL that is lost, and whether the summary says so."""
    calibrator = _fit(_with_drawn_labels(task.calibration, rng))
    test = _with_drawn_labels(task.test, rng)
    cost = mean_nll(calibrator, test) / adats.evaluate(test["probabilities"], test["labels"])["nll"] - 1
    return cost, str(calibrator.summary).startswith("Calibrating gains nothing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=5)
    flags = parser.parse_args()
    warnings.simplefilter("ignore", adats.CalibrationWarning)
    rng = np.random.default_rng(0)
    lines = []
    for size in _SIZES:
        tasks = list(read_tasks(flags.folder, size, with_features=True))
        held = np.sum([intervals_hold(task) for task in tasks], axis=0)
        cost, told = np.mean([if_calibrated(task, rng) for task in tasks for _ in range(flags.draws)], axis=0)
        lines.append([size, *(f"{count} of {len(tasks)}" for count in held), f"{cost:.2%}", f"{told:.0%}"])
    header = ["rows", "the interval holds: over one temperature", "over `vector`", "if calibrated: NLL lost", "told so"]
    print_table("The default's summary", header, lines)


if __name__ == "__main__":
    main()

"""What the check of labels stops, and what the order of rows costs.

python -m benchmarks.meaning FOLDER ...

Each folder is one of tables, as for benchmarks.defaults.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

import adats_jax as adats
from adats_jax.inputs.checks import check_labelled
from benchmarks.defaults import Task, mean_nll, read_tasks
from benchmarks.measuring import Arrays, print_table, take

_ROWS = 30, 200, None
_SORTED_COLUMNS = 3  # Of each table, chosen at random.
_ROWS_A_DAY = 20


def _is_stopped(probabilities: np.ndarray, labels: np.ndarray) -> bool:
    try:
        check_labelled(probabilities=probabilities, labels=labels)
    except adats.InputError:
        return True
    return False


def refusals(tasks: list[Task]) -> None:
    table = []
    for rows in _ROWS:
        stopped = []
        for task in tasks:
            said = task.calibration["probabilities"][:rows]
            labels = task.calibration["labels"][:rows]
            rotated = np.roll(said, 1, axis=1)
            stopped.append([_is_stopped(said, labels), _is_stopped(rotated, labels), _is_stopped(said, said.argmax(1))])
        table.append([rows or "all", *np.sum(stopped, axis=0)])
    header = ["rows", "as they are", "columns moved by one", "predictions as labels"]
    print_table(f"Classifiers that are stopped, of {len(tasks)}", header, table)


def _with_column(rows: Arrays, column: np.ndarray) -> Arrays:
    return rows | {"features": np.column_stack([rows["features"], column])}


def _rearranged(task: Task, rng: np.random.Generator) -> list[tuple[str, Arrays, Arrays]]:
    """The task's calibration and test rows, changed in ways that should not matter."""
    calibration = task.calibration
    count = len(calibration["labels"])
    changes = [("shuffled", take(calibration, rng.permutation(count)), task.test)]
    for column in rng.permutation(calibration["features"].shape[1])[:_SORTED_COLUMNS]:
        order = np.argsort(calibration["features"][:, column], kind="stable")
        changes.append(("sorted by a feature", take(calibration, order), task.test))
    numbers = np.arange(count + len(task.test["labels"]))
    by_label = take(calibration, np.argsort(calibration["labels"], kind="stable"))
    for name, rows, column in (
        ("sorted by label, with a row number", by_label, numbers),
        ("with an unnamed date", calibration, numbers // _ROWS_A_DAY),
    ):
        changes.append((name, _with_column(rows, column[:count]), _with_column(task.test, column[count:])))
    return changes


def orders(tasks: list[Task]) -> None:
    rng = np.random.default_rng(0)
    ratios: dict[str, list[float]] = {}
    for task in tasks:
        as_given = mean_nll(adats.fit(**task.calibration), task.test)  # type: ignore[arg-type]
        for name, calibration, test in _rearranged(task, rng):
            ratios.setdefault(name, []).append(mean_nll(adats.fit(**calibration), test) / as_given)  # type: ignore[arg-type]
    table = [
        [
            name,
            len(own),
            *(f"{figure:.3f}" for figure in (np.exp(np.log(own).mean()), np.quantile(own, 0.95), max(own))),
        ]
        for name, own in ratios.items()
    ]
    print_table("Test NLL against the rows as given", ["rows", "fits", "mean", "95th percentile", "worst"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", adats.CalibrationWarning)
    tasks = [task for folder in flags.folders for task in read_tasks(folder, "all", with_features=True)]
    refusals(tasks)
    orders(tasks)


if __name__ == "__main__":
    main()

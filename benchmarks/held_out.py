"""The default method beside the peers, on tables that it was not designed on.

python -m benchmarks.held_out FOLDER

FOLDER is written by benchmarks.held_out_tables, and then benchmarks.peers. A change that is made in answer to these
figures turns the tables into development data, so run this only when the method's constants are frozen.
"""

import argparse
import json
import statistics
import warnings
from pathlib import Path

import adats_jax as adats
from benchmarks.defaults import mean_nll, read_tasks
from benchmarks.measuring import inputs, print_table

ByTask = dict[str, float]

_SIZES = ("200", "all")


def ratios_to_peers(folder: Path, size: str) -> dict[str, ByTask]:
    """Our test NLL over each peer's."""
    peers = json.loads((folder / "peers.json").read_text())
    losses = {}
    for task in read_tasks(folder, size, with_features=True):
        calibrator = adats.fit(labels=task.calibration["labels"], **inputs(task.calibration))
        losses[task.name] = mean_nll(calibrator, task.test)
    return {peer: {task: loss / theirs[task] for task, loss in losses.items()} for peer, theirs in peers.items()}


def print_by_peer(ratios: dict[str, ByTask], size: str) -> None:
    lines = []
    for peer, by_task in ratios.items():
        mean = statistics.geometric_mean(by_task.values())
        worst = max(by_task, key=by_task.__getitem__)
        wins = sum(ratio < 1 for ratio in by_task.values())
        worst_task = worst.removesuffix(f"/{size}")
        lines.append([peer, f"{mean:.3f}", f"{by_task[worst]:.3f}", worst_task, f"{wins} of {len(by_task)}"])
    header = ["peer", "geometric mean", "worst", "worst task", "wins"]
    print_table(f"With {size} calibration rows: our test NLL over each peer's", header, lines)


def _table_of(task: str) -> str:
    return task.partition("/")[0]


def _mean_on(table: str, by_task: ByTask) -> float:
    return statistics.geometric_mean(ratio for task, ratio in by_task.items() if _table_of(task) == table)


def print_by_table(ratios: dict[str, ByTask], size: str) -> None:
    tables = sorted({_table_of(task) for by_task in ratios.values() for task in by_task})
    lines = [[table, *(f"{_mean_on(table, by_task):.3f}" for by_task in ratios.values())] for table in tables]
    print_table(f"With {size} calibration rows: the geometric mean on each table", ["table", *ratios], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    warnings.simplefilter("ignore", adats.CalibrationWarning)
    for size in _SIZES:
        ratios = ratios_to_peers(folder, size)
        print_by_peer(ratios, size)
        print_by_table(ratios, size)


if __name__ == "__main__":
    main()

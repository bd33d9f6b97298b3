"""The default method on many tables beside the peers, and on rows that come later than its calibration rows.

python -m benchmarks.defaults [--tables FOLDER ...] [--later FOLDER ...] [--without PREDICTOR ...]

A folder of --tables has an .npz for each data set, with `labels`, perhaps `features`, the number of
`calibration_rows`, which come first, and each classifier's probabilities. Its peers.json has each peer's test NLL,
under "set/classifier/rows". A folder of --later is as for benchmarks.quality or benchmarks.tracking.

The 18 published tables have 2 to 10 classes. Their classifiers have ordinary settings: LightGBM, a random forest, an
MLP, a class-weighted logistic regression and naive Bayes.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import adats_jax as adats
from benchmarks.measuring import Arrays, inputs, print_table, read_sets, take
from benchmarks.quality import leaving_out

_FEW_ROWS = 200
_LOST = 1.05  # A task is lost if our NLL is above this multiple of the peer's.


class Task(NamedTuple):
    name: str
    calibration: Arrays
    test: Arrays


def mean_nll(calibrator: adats.Calibrator, test: Arrays) -> float:
    probabilities = calibrator.predict_proba(**inputs(test))
    return float(-np.log(probabilities[np.arange(len(probabilities)), test["labels"]].clip(1e-30)).mean())


def _fit(calibration: dict[str, Any], **options: Any) -> adats.Calibrator:
    return adats.fit(**calibration, **options)


def read_tasks(folder: Path, size: str, with_features: bool) -> Iterator[Task]:
    for path in sorted(folder.glob("*.npz")):
        arrays = dict(np.load(path))
        split = int(arrays.pop("calibration_rows"))
        shared = {"labels": arrays.pop("labels").astype(int)}
        features = arrays.pop("features", None)
        if with_features:
            shared["features"] = features.astype(np.float32)
        for classifier, probabilities in arrays.items():
            rows = {"probabilities": probabilities, **shared}
            calibration = take(rows, slice(split if size == "all" else int(size)))
            yield Task(f"{path.stem}/{classifier}/{size}", calibration, take(rows, slice(split, None)))


def _beside(losses: dict[str, float], peer: dict[str, float]) -> str:
    ratios = {name: loss / peer[name] for name, loss in losses.items()}
    lost = [f"{name.rpartition('/')[0]} {ratio:.2f}" for name, ratio in ratios.items() if ratio > _LOST]
    mean = np.exp(np.log(list(ratios.values())).mean())
    behind = sum(ratio > 1 for ratio in ratios.values())
    return f"{mean:.4f} / {behind} / {len(lost)}" + (f" ({', '.join(lost)})" if lost else "")


def tables(folder: Path) -> None:
    peers = json.loads((folder / "peers.json").read_text())
    has_features = "features" in np.load(next(folder.glob("*.npz")))
    table = []
    for with_features in (True, False) if has_features else (False,):
        for size in (str(_FEW_ROWS), "all"):
            tasks = list(read_tasks(folder, size, with_features))
            losses = {task.name: mean_nll(_fit(task.calibration), task.test) for task in tasks}
            binary = {task.name: losses[task.name] for task in tasks if task.test["probabilities"].shape[1] == 2}
            for kind, chosen in (("all", losses), ("binary", binary)):
                if chosen:
                    cells = (_beside(chosen, peer) for peer in peers.values())
                    table.append([f"{len(chosen)}, {kind}", "yes" if with_features else "no", size, *cells])
    print_table(
        f"{folder.name}: NLL against each peer's, as a geometric mean / tasks behind / tasks behind by over 5%",
        ["tasks", "features", "rows", *peers],
        table,
    )


def later(folders: list[Path]) -> None:
    table = []
    for folder in folders:
        for name, splits in read_sets(folder).items():
            calibration = splits["calibration"]
            test = splits.get("test") or take(splits["stream"], slice(2 * len(calibration["labels"])))
            calibrator = _fit(calibration)
            nll = mean_nll(calibrator, test)
            of_temperature, of_vector = (
                mean_nll(_fit(calibration, method=one), test) for one in ("temperature", "vector")
            )
            table.append([name, calibrator.summary.gain, 1 - nll / of_temperature, nll / of_vector])
    rows = [[name, f"{stated:.1%}", f"{found:.1%}", f"{ratio:.3f}"] for name, stated, found, ratio in table]
    rows.append(["mean", "", "", f"{np.mean([row[-1] for row in table]):.3f}"])
    print_table("On later rows", ["set", "gain over one temperature: stated", "found", "NLL against `vector`"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tables", type=Path, nargs="+", default=[])
    parser.add_argument("--later", type=Path, nargs="+", default=[])
    parser.add_argument(
        "--without", nargs="+", default=[], help="predictors to leave out, as docs/methods.md names them"
    )
    flags = parser.parse_args()
    warnings.simplefilter("ignore", adats.CalibrationWarning)
    with leaving_out(flags.without):
        for folder in flags.tables:
            tables(folder)
        if flags.later:
            later(flags.later)


if __name__ == "__main__":
    main()

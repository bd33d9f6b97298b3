"""What deployment costs: first calls, scikit-learn's calibrator beside ours, large batches beside a release, a report.

python -m benchmarks.shipping [--jobs first,row,start,batch,report] [--release cb88261] [--data FOLDER]

All inputs are made up. --data adds the classifiers in FOLDER, each with a calibration.npz, to the large batches.

Half of the time to import JAX is ml_dtypes 0.7. With 0.5.4, the ratios of `start` were 1.7, 1.6 and 1.6.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import (
    Arrays,
    in_new_process,
    inputs,
    made_up_outputs,
    median_seconds,
    print_table,
    read_sets,
    seconds,
    unpack_commit,
)

_ROOT = Path(__file__).parent.parent
_FIRST_SIZES = (1, 7, 40, 3000, 10_000)
_LARGE_BATCH = 100_000
_REPORT_ROWS = 28_000
_SEGMENTS = 15
_TURNS = 5
_FIRST_ANSWER = """
import sys, joblib
model, row = joblib.load(sys.argv[1])
model.predict_proba(row)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
_TIME_A_BATCH = f"""
import os, sys, time, numpy, adats_jax
rows = dict(numpy.load(sys.argv[1] + ".npz"))
if not os.path.exists(sys.argv[1] + ".adats"):
    adats_jax.fit(**rows).save(sys.argv[1] + ".adats")
calibrator = adats_jax.load(sys.argv[1] + ".adats")
batch = {{name: numpy.resize(one, ({_LARGE_BATCH}, one.shape[1])) for name, one in rows.items() if name != "labels"}}
times = []
for _ in range(4):
    start = time.perf_counter()
    calibrator.predict_proba(**batch)
    times.append(time.perf_counter() - start)
print(sorted(times[1:])[1])
"""


def made_up_table(rows: int) -> tuple[Any, np.ndarray]:
    """Eight columns of numbers and six of categories. The label depends on some of them in pairs."""
    import pandas as pd

    rng = np.random.default_rng(0)
    table = pd.DataFrame({f"number_{column}": rng.normal(size=rows) for column in range(8)})
    for column in range(6):
        table[f"kind_{column}"] = pd.Categorical(rng.choice([f"kind {one}" for one in range(4 + 3 * column)], rows))
    log_odds = 2 * table.number_0 * table.number_1 + table.number_2 + 2 * (table.kind_0 == "kind 1") * table.number_3
    return table, rng.logistic(size=rows) < log_odds.to_numpy()


def _python(*arguments: Any, folder: Path, source: Path = _ROOT) -> str:
    """Run a new interpreter with the package in `source`, bytecode as an install has, and an empty compile cache."""
    with tempfile.TemporaryDirectory() as cache:
        settings = {"PYTHONPATH": source, "XDG_CACHE_HOME": cache, "PYTHONPYCACHEPREFIX": folder / "bytecode"}
        environment = os.environ | {name: str(value) for name, value in settings.items()}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True, text=True).stdout


def _first_and_later(path: Path, rows: Arrays) -> tuple[float, float]:
    import adats_jax

    predict = functools.partial(adats_jax.load(path).predict_proba, **inputs(rows))
    return seconds(predict), median_seconds(predict, 9)


def first_calls(folder: Path, _: argparse.Namespace) -> None:
    import adats_jax

    data: Any = made_up_outputs(max(_FIRST_SIZES), 512, 10)
    adats_jax.fit(**data).save(folder / "first.adats")
    table = []
    for size in _FIRST_SIZES:
        rows = {name: values[:size] for name, values in data.items()}
        turns = [in_new_process(_first_and_later, folder / "first.adats", rows) for _ in range(3)]
        first, later = 1000 * np.median(turns, axis=0)
        table.append([f"{size:,}", f"{first:.1f}", f"{later:.1f}", f"{2 * later + 20:.1f}"])
    print_table("The first call in a new process, in ms", ["rows", "first", "later", "target"], table)


@functools.cache
def _both_calibrators() -> tuple[dict[str, tuple[Any, Any]], Any]:
    """Ours and scikit-learn's around each frozen classifier, and a row to predict."""
    from lightgbm import LGBMClassifier
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.frozen import FrozenEstimator
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    from adats_jax.sklearn import AdaTSClassifier

    table, labels = made_up_table(10_000)
    categories = OneHotEncoder(), make_column_selector(dtype_include="category")
    encoder = make_column_transformer(categories, remainder=StandardScaler())
    classifiers = {
        "a pipeline with logistic regression": make_pipeline(encoder, LogisticRegression()),
        "`HistGradientBoostingClassifier`": HistGradientBoostingClassifier(max_iter=15),
        "LightGBM": LGBMClassifier(n_estimators=15, verbose=-1),
    }
    pairs: dict[str, Any] = {}
    for name, classifier in classifiers.items():
        frozen = FrozenEstimator(classifier.fit(table[:5000], labels[:5000]))
        pairs[name] = [
            one(frozen).fit(table[5000:], labels[5000:]) for one in (AdaTSClassifier, CalibratedClassifierCV)
        ]
        assert pairs[name][0].calibrators_[0].uses_features  # Otherwise ours would have an easy task.
    return pairs, table[:1]


def one_row(_: Path, __: argparse.Namespace) -> None:
    pairs, row = _both_calibrators()
    table = []
    for name, pair in pairs.items():
        turns = [[seconds(functools.partial(one.predict_proba, row)) for one in pair] for _ in range(300)]
        ours, theirs = 1000 * np.median(turns, axis=0)
        table.append([name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"])
    header = ["classifier", "`AdaTSClassifier`", "`CalibratedClassifierCV`", "ratio (target 1.2)"]
    print_table("One row of a DataFrame with categories, in ms", header, table)


def new_process(folder: Path, _: argparse.Namespace) -> None:
    import joblib

    def run(name: str) -> tuple[float, float]:
        printed: list[str] = []
        elapsed = seconds(lambda: printed.append(_python("-c", _FIRST_ANSWER, name, folder=folder)))
        return elapsed, int(printed[0]) / 1024

    pairs, row = _both_calibrators()
    table = []
    for name, pair in pairs.items():
        for file, model in zip(("ours", "theirs"), pair, strict=True):
            joblib.dump((model, row), folder / file)
            run(file)  # It writes the bytecode.
        turns = [[run("ours"), run("theirs")] for _ in range(_TURNS)]
        (time, memory), (their_time, their_memory) = np.median(turns, axis=0)
        timed = f"{time:.2f}, {their_time:.2f} ({time / their_time:.2f})"
        table.append([name, timed, f"{memory:.0f}, {their_memory:.0f} ({memory / their_memory:.2f})"])
    header = ["classifier", "seconds (target 1.6)", "peak MiB (target 1.7)"]
    print_table("To the first answer of a new process: ours, scikit-learn's, and their ratio", header, table)


def large_batches(folder: Path, flags: argparse.Namespace) -> None:
    (folder / "release").mkdir()
    unpack_commit(flags.release, folder / "release")
    sets = {"2,048 features, 100 classes": made_up_outputs(5000, 2048, 100)}
    sets["20 features, 2 classes"] = made_up_outputs(5000, 20, 2)
    if flags.data is not None:
        sets |= {name: splits["calibration"] for name, splits in read_sets(flags.data).items()}
    table = []
    for number, (name, rows) in enumerate(sets.items()):
        np.savez(folder / f"{number}.npz", **rows)  # type: ignore[arg-type]
        run = functools.partial(_python, "-c", _TIME_A_BATCH, number, folder=folder)
        # The release goes first, so the calibrator is its own.
        turns = [[float(run(source=source)) for source in (folder / "release", _ROOT)] for _ in range(3)]
        before, now = np.median(turns, axis=0)
        table.append([name, f"{before:.2f}", f"{now:.2f}", f"{now / before:.2f}"])
    print_table(f"{_LARGE_BATCH:,} rows at once, in seconds", ["rows", flags.release, "now", "ratio (target 1)"], table)


def report(folder: Path, _: argparse.Namespace) -> None:
    table, labels = made_up_table(_REPORT_ROWS)
    shares = 1 / np.arange(1, _SEGMENTS + 1)
    rows = table.add_prefix("feature_").assign(logit=2 * table.number_2, label=labels.astype(int))
    rows["region"] = np.random.default_rng(1).choice(_SEGMENTS, len(rows), p=shares / shares.sum())
    rows.to_parquet(folder / "rows.parquet")

    def command(*arguments: str) -> float:
        return seconds(lambda: _python("-m", "adats_jax.cli", *arguments, "rows.parquet", folder=folder))

    turns = [
        (command("fit", "-o", "model.adats"), command("compare", "--by", "region", "--report", "report.html"))
        for _ in range(3)
    ]
    fit, compare = map(statistics.median, zip(*turns, strict=True))
    title = f"A cross-validated report on {_REPORT_ROWS:,} rows in {_SEGMENTS} segments, in seconds"
    header = ["`adats fit`", "`adats compare --report`", "ratio (target 5)"]
    print_table(title, header, [[f"{fit:.1f}", f"{compare:.1f}", f"{compare / fit:.1f}"]])


_JOBS = {"first": first_calls, "row": one_row, "start": new_process, "batch": large_batches, "report": report}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", default=",".join(_JOBS))
    parser.add_argument("--release", default="cb88261")
    parser.add_argument("--data", type=Path)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for job in flags.jobs.split(","):
            _JOBS[job](Path(folder), flags)


if __name__ == "__main__":
    main()

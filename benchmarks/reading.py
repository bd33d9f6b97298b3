"""The time and memory that reading and checking a table of 100 MB takes, beside an earlier commit.

python -m benchmarks.reading COMMIT [--repeats 7]

Each read is in a new process, and is timed without its imports. The two versions take turns, and a figure is a median.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import made_up_outputs, peak_gibibytes, print_table, seconds, unpack_commit

_ROOT = Path(__file__).parent.parent
# Each file's rows, features and classes. One class stands for a probability with its predicted class beside it.
_TABLES = {
    "wide.csv": (4500, 2048, 100),
    "narrow.csv": (720_000, 3, 10),
    "binary.csv": (2_200_000, 3, 1),
    "wide.parquet": (8000, 2048, 100),
    "narrow.parquet": (1_700_000, 3, 10),
    "binary.parquet": (5_500_000, 3, 1),
    "narrow.jsonl": (250_000, 3, 10),
}


def write(path: Path) -> None:
    rows, width, classes = _TABLES[path.name]
    made = made_up_outputs(rows, width, max(2, classes))
    scores = pd.DataFrame(made["logits"]).add_prefix("logit_")
    if classes == 1:
        margin = scores["logit_1"] - scores["logit_0"]
        scores = pd.DataFrame({"probability": 1 / (1 + np.exp(-margin)), "prediction": 1 * (margin > 0)})
    frame = scores.join(pd.DataFrame(made["features"]).add_prefix("feature_")).assign(label=made["labels"])
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)


def read(source: str, path: str) -> None:
    """In the new process: print the seconds, and the peak memory."""
    import pyarrow.dataset  # noqa: F401

    import adats_jax
    from adats_jax.files.loading import Reader

    assert Path(adats_jax.__file__).is_relative_to(source), f"{adats_jax.__file__} is not the package to measure"
    print(json.dumps([seconds(lambda: Reader().outputs(path)), 1024 * peak_gibibytes()]))


def measure(source: Path, path: Path) -> list[float]:
    """`source` holds the package to measure."""
    program = "import sys; from benchmarks.reading import read; read(*sys.argv[1:])"
    command = [sys.executable, "-P", "-c", program, str(source), str(path)]  # -P keeps the current folder off the path.
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{_ROOT}"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return json.loads(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--files", default=",".join(_TABLES))
    flags = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unpack_commit(flags.commit, folder)
        for path in (folder / name for name in flags.files.split(",")):
            write(path)
            runs = [[measure(source, path) for source in (folder, _ROOT)] for _ in range(flags.repeats)]
            (time_before, peak_before), (time, peak) = np.median(runs, axis=0)
            size = f"{path.stat().st_size / 1e6:.0f}"
            rows.append([path.name, size, f"{time_before:.2f}", f"{time:.2f}", f"{peak_before:.0f}", f"{peak:.0f}"])
    print_table(f"Beside {flags.commit}", ["file", "MB", "seconds: before", "now", "peak MiB: before", "now"], rows)


if __name__ == "__main__":
    main()

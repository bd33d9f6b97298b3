"""Speed and memory beside an earlier commit, in one run.

python -m benchmarks.release COMMIT [--data calibration.npz [--test test.npz]] [--repeats 3]

Each job runs in a new process with an empty compile cache. The two versions take turns, and a figure is a median.
Without --data it makes up 5,000 rows of 2,048 features and 100 classes.
"""

import argparse
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import (
    in_new_process,
    inputs,
    made_up_logits,
    made_up_outputs,
    median_seconds,
    peak_gibibytes,
    print_table,
    take,
    unpack_commit,
)

_ROOT = Path(__file__).parent.parent
_WIDE = 4000, 50_257  # Rows of GPT-2's vocabulary.
_WIDE_METHODS = ("temperature", "temperature-ece", "adats")
_JOBS = {
    **{method: f"`{method}` on {_WIDE[0]:,} rows of {_WIDE[1]:,} classes" for method in _WIDE_METHODS},
    "default": "the default fit",
    "refit": "a second default fit",
    "fit": "`adats fit`",
    "compare": "`adats compare --report`",
}
_CALLS = {
    "`predict_proba`, 1 row, ms": ("predict_proba", 1, {}),
    "`predict_set`, 1 row, ms": ("predict_set", 1, {"coverage": 0.95}),
    "`accept`, 1 row, ms": ("accept", 1, {"accuracy": 0.9}),
    "`predict_proba`, 129 rows, ms": ("predict_proba", 129, {}),
    "`predict_proba`, 257 rows, ms": ("predict_proba", 257, {}),
}
_TURNS = 50
_ONNX_ROWS = 4000


def run_job(job: str, calibration: str, test: str) -> None:
    """In the new process: print the seconds without and with the import of JAX, and the peak memory, input included."""
    data = made_up_logits(*_WIDE) if job in _WIDE_METHODS else {}
    if job in ("default", "refit"):
        data = dict(np.load(calibration))
    if job == "refit":
        importlib.import_module("adats_jax").fit(**data)
    start = time.perf_counter()
    importlib.import_module("jax")
    imported = time.perf_counter()
    import adats_jax
    from adats_jax.cli import main as command

    if data:
        adats_jax.fit(**data, **({"method": job} if job in _WIDE_METHODS else {}))  # type: ignore[arg-type]
    elif command([job, calibration, *(["-o", "model.adats"] if job == "fit" else [test, "--report", "report.html"])]):
        raise SystemExit(f"adats {job} failed")
    end = time.perf_counter()
    print(json.dumps([end - imported, end - start, peak_gibibytes()]))


def run_serving(_: str, calibration: str, test: str) -> None:
    """In the new process: print the milliseconds of each of `_CALLS`, and then the figures of `serve_onnx`."""
    import adats_jax

    calibrator = adats_jax.fit(**np.load(calibration))
    rows = inputs(dict(np.load(test)))
    calls = [
        functools.partial(getattr(calibrator, name), **take(rows, slice(count)), **options)
        for name, count, options in _CALLS.values()
    ]
    # The calls take turns in random order, so that a drift in the machine's speed meets them all alike.
    times = np.zeros((_TURNS, len(calls)))
    rng = np.random.default_rng(0)
    for turn in times:
        for at in rng.permutation(len(calls)):
            turn[at] = median_seconds(calls[at], 5)
    calibrator.export_onnx("model.onnx")
    print(json.dumps([*1000 * np.median(times, axis=0), *in_new_process(serve_onnx, take(rows, slice(_ONNX_ROWS)))]))


def serve_onnx(rows: dict[str, np.ndarray]) -> tuple[float, float]:
    """The KB that each row of a batch adds to the peak memory, and the thousands of rows served in a second."""
    import onnxruntime

    session = onnxruntime.InferenceSession("model.onnx")
    rows = {name: one.astype("f4") for name, one in rows.items()}
    session.run(None, take(rows, slice(1)))
    before = peak_gibibytes()
    count = len(session.run(None, rows)[0])
    kilobytes = (peak_gibibytes() - before) * 2**30 / 1000 / count
    return kilobytes, count / 1000 / median_seconds(lambda: session.run(None, rows), _TURNS)


def measure(source: Path, job: str, files: list[str]) -> list[float]:
    """`source` holds the package to measure."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{_ROOT}", "XDG_CACHE_HOME": folder}
        function = "run_serving" if job == "serving" else "run_job"
        code = f"import sys; from benchmarks import release; release.{function}(*sys.argv[1:])"
        command = [sys.executable, "-c", code, job, *files]
        done = subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--test", type=Path, help="the test rows of `compare`; by default the same, a little changed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jobs", default=",".join([*_JOBS, "serving"]))
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        unpack_commit(flags.commit, folder)
        data = made_up_outputs(5000, 2048, 100) if flags.data is None else dict(np.load(flags.data))
        test = data | {"logits": data["logits"] * np.float32(1.01)} if flags.test is None else dict(np.load(flags.test))
        files = [str(folder / "calibration.npz"), str(folder / "test.npz")]
        for path, arrays in zip(files, (data, test), strict=True):
            np.savez(path, **arrays)  # type: ignore[arg-type]
        rows = []
        for job in flags.jobs.split(","):
            runs = [[measure(source, job, files) for source in (folder, _ROOT)] for _ in range(flags.repeats)]
            if job == "serving":
                names = [*_CALLS, "ONNX, KB for each row of a batch", "ONNX, thousands of rows a second"]
                cells = (
                    [name, *(f"{one:.3g}" for one in pair)]
                    for name, *pair in zip(names, *np.median(runs, axis=0), strict=True)
                )
                print_table("Serving", ["call", flags.commit, "now"], list(cells))
                continue
            *times, (peak_before, peak) = np.median(runs, axis=0).T
            speeds = (f"{before:.2f} to {after:.2f} ({before / after:.2f})" for before, after in times)
            rows.append([_JOBS[job], *speeds, f"{peak_before:.2f} to {peak:.2f}"])
    header = ["job", "seconds (times as fast)", "with the import of JAX", "peak GiB"]
    if rows:
        print_table(f"Beside {flags.commit}", header, rows)


if __name__ == "__main__":
    main()

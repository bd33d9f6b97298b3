"""What the benchmarks share: timing, a new process for each cold measurement, data, the baseline and tables."""

import concurrent.futures
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def median_seconds(function: Callable[[], Any], repeats: int) -> float:
    """After one call that is not counted."""
    function()
    return statistics.median(seconds(function) for _ in range(repeats))


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Nothing is compiled there yet, and no persistent cache is set."""
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def unpack_commit(commit: str, folder: Path) -> None:
    """The package as it was at a commit of this checkout."""
    command = ["git", "archive", commit, "adats_jax"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], check=True, capture_output=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def peak_gibibytes() -> float:
    """This process's own peak memory, on Linux. getrusage would count its parent's too."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 2**20


def made_up_outputs(rows: int, width: int, classes: int) -> Arrays:
    """An overconfident linear classifier that sees half of its features."""
    rng = np.random.default_rng(0)
    means = rng.standard_normal((classes, width), np.float32) * np.float32(4.5 / np.sqrt(width))
    labels = rng.integers(classes, size=rows)
    features = rng.standard_normal((rows, width), np.float32)
    for start in range(0, rows, 4096):
        features[start : start + 4096] += means[labels[start : start + 4096]]
    seen = means * (np.arange(width) < width // 2)
    logits = features @ (2 * seen.T)
    logits -= (seen**2).sum(axis=1)
    return {"logits": logits, "labels": labels, "features": features}


def made_up_logits(rows: int, classes: int) -> Arrays:
    """As from a language model, whose labels follow Zipf's law. They are made in place, to add nothing to a peak."""
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((rows, classes), np.float32)
    labels = rng.zipf(1.3, rows).astype("i4") % classes
    logits *= 3
    logits[np.arange(rows), labels] += 3 * np.sqrt(2 * np.log(classes)) * rng.gamma(8, 1 / 8, rows)
    return {"logits": logits, "labels": labels}


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def read_sets(folder: Path) -> dict[str, dict[str, Arrays]]:
    """Each classifier's splits, such as calibration and test."""
    folders = sorted(path.parent for path in folder.glob("*/calibration.npz"))
    return {one.name: {path.stem: dict(np.load(path)) for path in one.glob("*.npz")} for one in folders}


def inputs(rows: Arrays) -> dict[str, Any]:
    return {name: rows[name] for name in ("logits", "probabilities", "features") if name in rows}


def take(rows: Arrays, index: Any) -> dict[str, Any]:
    return {name: values[index] for name, values in rows.items() if name != "names"}


def one_temperature(calibration: Arrays) -> Callable[[Arrays], np.ndarray]:
    """The baseline, apart from the code under test. Zeros are first raised by a twentieth of the smallest step."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    def logs(rows: Arrays, log_temperature: float) -> np.ndarray:
        seen = calibration.get("probabilities")
        logits = (
            rows["logits"] if seen is None else np.log(rows["probabilities"] + np.float64(seen[seen > 0].min() / 20))
        )
        return log_softmax(logits.astype(np.float64) / np.exp(log_temperature), axis=1)

    labels = calibration["labels"]
    best = minimize_scalar(lambda value: -logs(calibration, value)[range(len(labels)), labels].mean(), bounds=(-3, 3)).x
    return lambda rows: np.exp(logs(rows, best))

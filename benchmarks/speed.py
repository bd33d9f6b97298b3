"""How fast the calibrators fit and predict, beside PyTorch.

python -m benchmarks.speed [--data calibration.npz] [--parts fit,predict,scale]

Without --data it makes up 5,000 rows of 2,048 features and 100 classes.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import adats_jax as adats
from benchmarks.measuring import (
    Arrays,
    in_new_process,
    made_up_logits,
    made_up_outputs,
    median_seconds,
    peak_gibibytes,
    print_table,
)

EPOCHS = 50


def timed_fits(data: dict[str, Any], method: str, calls: int) -> tuple[list[float], Any]:
    """In a new process, the first call also pays for importing JAX and the method, and for compiling."""
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        calibrator = adats.fit(**data, method=method)
        times.append(time.perf_counter() - start)
    return times, calibrator.summary


def timed_torch_fit(data: Arrays) -> tuple[float, tuple[float, float]]:
    from benchmarks.torch_reference import fit_paper

    start = time.perf_counter()
    terms = fit_paper(data, EPOCHS)
    return time.perf_counter() - start, terms


def matmul_peak() -> float:
    from adats_jax.experiment.training.estimate import matmul_peak

    return matmul_peak(2048, 20)


def paper_flops(rows: int, width: int, classes: int) -> float:
    """Three products a layer, less the first layer's input gradient, which is not needed."""
    networks = (width, 1024, 512, 512, 32), (16, 1024, 512, 512, width), (classes, 128, 128, 1)
    weights = sum(inputs * outputs for sizes in networks for inputs, outputs in itertools.pairwise(sizes))
    return 2.0 * (3 * weights - width * 1024) * rows * EPOCHS


def fitting(data: Arrays) -> None:
    peaks = [in_new_process(matmul_peak)]
    (paper,), summary = in_new_process(timed_fits, data, "adats-paper", 1)
    peaks.append(in_new_process(matmul_peak))
    runs = [in_new_process(timed_fits, data, "auto", 2)[0] for _ in range(3)]
    cold, warm = map(statistics.median, zip(*runs, strict=True))
    reference, terms = in_new_process(timed_torch_fit, data)
    rate = paper_flops(len(data["labels"]), data["features"].shape[1], data["logits"].shape[1]) / paper
    rows = [
        [f"PyTorch (ELBO {terms[0]:.0f}, CE {terms[1]:.2f})", f"{reference:.1f}", f"{paper / reference:.2f}"],
        [f"`adats-paper` (ELBO {summary.elbo[-1]:.0f}, CE {summary.cross_entropy[-1]:.2f})", f"{paper:.1f}", "1"],
        ["`auto`, new process", f"{cold:.2f}", f"{paper / cold:.1f}"],
        ["`auto`, second call", f"{warm:.2f}", f"{paper / warm:.1f}"],
    ]
    print_table("Fitting, compilation included", ["fit", "seconds", "speed against `adats-paper`"], rows)
    print(f"\n`adats-paper` ran at {reference / paper:.2f} times PyTorch's speed, and at {rate / 1e9:.0f} GFLOP/s:")
    print(f"{rate / max(peaks):.0%} of the matrix-multiply peak of {max(peaks) / 1e9:.0f} GFLOP/s.")


def predicting(data: dict[str, Any]) -> None:
    logits = data["logits"]
    features = data["features"]
    rows = []
    for method in ("adats", "auto"):
        calibrator = adats.fit(**data, method=method)
        many = median_seconds(functools.partial(calibrator.predict_proba, logits, features), 10)
        one = median_seconds(functools.partial(calibrator.predict_proba, logits[:1], features[:1]), 1000)
        # Scaled logits count as moved inputs, which is the most work.
        moved = np.resize(logits / 2, (100_000, logits.shape[1])), np.resize(features, (100_000, features.shape[1]))
        adapting = median_seconds(functools.partial(calibrator.adapt, *moved), 1)
        share = adapting / median_seconds(functools.partial(calibrator.predict_proba, *moved), 1)
        rows.append([f"`{method}`", f"{len(logits) / many:,.0f}", f"{1000 * one:.2f}", f"{share:.2f}"])
    print_table(
        f"Predicting from {features.dtype} features, checks included",
        ["method", "rows a second", "one row, ms", "`adapt` on 100,000 rows, against predicting them"],
        rows,
    )


def large_fit(rows: int, classes: int, width: int, method: str, scores: bool) -> list[str]:
    data: dict[str, Any] = made_up_outputs(rows, width, classes) if width else made_up_logits(rows, classes)
    start = time.perf_counter()
    calibrator = adats.fit(**data, method=method)
    if scores:
        adats.evaluate(calibrator.predict_proba(data["logits"]), data["labels"])
    job = f"{rows:,} rows, {classes:,} classes, {width or 'no'} features: fit `{method}`"
    job += ", predict and evaluate" * scores
    return [job, f"{time.perf_counter() - start:.1f}", f"{peak_gibibytes():.2f}"]


def applied(folder: str) -> tuple[float, float]:
    from adats_jax.cli import main

    command = ["apply", f"{folder}/model.adats", f"{folder}/rows.npz", "-o", f"{folder}/out.npz", "--quiet"]
    start = time.perf_counter()
    if main(command):
        raise SystemExit("adats apply failed")
    return time.perf_counter() - start, peak_gibibytes()


def scaling(data: dict[str, Any]) -> None:
    jobs = [
        (4000, 50_257, 0, "auto", False),
        (5_000_000, 20, 0, "adats", True),
        (50_000, 1000, 2048, "adats", False),
    ]
    header = ["job, in a new process", "seconds", "peak GiB, input included"]
    print_table("Large made-up inputs", header, [in_new_process(large_fit, *job) for job in jobs])
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        adats.fit(**data).save(f"{folder}/model.adats")
        for copies in (4, 40):
            logits, features = (np.tile(data[name], (copies, 1)) for name in ("logits", "features"))
            np.savez(f"{folder}/rows.npz", logits=logits, features=features)
            rows.append([f"{len(logits):,}", *(f"{value:.2f}" for value in in_new_process(applied, folder))])
    print_table("`adats apply`", ["rows", "seconds", "peak GiB"], rows)


def main() -> None:
    parts: dict[str, Callable[[Any], None]] = {
        "fit": fitting,
        "predict": predicting,
        "scale": scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--parts", default=",".join(parts))
    flags = parser.parse_args()
    data = made_up_outputs(5000, 2048, 100) if flags.data is None else dict(np.load(flags.data))
    for part in flags.parts.split(","):
        parts[part]({name: data[name] for name in ("logits", "labels", "features")})


if __name__ == "__main__":
    main()

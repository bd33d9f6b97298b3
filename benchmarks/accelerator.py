"""Prove a machine: its training speed beside PyTorch, its agreement with the CPU, and the time of each fit.

python -m benchmarks.accelerator [--small]

It downloads nothing and needs no TensorFlow. Without PyTorch for this device, that column is empty. The exit
status is 1 if a calibrator or a metric disagrees with the CPU. --small shrinks everything to suit a CPU.
"""

import argparse
import functools
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import adats_jax as adats
from adats_jax.calibrators.methods import METHODS
from adats_jax.experiment.extras import require_experiments
from benchmarks.measuring import Arrays, in_new_process, made_up_outputs, print_table, seconds

# Dense bfloat16 TFLOP/s, as their makers publish them. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "v5 lite": 197}
_TARGET_RATIO = 1.1
_SAME = 1e-4  # The largest difference in a probability, and in a metric.
# Up to the v5e, a TPU's float32 logarithm may be off by 5e-4 of itself (JAX's docs/accuracy.md), and an NLL can be 5.
_SAME_ON_A_TPU = 2.5e-3
_SAME_FIT = 0.02  # In relative NLL. Rounding sends two fits of adats-paper along different paths.


class Size(NamedTuple):
    models: dict[str, int]  # A name, and a width that overrides it.
    batch: int
    seconds: float
    outputs: tuple[int, int, int]  # Rows, features and classes.
    epochs: int


FULL = Size({"resnet50": 0, "wrn28-10": 0}, 128, 8.0, (5000, 2048, 100), 50)
SMALL = Size({"resnet14": 4, "wrn10-1": 0}, 16, 0.5, (600, 32, 10), 2)


def _rate(run: Callable[[int], Any], duration: float) -> float:
    """Calls a second. `run` makes that many, and waits for them."""
    run(2)
    calls = max(2, int(duration * 4 / seconds(lambda: run(4))))
    return calls / seconds(lambda: run(calls))


def jax_training(name: str, size: Size) -> tuple[float, float, int]:
    """Images a second, FLOPs an image and parameters. The real feed is used, with its augmentation."""
    import jax

    from adats_jax.experiment.backbones.backbone import Backbone
    from adats_jax.experiment.datasets.images import ImageSet
    from adats_jax.experiment.settings import ModelSettings, RunSettings, TrainSettings
    from adats_jax.experiment.training import cluster, feed, loop, step

    backbone = Backbone(ModelSettings(name, width=size.models[name]), (32, 32, 3), 100)
    rng = np.random.default_rng(0)
    rows = 350 * size.batch
    mesh = cluster.mesh()
    images = ImageSet.whole(rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8), rng.integers(100, size=rows))
    train = TrainSettings(batch_size=size.batch)
    steps = loop.steps_per_dispatch(RunSettings())
    first = jax.device_get(jax.jit(functools.partial(step.initial_state, backbone, train))(np.uint32(0)))
    carried = cluster.replicate((first, step.TrainMetrics.empty()), mesh)
    batches = feed.training_batches(images, size.batch, 0, feed.dispatches(range(10**9), steps), mesh, images.nbytes)

    def run(dispatches: int) -> None:
        nonlocal carried
        for _ in range(dispatches):
            carried = step.make_step(backbone, train, 10**9, mesh)(*carried, next(batches))
        if not np.isfinite(carried[1].compute()["loss"]):
            raise SystemExit(f"the loss of {name} is not finite on this device")

    parameters = sum(leaf.size for leaf in first.variables.parameters.values())
    return _rate(run, size.seconds) * steps * size.batch, backbone.training_flops, parameters


def torch_training(name: str, size: Size, platform: str, parameters: int) -> float | None:
    if importlib.util.find_spec("torch") is None:
        return None
    from adats_jax.experiment.settings import ModelSettings
    from benchmarks import torch_reference as reference

    if {"gpu": "cuda", "cpu": "cpu"}.get(platform) != reference.DEVICE:
        return None
    architecture = ModelSettings(name, width=size.models[name]).architecture
    assert architecture is not None
    network = reference.network_like(architecture, 100)
    assert sum(leaf.numel() for leaf in network.parameters()) == parameters
    return _rate(reference.training_steps(network, size.batch), size.seconds) * size.batch


def machine() -> tuple[str, str, float, str]:
    """The platform, a description, the peak FLOP/s of all devices, and where that figure is from."""
    import jax

    from adats_jax.experiment.training.estimate import matmul_peak

    platform = jax.default_backend()
    kind = jax.devices()[0].device_kind
    count = jax.device_count()
    published = next((peak * 1e12 for name, peak in _PEAKS.items() if name in kind), None)
    peak = published or (matmul_peak() if platform == "cpu" else matmul_peak(8192, dtype="bfloat16"))
    return platform, f"{count} × {kind}, JAX {jax.__version__}", count * peak, "published" if published else "measured"


def _split(size: Size) -> list[Arrays]:
    rows, width, classes = size.outputs
    data = made_up_outputs(2 * rows, width, classes)
    return [{name: array[part] for name, array in data.items()} for part in (slice(rows), slice(rows, None))]


def calibrate(size: Size, folder: Path, on_cpu: bool) -> dict[str, Any]:
    """Fit, predict and score. The CPU goes second, and also predicts with the calibrators that the device saved."""
    if on_cpu:
        os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    from scipy.special import softmax

    from adats_jax.metrics import binary

    calibration, test = _split(size)
    results = dict[str, Any]()
    for method, entry in METHODS.items():
        path = folder / f"{method}.adats"
        times = []
        fit: Any = functools.partial(adats.fit, *calibration.values(), method=method)
        for _ in range(0 if on_cpu else 2):
            start = time.perf_counter()
            calibrator = fit(**({"epochs": size.epochs} if "epochs" in entry.options else {}))
            times.append(time.perf_counter() - start)
            calibrator.save(path)
        short = fit(**({"epochs": 2} if "epochs" in entry.options else {}))  # 50 epochs take minutes on a CPU.
        nll = adats.evaluate(short.predict_proba(test["logits"], test["features"]), test["labels"])["nll"]
        # NumPy arrays would be predicted on the host.
        on_device = adats.load(path).predict_proba(*jax.device_put((test["logits"], test["features"])))
        results[method] = np.asarray(on_device), nll, times
    probabilities = softmax(test["logits"], axis=1)
    for name in filter(str.islower, adats.metrics.__all__):
        scores = test["logits"] if "dempster" in name else probabilities
        labels = test["labels"]
        if hasattr(binary, name):  # The first class against the rest.
            scores = scores[:, 0]
            labels = (labels == 0).astype(int)
        results[name] = np.hstack(jax.tree.leaves(jax.jit(getattr(adats.metrics, name))(scores, labels)))
    return results


def report_agreement(device: dict[str, Any], cpu: dict[str, Any], platform: str) -> bool:
    rows = []
    allowed = _SAME_ON_A_TPU if platform == "tpu" else _SAME
    for method in METHODS:
        probabilities, nll, times = device[method]
        expected, expected_nll, _ = cpu[method]
        gap = np.abs(probabilities - expected).max()
        drift = abs(nll / expected_nll - 1)
        agrees = gap <= allowed and drift <= _SAME_FIT
        rows.append([method, *(f"{value:.2f}" for value in times), f"{gap:.1e}", f"{drift:.1e}", agrees])
    header = ["method", "first fit, s", "second, s", "probabilities differ by", "a new fit's NLL by", "agrees"]
    print_table("Calibrators, against the CPU", header, rows)
    gaps = {name: np.abs(device[name] - cpu[name]).max() for name in device if name not in METHODS}
    metrics = [[name, f"{gap:.1e}", gap <= allowed] for name, gap in gaps.items()]
    print_table("Metrics, against the CPU", ["metric", "differs by", "agrees"], metrics)
    return all(row[-1] for row in rows + metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true")
    size = SMALL if parser.parse_args().small else FULL
    start = time.perf_counter()
    try:
        require_experiments()
    except adats.InputError as error:
        raise SystemExit(f"The training benchmark cannot run: {error}") from error
    # Each part has its own process, so that JAX and PyTorch never share the device's memory.
    platform, description, peak, source = in_new_process(machine)
    if platform == "cpu" and size is FULL:
        raise SystemExit("JAX found no accelerator. Install jax[cuda12] or jax[tpu], or add --small.")
    rows = []
    for name in size.models:
        rate, flops, parameters = in_new_process(jax_training, name, size)
        theirs = in_new_process(torch_training, name, size, platform, parameters)
        beside = [f"{theirs:,.0f}", f"{theirs * flops / peak:.0%}", f"{rate / theirs:.2f}"] if theirs else ["–"] * 3
        rows.append([name, f"{rate:,.0f}", f"{rate * flops / peak:.0%}", *beside])
    title = f"Training in batches of {size.batch} on {description}; {source} peak {peak / 1e12:.3g} TFLOP/s"
    ratio = f"ratio (the target on a GPU is {_TARGET_RATIO})"
    print_table(title, ["backbone", "images a second", "of peak", "PyTorch", "of peak", ratio], rows)
    with tempfile.TemporaryDirectory() as folder:
        device, cpu = (in_new_process(calibrate, size, Path(folder), on_cpu) for on_cpu in (False, True))
        agrees = report_agreement(device, cpu, platform)
    print(f"\nThis took {time.perf_counter() - start:.0f} seconds.")
    if not agrees:
        raise SystemExit("This device disagrees with the CPU.")


if __name__ == "__main__":
    main()

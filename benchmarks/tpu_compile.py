"""Compile the full-size programs with the real TPU compiler, for a v5e-8, without a TPU.

pip install --no-deps --target build/libtpu "$(python -m benchmarks.tpu_compile --requirement)"
PYTHONPATH=build/libtpu python -m benchmarks.tpu_compile [--json] [--small] [--only TEXT] [--dump FOLDER]

Keep libtpu out of the environment itself: JAX would load it in every process, and it would ask a cloud metadata
server about its TPU. Here it is loaded with that query off, in a process that has no network. Linux only.

An estimate sums the compiler's cycles for each operation. Nearly all collectives are batch normalisation's, which keep
the results the same on any number of devices.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.measuring import print_table

_CLOCK_HERTZ = 1.5e9  # A v5e has four 128 x 128 matrix units, and 197 TFLOP/s.
_ISOLATED = "ADATS_IN_OWN_NETWORK_NAMESPACE"
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "JAX_PLATFORMS": "cpu",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}
_DATASETS = {"cifar": (45_000, 32, 100), "tiny-imagenet": (95_000, 64, 200)}  # Rows, side and classes.
_BATCH = 128
_METRIC = "metric "
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?[\w.-]+ = (?P<result>.*?) (?P<operation>[a-z][a-z-]*)\(")
_MOVES_NO_DATA = {"parameter", "tuple", "get-tuple-element", "while", "bitcast", "call", "opt-barrier"}


def _shapes(tree: Any, sharding: Any) -> Any:
    import jax

    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def _programs(small: bool) -> Iterator[tuple[str, Callable[[], Any], int, int]]:
    """Each program's name, how to lower it, its steps, and the number of values in the dataset that it reads."""
    import jax
    import numpy as np
    from jax.experimental import topologies
    from jax.sharding import NamedSharding, PartitionSpec

    from adats_jax import metrics
    from adats_jax.calibrators.methods import check_options
    from adats_jax.experiment.backbones.backbone import Backbone
    from adats_jax.experiment.settings import ModelSettings, TrainSettings
    from adats_jax.experiment.training import extraction, loop, step
    from adats_jax.metrics import binary
    from adats_jax.paper import algorithm as paper
    from adats_jax.paper.model import Example, Sizes
    from adats_jax.runtime.sharding import DATA_AXIS, by_rows, data_mesh, replicated

    mesh = data_mesh(topologies.get_topology_desc("v5e:2x4", "tpu").devices)
    train = TrainSettings()
    everywhere: Any = functools.partial(jax.ShapeDtypeStruct, sharding=replicated(mesh))
    batch_axis = NamedSharding(mesh, PartitionSpec(None, DATA_AXIS))

    def training(backbone: Backbone, rows: int) -> Any:
        state = jax.eval_shape(
            lambda: (step.initial_state(backbone, train, jax.numpy.uint32(0)), step.TrainMetrics.empty())
        )
        batches = step.Batches(
            everywhere((rows, math.prod(backbone.image_shape)), np.uint8),
            everywhere((rows,), np.int32),
            jax.ShapeDtypeStruct((loop.ACCELERATOR_STEPS, _BATCH), np.int32, sharding=batch_axis),  # type: ignore[arg-type]
        )
        return step.make_step(backbone, train, 1000, mesh).lower(*_shapes(state, replicated(mesh)), batches)

    def extracting(backbone: Backbone) -> Any:
        images = jax.ShapeDtypeStruct((_BATCH, *backbone.image_shape), np.uint8, sharding=by_rows(mesh))
        return extraction.forward(backbone, mesh).lower(_shapes(backbone.shapes(), replicated(mesh)), images)

    for model in ["wrn10-1"] if small else ["resnet50", "wrn28-10"]:
        for dataset, (rows, side, classes) in list(_DATASETS.items())[: 1 if small else None]:
            backbone = Backbone(ModelSettings(model, precision="bfloat16"), (side, side, 3), classes)
            size = rows * side * side * 3
            name = f"{model} {dataset}"
            yield f"train {name}", functools.partial(training, backbone, rows), loop.ACCELERATOR_STEPS, size
            yield f"extract {name}", functools.partial(extracting, backbone), 1, size

    rows = 5000
    width = 2048
    steps = 40
    options = check_options("adats-paper", {})
    sizes = Sizes(width, 100, options["latent"], options["hidden"], options["head_hidden"])
    chip: Any = functools.partial(jax.ShapeDtypeStruct, sharding=replicated(data_mesh(list(mesh.devices[:1]))))

    def calibrating() -> Any:
        """As in a fit of 5,000 rows, which are too few to shard: one epoch on one chip."""
        start = paper.initial_state(sizes, np.random.default_rng(0))
        state = jax.tree.map(lambda leaf: chip((1, *leaf.shape), leaf.dtype), start)
        data = Example(chip((rows, 100), "f4"), chip((rows, width), "f4"), chip((rows,), "i4"))
        draws = (
            chip((1, steps, _BATCH), "i4"),
            chip((1, steps, _BATCH, sizes.latent), "f4"),
            chip((steps, _BATCH), "f4"),
        )
        return paper.train_epoch.lower(sizes, state, data, *draws, chip((), "f4"), chip((), "f4"), None)

    yield "adats-paper step", calibrating, steps, rows * width

    for name in filter(str.islower, metrics.__all__):
        scores = chip((10_000,) if hasattr(binary, name) else (10_000, 100), "f4")
        lower = functools.partial(jax.jit(getattr(metrics, name)).lower, scores, chip((10_000,), "i4"))
        yield f"{_METRIC}{name}", lower, 1, 0


def read_program(text: str, steps: int, dataset_values: int) -> dict[str, Any]:
    """What one step costs, from the optimised program. The body of the loop over steps counts in full."""
    counts = dict.fromkeys(("dataset_copies", "float32_convolutions", "collectives", "loops"), 0)
    cycles = 0.0
    fused = set(re.findall(r"calls=(%[\w.-]+)", text))
    for computation in text.split("\n\n"):
        is_entry = "ENTRY " in computation
        is_fused = computation.strip().split(" ")[0] in fused
        types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", computation))
        for line in computation.splitlines():
            if not (found := _INSTRUCTION.match(line)):
                continue
            operation = found["operation"]
            shapes = re.findall(r"\w+\[([\d,]+)\]", found["result"])
            is_whole = any(math.prod(map(int, shape.split(","))) == dataset_values for shape in shapes)
            counts["dataset_copies"] += is_whole and not is_fused and operation not in _MOVES_NO_DATA
            counts["collectives"] += operation.startswith(("all-", "collective-")) and not operation.endswith("done")
            counts["loops"] += operation == "while"
            if operation == "convolution" and "conv_general_dilated" in line:
                operands = re.findall(r"%[\w.-]+", line[found.end() :].split(")")[0])
                counts["float32_convolutions"] += any(types.get(name) == "f32" for name in operands)
            if estimate := re.search(r'"estimated_cycles":"(\d+)"', line):
                cycles += int(estimate[1]) / (steps if is_entry else 1)
    counts["loops"] -= steps > 1
    return {"estimated_seconds": cycles / _CLOCK_HERTZ, **counts}


def _compile_all(flags: argparse.Namespace) -> None:
    results = []
    for name, lower, steps, dataset_values in _programs(flags.small):
        if flags.only in name:
            print(f"Compiling {name}.", file=sys.stderr)
            compiled = lower().compile()
            if flags.dump:
                flags.dump.mkdir(parents=True, exist_ok=True)
                (flags.dump / f"{name.replace(' ', '_')}.hlo").write_text(compiled.as_text())
            memory = {"temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}
            results.append({"name": name, **memory, **read_program(compiled.as_text(), steps, dataset_values)})
    if not results:
        raise SystemExit(f"no program has {flags.only!r} in its name")
    if flags.json:
        print(json.dumps(results))
    else:
        rows = [[f"{value:.3g}" if isinstance(value, float) else value for value in row.values()] for row in results]
        print_table(
            "Compiled for a v5e-8; the seconds are the compiler's estimate for one step", list(results[0]), rows
        )
    training = [row for row in results if not row["name"].startswith(_METRIC)]  # Some metrics search, in a loop.
    if any(row["dataset_copies"] or row["loops"] for row in training):
        raise SystemExit("a program copies its dataset or has a needless loop")
    if any(row["float32_convolutions"] for row in results if row["name"].startswith("train ")):  # Extraction must.
        raise SystemExit("a training step convolves in float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object for each program")
    parser.add_argument("--small", action="store_true", help="a WRN10-1 in place of the full-size backbones")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the programs with this in their name")
    parser.add_argument("--dump", type=Path, metavar="FOLDER", help="write the optimised programs there")
    parser.add_argument("--requirement", action="store_true", help="print the libtpu that this JAX is built for")
    flags = parser.parse_args()
    if flags.requirement:
        print(next(one.split(";")[0] for one in importlib.metadata.requires("jax") or () if one.startswith("libtpu")))
        return
    if importlib.util.find_spec("libtpu") is None:
        raise SystemExit(f"libtpu is missing.\n\n{__doc__}")
    if not os.environ.get(_ISOLATED):
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        raise SystemExit(subprocess.run(command, env=os.environ | {_ISOLATED: "1"}).returncode)
    with tempfile.TemporaryDirectory() as logs:
        os.environ.update(_OFFLINE, TPU_LOG_DIR=logs)
        _compile_all(flags)


if __name__ == "__main__":
    main()

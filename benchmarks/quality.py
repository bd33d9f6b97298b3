"""Every method against one temperature, with an ablation.

python -m benchmarks.quality FOLDER [--seeds 3] [--paper] [--peer]
    [--parts test,baselines,augmented,ablation,few,multilabel]

FOLDER has a folder for each classifier, with calibration.npz and test.npz, and perhaps shifted.npz and
augmented.npz. Each holds logits or probabilities, labels and features. The part `multilabel` is for a folder whose
labels are matrices of 0 and 1, and runs only if named.

The published sets have these calibration rows, classes and features: cifar10-resnet56 and -resnet20, 5,000, 10 and 64;
cifar100-convnet (a small residual network), -dinov2 and -resnet50, 5,000, 100, and 512, 384 and 2,048; sst2, 1,000, 2
and 768; banking77 and clinc150, 3,000, 77 and 150, and 384; adult, 5,000, 2 and 107; letter-mlp and -forest, 4,000, 26,
and 128 and 16; mammography, 3,000, 2 and 6. The LightGBM of mammography has class weights. --peer runs probmetrics.
"""

import argparse
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy.special import softmax

import adats_jax as adats
from adats_jax.calibrators.methods.adaptive import auto, stack
from benchmarks.measuring import Arrays, inputs, one_temperature, print_table, read_sets, take

Sets = dict[str, dict[str, Arrays]]
_KERNEL_STEPS = ("wide_step", "narrow_step")
_OF_FEATURES = ("likelihood", "alignment", "votes", *_KERNEL_STEPS, "trees")
_ROOT_STEPS = ("square_root_step", "eighth_root_step")
_CURVES = ("square_root", "eighth_root", "times_confidence")
_LEFT_OUT = {
    "nothing": (),
    **{f"`{name}`": (name,) for name in _OF_FEATURES},
    "the steps on the roots": _ROOT_STEPS,
    "the roots and `times_confidence`": _CURVES,
    "all features": _OF_FEATURES,
    "all features, and the steps on the roots": (*_OF_FEATURES, *_ROOT_STEPS),
    "everything but `log_probability`": (*_OF_FEATURES, *_ROOT_STEPS, *_CURVES),
}


def against_baseline(
    fit: Callable[[Arrays, int], Any], splits: dict[str, Arrays], seeds: int, rows: int | None = None
) -> dict[str, np.ndarray]:
    """For each evaluation split: the NLL ratio to one temperature, the ECE in percent, and one temperature's."""
    runs: dict[str, list[list[float]]] = {split: [] for split in ("test", "shifted") if split in splits}
    for seed in range(seeds):
        calibration = splits["calibration"]
        if rows is not None:
            calibration = take(calibration, np.random.default_rng(seed).permutation(len(calibration["labels"]))[:rows])
        predictors = fit(calibration, seed), one_temperature(calibration)
        for split, results in runs.items():
            ours, theirs = (adats.evaluate(predict(splits[split]), splits[split]["labels"]) for predict in predictors)
            results.append([ours["nll"] / theirs["nll"], 100 * ours["ece"], 100 * theirs["ece"]])
    return {split: np.mean(results, axis=0) for split, results in runs.items()}


def ours(method: str, **arguments: Any) -> Callable[[Arrays, int], Any]:
    def fit(calibration: dict[str, Any], seed: int) -> Any:
        calibrator = adats.fit(**calibration, method=method, seed=seed, **arguments)
        return lambda rows: calibrator.predict_proba(**inputs(rows))

    return fit


def peer(name: str) -> Callable[[Arrays, int], Any]:
    from probmetrics.calibrators import get_calibrator

    def plain(rows: Arrays) -> np.ndarray:
        return rows["probabilities"] if "probabilities" in rows else softmax(rows["logits"].astype(np.float64), axis=1)

    def fit(calibration: Arrays, _: int) -> Any:
        calibrator = get_calibrator(name).fit(plain(calibration), calibration["labels"])
        return lambda rows: calibrator.predict_proba(plain(rows))

    return fit


def _print(title: str, split: str, columns: dict[str, dict[str, dict[str, np.ndarray]]]) -> None:
    names = [name for name, splits in next(iter(columns.values())).items() if split in splits]
    table = np.array([[column[name][split] for column in columns.values()] for name in names])
    labelled = zip([*names, "mean", "median"], [*table, table.mean(axis=0), np.median(table, axis=0)], strict=True)
    rows = [
        [name, f"{row[0, 2]:.2f}", *(f"{ratio:.4f} / {ece:.2f}" for ratio, ece, _ in row)] for name, row in labelled
    ]
    print_table(f"{title}: NLL ratio to one temperature / ECE %", ["set", "one temperature's ECE", *columns], rows)


def held_out(sets: Sets, flags: argparse.Namespace) -> None:
    methods = {
        "temperature": 1,
        **({"adats-paper": 1} if flags.paper else {}),
        "adats": flags.seeds,
        "auto": flags.seeds,
    }
    columns = {
        f"`{method}`": {name: against_baseline(ours(method), splits, seeds) for name, splits in sets.items()}
        for method, seeds in methods.items()
    }
    storing = ours("auto", store_features=True)
    columns["storing rows"] = {name: against_baseline(storing, splits, flags.seeds) for name, splits in sets.items()}
    for name, splits in sets.items() if flags.peer else ():  # Chosen by NLL on the test rows, which favours it.
        tried = ["temp-scaling", "svs", "sms", *["quadratic-scaling"] * int(splits["test"]["labels"].max() == 1)]
        results = (against_baseline(peer(one), splits, 1) for one in tried)
        columns.setdefault("probmetrics, best", {})[name] = min(results, key=lambda result: result["test"][0])
    _print("Test rows", "test", columns)
    _print("Shifted rows", "shifted", columns)


def baselines(sets: Sets, flags: argparse.Namespace) -> None:
    columns = {
        f"`{method}`": {name: against_baseline(ours(method), splits, 1) for name, splits in sets.items()}
        for method in ("vector", "dirichlet", "isotonic", "ets", "pts")
    }
    _print("Baselines on test rows", "test", columns)


def augmented(sets: Sets, flags: argparse.Namespace) -> None:
    column = {}
    for name, splits in sets.items():
        if "augmented" in splits:
            copies = {f"augmented_{role}": values for role, values in inputs(splits["augmented"]).items()}
            column[name] = against_baseline(ours("adats", **copies), splits, flags.seeds)
    for split in dict.fromkeys(split for splits in column.values() for split in splits):
        _print(f"With augmented rows, on {split} rows", split, {"`adats`": column})


def leaving_out(names: Collection[str]) -> AbstractContextManager[Any]:
    """Within this, the adaptive methods are fitted without the predictors of these names."""
    known = (*_OF_FEATURES, *_ROOT_STEPS, *_CURVES)
    if unknown := sorted(set(names) - set(known)):
        raise ValueError(f"Cannot leave out {', '.join(unknown)}. The predictors are {', '.join(known)}.")

    def fit_stack(logs: Any, predictors: dict[str, Any], *rest: Any) -> Any:
        return stack.fit_stack(logs, {name: one for name, one in predictors.items() if name not in names}, *rest)

    return mock.patch.object(auto, "fit_stack", fit_stack)


def ablation(sets: Sets, flags: argparse.Namespace) -> None:
    """Out of fold, on the calibration rows."""
    rows = []
    for part, names in _LEFT_OUT.items():
        with leaving_out(names):
            fits: list[Any] = [adats.fit(**splits["calibration"], method="auto") for splits in sets.values()]  # type: ignore[arg-type]
        ratios = np.array([1 - fit.summary.gain for fit in fits])
        if not names:
            whole = ratios
        worst = int(np.argmax(ratios - whole))
        rows.append(
            [part, f"{ratios.mean():.4f}", f"{(ratios - whole)[worst]:+.3f} on {list(sets)[worst]}" if names else ""]
        )
    print_table("`auto` out of fold: NLL ratio to `temperature`", ["left out", "mean", "largest loss"], rows)


def few_rows(sets: Sets, flags: argparse.Namespace) -> None:
    table = []
    for rows in (200, 1000):
        for method in ("adats", "auto"):
            ratios = [against_baseline(ours(method), splits, flags.seeds, rows)["test"][0] for splits in sets.values()]
            table.append([rows, f"`{method}`", f"{np.mean(ratios):.4f}", f"{max(ratios):.4f}"])
    print_table("Few calibration rows: NLL ratio to one temperature", ["rows", "method", "mean", "worst set"], table)


def multilabel(sets: Sets, flags: argparse.Namespace) -> None:
    methods = ("temperature", "adats", "auto")
    rows = []
    for name, splits in sets.items():
        predictors = (ours(method, multilabel=True)(splits["calibration"], 0) for method in methods)
        scores = (adats.evaluate(one(splits["test"]), splits["test"]["labels"], multilabel=True) for one in predictors)
        rows.append([name, *(f"{score['nll']:.4f}" for score in scores)])
    print_table("Several labels a row: NLL of a cell", ["set", *methods], rows)


def main() -> None:
    parts = {"test": held_out, "baselines": baselines, "augmented": augmented, "ablation": ablation, "few": few_rows}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--parts", default=",".join(parts))
    parser.add_argument("--paper", action="store_true", help="add adats-paper, with one seed; it takes minutes")
    parser.add_argument("--peer", action="store_true", help="add the best method of probmetrics")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", adats.CalibrationWarning)
    sets = read_sets(flags.folder)
    for part in flags.parts.split(","):
        (parts | {"multilabel": multilabel})[part](sets, flags)


if __name__ == "__main__":
    main()

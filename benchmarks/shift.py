"""`monitor` and `adapt` on batches whose labels they never see.

python -m benchmarks.shift FOLDER [--figure severity.png]

FOLDER is as for benchmarks.quality. A classifier may also have corrupted.npz, whose first axis counts batches and
whose `names` end in their severity, and unknown.npz, with rows of no class.
"""

import argparse
import collections
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

import adats_jax as adats
from adats_jax.report.plots import style
from benchmarks.measuring import Arrays, inputs, one_temperature, print_table, read_sets, take

_BATCHES = 20
_BATCH_ROWS = 1000
_RAREST_SHARE = 0.02


def _skewed(rows: Arrays, rng: np.random.Generator) -> Arrays:
    chances = rng.permutation(np.geomspace(1, _RAREST_SHARE, rows["logits"].shape[1]))
    return take(rows, rng.random(len(rows["labels"])) < chances[rows["labels"]])


def _measure(calibrator: adats.Calibrator, baseline: Any, rows: Arrays, shares: Any = None) -> dict[str, Any]:
    told = inputs(rows) | {"class_shares": shares}
    adapted = calibrator.adapt(**told)
    drift = calibrator.monitor(**told)
    each = {
        "plain": baseline(rows),
        "fitted": calibrator.predict_proba(**inputs(rows)),
        "adapted": adapted.predict_proba(**inputs(rows)),
    }
    scores = {
        f"{name} {score}": value
        for name, one in each.items()
        for score, value in adats.evaluate(one, rows["labels"]).items()
    }
    low, high = drift.accuracy_interval
    truth = scores["plain accuracy"]
    return scores | {
        "kind": drift.kind,
        "error": abs(drift.accuracy - truth),
        "holds": low <= truth <= high,
        "width": high - low,
    }


def _draw(path: Path, severities: np.ndarray, curves: dict[str, list[float]]) -> None:
    with style.styled():
        figure, (axes,) = style.panels(1, 1, 3.0)
        figure.set_figwidth(7)
        levels = np.unique(severities)
        looks = zip((style.ORANGE, style.GREY, style.BLUE, style.GREEN), "sxod", strict=True)
        for (label, values), (colour, marker) in zip(curves.items(), looks, strict=True):
            means = [100 * np.mean(values, where=severities == level) for level in levels]
            axes.plot(levels, means, color=colour, marker=marker, label=label)
        axes.set(xlabel="severity of the corruption", ylabel="ECE, %", xticks=levels, ylim=(0, None))
        axes.legend()
    path.write_bytes(style.Plot("severity", "", "", figure).render("png"))


def corruption(name: str, splits: dict[str, Arrays], figure: Path | None) -> None:
    rng = np.random.default_rng(0)
    test = splits["test"]
    baseline = one_temperature(splits["calibration"])
    corrupted = [take(splits["corrupted"], index) for index in range(len(splits["corrupted"]["labels"]))]
    cases = {
        "nothing": (
            [take(test, rng.choice(len(test["labels"]), _BATCH_ROWS, replace=False)) for _ in range(_BATCHES)],
            None,
        ),
        "the shares": ([_skewed(test, rng) for _ in range(_BATCHES)], None),
        "the inputs": (corrupted, None),
        "the inputs; told the same shares": (corrupted, "same"),
        "both": ([_skewed(rows, rng) for rows in corrupted], None),
    }
    table = []
    watched = []
    curves = dict[str, list[float]]()
    for method in ("adats", "auto"):
        calibrator = adats.fit(**splits["calibration"], method=method)  # type: ignore[arg-type]
        for case, (batches, shares) in cases.items():
            runs = [_measure(calibrator, baseline, rows, shares) for rows in batches]
            mean = {key: np.mean([run[key] for run in runs]) for key in runs[0] if key != "kind"}
            changes = (
                f"{mean[f'plain {score}']:.1%} to {mean[f'adapted {score}']:.1%}" for score in ("ece", "accuracy")
            )
            table.append([f"`{method}`", case, *changes, f"{mean['adapted nll'] / mean['plain nll']:.3f}"])
            if method == "adats":
                kinds = ", ".join(
                    f"{count} {kind}" for kind, count in collections.Counter(run["kind"] for run in runs).most_common()
                )
                watched.append(
                    [case, kinds, f"{100 * mean['error']:.1f}", f"{mean['holds']:.0%}", f"{100 * mean['width']:.1f}"]
                )
            if method == "adats" and batches is corrupted:
                lines = (
                    {"adapted, told the class shares": "adapted"}
                    if shares
                    else {"one temperature": "plain", "adats": "fitted", "adats, adapted without labels": "adapted"}
                )
                curves |= {label: [run[f"{key} ece"] for run in runs] for label, key in lines.items()}
    print_table(
        f"{name}: from one temperature to adapted", ["method", "what moved", "ECE", "accuracy", "NLL ratio"], table
    )
    print_table(
        f"{name}: monitor", ["what moved", "found", "error of accuracy, points", "interval holds", "its width"], watched
    )
    if figure is not None:
        _draw(figure, np.array([int(str(one)[-1]) for one in splits["corrupted"]["names"]]), curves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--figure", type=Path, help="draw ECE against severity, as a PNG")
    flags = parser.parse_args()
    warnings.simplefilter("ignore", adats.CalibrationWarning)
    table = []
    for name, splits in read_sets(flags.folder).items():
        if "corrupted" in splits:
            corruption(name, splits, flags.figure)
            continue
        baseline = one_temperature(splits["calibration"])
        row = [name]
        calibrators = [adats.fit(**splits["calibration"], method=method) for method in ("adats", "auto")]  # type: ignore[arg-type]
        for calibrator in calibrators:
            run = _measure(calibrator, baseline, splits["test"])
            row.append(f"{run['kind']}, {run['adapted nll'] / run['fitted nll']:.4f}")
        run = _measure(calibrators[0], baseline, splits["shifted"]) if "shifted" in splits else {}
        table.append([*row, f"{run['plain ece']:.1%} to {run['adapted ece']:.1%}" if run else "–"])
        if "unknown" in splits:
            known, unknown = (calibrators[0].novelty(**inputs(splits[split])) for split in ("test", "unknown"))
            is_unknown = np.arange(len(known) + len(unknown)) >= len(known)
            print(f"{name}: the AUROC of novelty is {roc_auc_score(is_unknown, np.concatenate([known, unknown])):.4f}")
    if table:
        header = ["set", "`adats`", "`auto`", "shifted rows: ECE of one temperature, and of `adats` adapted"]
        print_table("Adapting to the test rows: what was found, and the NLL against the unadapted fit", header, table)


if __name__ == "__main__":
    main()

"""Every method against one temperature and against probmetrics, with an ablation.

python -m benchmarks.quality FOLDER [--seeds 3] [--paper]

FOLDER has a folder for each classifier, with calibration.npz and test.npz, and perhaps shifted.npz and
augmented.npz. Each holds logits, labels and features.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from probmetrics.calibrators import get_calibrator
from scipy.special import softmax

import adats_jax as adats
from adats_jax.calibrators.methods.adaptive import vae
from benchmarks.measuring import Arrays, print_table

Predictor = Callable[[Arrays], np.ndarray]
Fitter = Callable[[dict[str, Arrays], int], Predictor | None]
Scores = dict[str, tuple[float, float]]  # NLL and ECE, by split.


def ours(method: str, use_features: bool = True, augmented: bool = False, rows: int | None = None) -> Fitter:
    def fit(splits: dict[str, Arrays], seed: int) -> Predictor | None:
        data: dict[str, Any] = dict(splits["calibration"])
        if rows is not None:
            chosen = np.random.default_rng(seed).permutation(len(data["labels"]))[:rows]
            data = {name: array[chosen] for name, array in data.items()}
        if augmented:
            if "augmented" not in splits:
                return None
            data |= {f"augmented_{name}": splits["augmented"][name] for name in ("logits", "features")}
        calibrator = adats.fit(**(data if use_features else data | {"features": None}), method=method, seed=seed)
        return lambda test: calibrator.predict_proba(test["logits"], test["features"])

    return fit


def without_elbo_steps(splits: dict[str, Arrays], seed: int) -> Predictor | None:
    with mock.patch.object(vae, "_fit_folds", closed_form_only):
        return ours("adats")(splits, seed)


def closed_form_only(start: Any, class_means: np.ndarray, *_: Any) -> Any:
    return jax.tree.map(lambda leaf: np.stack([leaf] * len(class_means)), start)._replace(class_means=class_means)


def uncalibrated(splits: dict[str, Arrays], seed: int) -> Predictor:
    return lambda test: softmax(test["logits"].astype(np.float64), axis=1)


def peer(name: str, splits: dict[str, Arrays], seed: int) -> Predictor:
    probabilities = uncalibrated(splits, seed)
    calibrator = get_calibrator(name).fit(probabilities(splits["calibration"]), splits["calibration"]["labels"])
    return lambda test: calibrator.predict_proba(probabilities(test))


def score(fitter: Fitter, splits: dict[str, Arrays], seeds: int) -> Scores:
    predictors = [predictor for seed in range(seeds) if (predictor := fitter(splits, seed))]
    scores = {}
    for split in {"test", "shifted"} & set(splits) if predictors else ():
        runs = [adats.evaluate(predict(splits[split]), splits[split]["labels"]) for predict in predictors]
        scores[split] = float(np.mean([run["nll"] for run in runs])), float(np.mean([run["ece"] for run in runs]))
    return scores


def best_peer(splits: dict[str, Arrays]) -> Scores:
    """Chosen by NLL on the test rows, which favours it."""
    is_binary = splits["test"]["logits"].shape[1] == 2
    names = ["temp-scaling", "svs", "sms", *["quadratic-scaling"] * is_binary]
    return min((score(functools.partial(peer, name), splits, 1) for name in names), key=lambda scores: scores["test"])


def report(title: str, split: str, results: dict[str, list[Scores]], baseline: list[Scores], names: list[str]) -> None:
    present = [index for index, scores in enumerate(baseline) if split in scores]
    rows = []
    for method, scores in results.items():
        pairs = {i: (scores[i][split][0] / baseline[i][split][0], scores[i][split][1]) for i in present if scores[i]}
        mean = tuple(np.mean(list(pairs.values()), axis=0)) if len(pairs) == len(present) else None
        cells = [f"{pair[0]:.4f} / {100 * pair[1]:.2f}" if pair else "–" for pair in (*map(pairs.get, present), mean)]
        rows.append([method, *cells])
    print_table(
        f"{title}: NLL ratio to one temperature / ECE %", ["method", *(names[i] for i in present), "mean"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--paper", action="store_true", help="add adats-paper, with one seed; it takes minutes")
    flags = parser.parse_args()
    folders = sorted(path.parent for path in flags.folder.glob("*/calibration.npz"))
    sets = [{path.stem: dict(np.load(path)) for path in folder.glob("*.npz")} for folder in folders]
    names = [folder.name for folder in folders]

    def each(fitter: Fitter, seeds: int = flags.seeds) -> list[Scores]:
        return [score(fitter, splits, seeds) for splits in sets]

    results = {
        "uncalibrated": each(uncalibrated, 1),
        "`temperature`": each(ours("temperature"), 1),
        "probmetrics, best": [best_peer(splits) for splits in sets],
        **({"`adats-paper`": each(ours("adats-paper"), 1)} if flags.paper else {}),
        "`adats`": each(ours("adats")),
        "`adats`, augmented": each(ours("adats", augmented=True)),
        "`adats-fused`": each(ours("adats-fused")),
    }
    baseline = results["`temperature`"]
    report("Test rows", "test", results, baseline, names)
    report("Shifted rows", "shifted", results, baseline, names)
    ablation = {
        "logits alone": each(ours("adats", use_features=False)),
        "+ the VAE's closed-form start": each(without_elbo_steps),
        "+ its ELBO steps (`adats`)": results["`adats`"],
    }
    report("Ablation, on test rows", "test", ablation, baseline, names)
    for rows in (200, 1000):
        few = {"`adats`": each(ours("adats", rows=rows))}
        report(f"{rows} calibration rows", "test", few, each(ours("temperature", rows=rows)), names)


if __name__ == "__main__":
    main()

"""The paper's claims on trained networks, with intervals over calibration splits.

python -m benchmarks.paper_claims WORKDIR [--splits 6]

WORKDIR is that of a finished run of configs/cifar10_pretrained.py, with synthetic corruptions. Its calibration and test
rows are dealt afresh for each split. The images that have corrupted copies always stay among the test rows.

The corruptions are at five severities, on 2,000 images. On all test images, the four ResNets' errors should be the
published 8.27, 7.37, 6.90 and 6.61%.
"""

import argparse
import collections
from typing import Any

import numpy as np
from etils import epath
from scipy import stats
from scipy.special import softmax

import adats_jax as adats
from adats_jax.calibrators.methods import AS_PUBLISHED
from adats_jax.experiment.datasets.corruptions import SYNTHETIC
from adats_jax.experiment.datasets.splits import chosen_rows
from adats_jax.experiment.plan import Member, Plan
from adats_jax.experiment.results import read_plan
from benchmarks.measuring import Arrays, inputs, print_table, take

_BASELINE = "temperature-ece"  # The paper's.
_METHODS = (_BASELINE, "temperature", AS_PUBLISHED, "adats")


def _arrays(plan: Plan, member: Member, *roles: str) -> list[Arrays]:
    sets = map(member.outputs, plan.with_role(*roles))
    return [{name: np.asarray(getattr(one, name)) for name in ("logits", "features", "labels")} for one in sets]


def _claims(calibrator: adats.Calibrator | None, test: Arrays, corrupted: list[Arrays]) -> dict[str, float]:
    def scores(rows: Arrays) -> dict[str, Any]:
        given = softmax(rows["logits"], axis=1) if calibrator is None else calibrator.predict_proba(**inputs(rows))
        return adats.evaluate(given, rows["labels"])

    clean = scores(test)
    is_right = test["logits"].argmax(axis=1) == test["labels"]
    temperatures = np.ones(len(is_right)) if calibrator is None else calibrator.temperature(**inputs(test))
    return {
        "ECE %": 100 * clean["ece"],
        "ECE under corruption %": 100 * np.mean([scores(rows)["ece"] for rows in corrupted]),
        "AURRA %": 100 * clean["aurra_confidence"],
        "T of wrong rows less T of right ones": temperatures[~is_right].mean() - temperatures[is_right].mean(),
        "100 × NLL": 100 * clean["nll"],
    }


def measure(plan: Plan, member: Member, splits: int) -> dict[str, dict[str, list[float]]]:
    """By claim and method, a figure for each split. All networks get the same splits."""
    calibration, test = _arrays(plan, member, "calibration", "test")
    corrupted = _arrays(plan, member, "corrupted")
    pooled = {name: np.concatenate([test[name], calibration[name]]) for name in test}
    copied = chosen_rows(len(test["labels"]), len(corrupted[0]["labels"]))
    if any(not np.array_equal(test["labels"][copied], rows["labels"]) for rows in corrupted):
        raise SystemExit("the corrupted sets are not in the order of the test rows")
    everything = np.arange(len(pooled["labels"]))
    figures: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for split in range(splits):
        chosen = np.random.default_rng(split).permutation(np.setdiff1d(everything, copied))[: plan.calibration_rows]
        held_out = take(pooled, np.setdiff1d(everything, chosen))
        for method in ("none", *_METHODS):
            options = {"method": "adats-paper", "rescale": False} if method == AS_PUBLISHED else {"method": method}
            calibrator = None if method == "none" else adats.fit(**take(pooled, chosen) | options, seed=split)
            for claim, figure in _claims(calibrator, held_out, corrupted).items():
                figures[claim].setdefault(method, []).append(figure)
    return figures


def _interval(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.2f} ± {stats.sem(values) * stats.t.ppf(0.975, len(values) - 1):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workdir", type=epath.Path)
    parser.add_argument("--splits", type=int, default=6)
    flags = parser.parse_args()
    plan = read_plan(flags.workdir)
    if plan is None or {spec.corruption in SYNTHETIC for spec in plan.with_role("corrupted")} != {True}:
        raise SystemExit(f"{flags.workdir} has no finished run with --config.evaluate.corrupted=synthetic")
    networks = {member.backbone: measure(plan, member, flags.splits) for member in plan.members}
    for claim in networks[plan.members[0].backbone]:
        figures = {name: np.array(list(claims[claim].values())) for name, claims in networks.items()}
        figures["mean"] = np.mean(list(figures.values()), axis=0)
        rows = [
            [name, *map(_interval, own), *(_interval(other - own[1], "+") for other in own[2:])]
            for name, own in figures.items()
        ]
        header = ["network", "none", *_METHODS, *(f"{method} less {_BASELINE}" for method in _METHODS[1:])]
        print_table(f"{claim}, with 95% intervals over {flags.splits} splits", header, rows)


if __name__ == "__main__":
    main()

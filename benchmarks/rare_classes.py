"""Binary tasks: `auto` beside scikit-learn, `flag` beside MAPIE's risk control, and false alarms among segments.

python -m benchmarks.rare_classes FOLDER [--parts auto,flag,segments] [--splits 200]

FOLDER is as for benchmarks.quality. One made-up set is added, from a model trained on down-sampled negatives.
"""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, softmax

import adats_jax as adats
from benchmarks.baselines import fit_peer
from benchmarks.measuring import Arrays, inputs, print_table, read_sets, take

_RECALL = 0.9
_SHARE = 0.05
_SEGMENTS = 50
_REPORTS = 200
Sets = dict[str, dict[str, Arrays]]


def down_sampled(rng: np.random.Generator, rows: int = 20_000) -> Arrays:
    """2.1% of the rows are positive, and the scores are 3.5 too high in log-odds."""
    log_odds = rng.normal(-4.6, 1.3, rows)
    return {"logits": np.c_[0 * log_odds, log_odds + 3.5], "labels": (rng.random(rows) < expit(log_odds)).astype(int)}


def _own_probabilities(rows: Arrays) -> np.ndarray:
    return rows["probabilities"].astype(float) if "probabilities" in rows else softmax(rows["logits"].astype(float), 1)


def _peer_nll(method: str, calibration: Arrays, test: Arrays) -> float:
    """The better of two ways to give it the scores. Its zeros are raised to 1e-6, or one row would decide the NLL."""
    seen, new = (_own_probabilities(rows).clip(1e-12) for rows in (calibration, test))
    # For sigmoid, `fit_peer` takes the log-odds. scikit-learn would give it a forest's probabilities as they are.
    forms = [
        (seen, new),
        *[[np.c_[np.ones(len(one)), np.exp(one[:, 1])] for one in (seen, new)]] * (method == "vector"),
    ]
    predictions = (fit_peer(method, first, calibration["labels"]).predict_proba(second) for first, second in forms)
    return min(adats.evaluate(one[:, 1].clip(1e-6, 1 - 1e-6), test["labels"])["nll"] for one in predictions)


def auto(sets: Sets, _: int) -> None:
    table = []
    for name, splits in sets.items():
        calibration = splits["calibration"]
        test = splits["test"]
        fits = [adats.fit(**calibration, method=method) for method in ("adats", "auto")]  # type: ignore[arg-type]
        scores = [adats.evaluate(one.predict_proba(**inputs(test)), test["labels"]) for one in fits]
        row = [name, *(f"{one['nll']:.4f}" for one in scores)]
        if fits[0].num_classes == 2:
            row += [f"{_peer_nll(method, calibration, test):.4f}" for method in ("vector", "isotonic")]
            row.append(f"{scores[1]['observed_to_expected']:.2f}")
        table.append(row)
    print_table("Test NLL", ["set", "adats", "auto", "sigmoid", "isotonic", "observed / expected"], table)


def mapie_flags(calibration: Arrays, test: Arrays, risk: str, target: float) -> np.ndarray:
    """On the classifier's own scores. Its thresholds are 100 of their quantiles, as its default steps of 0.01 are too
    coarse for rare positives. Where none is valid, it flags as we do."""
    from mapie.risk_control import BinaryClassificationController

    seen = _own_probabilities(calibration)
    new = _own_probabilities(test)
    thresholds = np.unique(np.quantile(seen[:, 1], expit(np.linspace(-5, 6, 100))))
    testing: Any = "bonferroni_holm" if risk == "precision" else "fixed_sequence"  # Precision is not monotone.
    options = {"list_predict_params": thresholds, "fwer_method": testing}
    options |= {"best_predict_param_choice": "recall"} if risk not in ("precision", "recall") else {}
    controller = BinaryClassificationController(np.asarray, risk, target, **options)  # type: ignore[arg-type]
    if controller.calibrate(seen, calibration["labels"]).best_predict_param is None:
        return np.full(len(new), risk == "recall")
    return controller.predict(new).astype(bool)


def _one_split(calibration: Any, test: Arrays, targets: dict[str, Any]) -> list[list[float]]:
    """For each target: the share flagged and whether the test rows met it, for `auto` and then MAPIE."""
    calibrator = adats.fit(**calibration, method="auto")
    is_positive = test["labels"] == 1
    results: list[list[Any]] = []
    for name, target in targets.items():
        ours = calibrator.flag(**inputs(test) | {name: target})
        theirs = mapie_flags(calibration, test, name.replace("share", "predicted_positive_fraction"), target)
        results.append([])
        for flagged in (ours, theirs):
            hits = (flagged & is_positive).sum()
            room = {"precision": hits - target * flagged.sum(), "recall": hits - target * is_positive.sum()}
            results[-1] += [
                flagged.mean(),
                room.get(name, target - flagged.mean()) >= 0,
                flagged.all() or not flagged.any(),
            ]
    return results


def flag(sets: Sets, count: int) -> None:
    table = []
    for name, splits in sets.items():
        pooled = {role: np.concatenate([one, splits["test"][role]]) for role, one in splits["calibration"].items()}
        if pooled["labels"].max() > 1:
            continue
        # Halfway from flagging every row to making no mistake.
        targets = {"precision": round((1 + pooled["labels"].mean()) / 2, 2), "recall": _RECALL, "share": _SHARE}
        size = len(splits["calibration"]["labels"])
        orders = (np.random.default_rng(seed).permutation(len(pooled["labels"])) for seed in range(count))
        runs = [_one_split(take(pooled, order[:size]), take(pooled, order[size:]), targets) for order in orders]
        for (kind, target), means in zip(targets.items(), np.mean(runs, axis=0), strict=True):
            cells = (f"{share:.2%} / {met:.1%} / {none:.0%}" for share, met, none in means.reshape(2, 3))
            table.append([name, f"{kind} {target}", *cells])
    print_table(
        "Rows flagged / splits that met the target / splits with no threshold",
        ["set", "target", "auto", "MAPIE"],
        table,
    )


def segments(*_: Any) -> None:
    table = []
    rng = np.random.default_rng(0)
    for mean in (-4.6, 0.0):
        named = 0
        for _report in range(_REPORTS):
            said = expit(rng.normal(mean, 1.3, 10_000))
            scores = adats.evaluate(said, rng.random(len(said)) < said, by=rng.integers(_SEGMENTS, size=len(said)))
            named += any(one["is_off"] for one in scores["segments"].values())
        table.append([f"{said.mean():.0%}", f"{named} of {_REPORTS}"])
    print_table(f"10,000 calibrated rows in {_SEGMENTS} segments", ["positives", "reports that name a segment"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", default="auto,flag,segments")
    parser.add_argument("--splits", type=int, default=200)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    sets = read_sets(flags.folder) | {"down-sampled": {"calibration": down_sampled(rng), "test": down_sampled(rng)}}
    for part in flags.parts.split(","):
        {"auto": auto, "flag": flag, "segments": segments}[part](sets, flags.splits)  # type: ignore[operator]


if __name__ == "__main__":
    main()

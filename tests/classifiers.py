"""Outputs of a made-up classifier, and calibrators fitted on them, shared by many tests."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import adats_jax

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(
    not (SHARED / "outputs").is_dir(), reason="the real classifiers' outputs are not here"
)
CLASSES, WIDTH, ROWS = 4, 12, 1000
METHODS = ("temperature", "temperature-ece", "adats-paper", "adats", "auto")
KEEP_THE_CLASS = METHODS[:4]


class Outputs(NamedTuple):
    logits: np.ndarray
    labels: np.ndarray
    features: np.ndarray


MEANS = np.random.default_rng(99).normal(size=(CLASSES, WIDTH)) * 0.6


def logits_of(features):
    """Overconfident logits that see only half of the features, so the other half has something to add."""
    seen = MEANS[:, : WIDTH // 2]
    return np.float32(2.5 * (features[:, : WIDTH // 2] @ seen.T - 0.5 * (seen**2).sum(axis=1)))


def outputs(seed=0, rows=ROWS):
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=rows)
    features = MEANS[labels] + rng.normal(size=(rows, WIDTH))
    return Outputs(logits_of(features), labels, features.astype(np.float32))


def noise_only(rows, seed=0):
    """Logits that one temperature calibrates perfectly, and features that say nothing."""
    return outputs(seed, rows)._replace(features=np.random.default_rng([seed, 1]).normal(size=(rows, 64)).astype("f4"))


def multilabel(seed=0):
    rows = outputs(seed)
    labels = (np.eye(CLASSES)[rows.labels] + np.eye(CLASSES)[rows.labels // 2] > 0).astype(int)
    return rows._replace(logits=rows.logits - rows.logits.mean(axis=1, keepdims=True), labels=labels)


def shifted(clean, seed=0):
    """The same rows with noisier logits, and an offset in the features that gives the shift away."""
    noise = np.random.default_rng(seed).normal(size=clean.logits.shape)
    return Outputs((clean.logits + 6 * noise).astype(np.float32), clean.labels, clean.features + np.float32(1.5))


def fit(logits, labels, features=None, method="adats", **options):
    quick = {"epochs": 2} if method == "adats-paper" else {}
    return adats_jax.fit(logits, labels, features=features, method=method, **(quick | options))


@functools.cache
def fitted(variant):
    """A method, perhaps followed by +augmented or +logits (which leaves out the features)."""
    method, _, extra = variant.partition("+")
    clean = outputs()
    if extra == "augmented":
        copy = shifted(clean)
        return fit(*clean, method, augmented_logits=copy.logits, augmented_features=copy.features)
    if extra == "logits":
        return fit(np.sign(clean.logits) * clean.logits**2, clean.labels, None, method)
    return fit(*clean, method)


VARIANTS = (*METHODS, "adats+augmented", "adats+logits")


def nll(calibrator, data):
    return adats_jax.evaluate(calibrator.predict_proba(data.logits, data.features), data.labels)["nll"]


def log_loss_of(probabilities, labels):
    """In float64 NumPy. A vector holds the probabilities of class 1."""
    if probabilities.ndim == 1:
        probabilities = np.c_[1 - probabilities, probabilities]
    return -np.log(np.float64(probabilities[np.arange(len(labels)), np.asarray(labels, int)]).clip(1e-30)).mean()


def calibrated_margins(seed, rows, shift=0.0):
    """One logit a row, and labels that follow it exactly, or with a `shift` in their log-odds."""
    rng = np.random.default_rng(seed)
    margins = rng.normal(0, 2, rows)
    return margins, (rng.random(rows) < 1 / (1 + np.exp(-margins - shift))).astype(int)


def shared_table(name, classifier, rows=None):
    """The calibration rows and the test rows of one classifier of a real table."""
    table = np.load(SHARED / "tables" / f"{name}.npz")
    split = int(table["calibration_rows"])
    columns = {"probabilities": table[classifier], "features": table["features"], "labels": table["labels"]}
    return [
        {key: values[part] for key, values in columns.items()} for part in (slice(rows or split), slice(split, None))
    ]

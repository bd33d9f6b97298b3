"""Made-up classifiers served over time."""

import collections
import functools
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

import adats_jax

CLASSES = 3


def period(rng, rows=300, bias=0.0, sharpness=1.0, tilt=0.0, decimals=None):
    """With no drift, the logits are calibrated. `tilt` makes the label depend on a feature that they do not see."""
    features = rng.normal(size=(rows, 4)).astype(np.float32)
    logits = 1.5 * features[:, :CLASSES]
    logits = logits if decimals is None else logits.round(decimals)
    truth = softmax(sharpness * logits + np.outer(bias + tilt * features[:, 3], [1, 0, 0]), axis=1)
    return logits, features, (truth.cumsum(axis=1)[:, :-1] < rng.random((rows, 1))).sum(axis=1)


@functools.cache
def frozen(method="auto"):
    logits, features, labels = period(np.random.default_rng(0), 3000)
    return adats_jax.fit(logits, labels, features, method=method)


class Run(NamedTuple):
    tracker: adats_jax.Tracker
    nll_ratio: float  # As served, against the frozen calibrator.
    coverage: float
    accuracies: np.ndarray
    coverages: np.ndarray
    recall: float  # Of class 1.


def serve(drift, periods=12, share=0.3, delay=1, seed=0, method="auto", choose=None, copies=1, **options):
    """`drift` gives the arguments of `period` for each step. `choose` may give the chance of each row's label.

    `delay` may be a function that gives each row's. With `copies`, each user sends so many like rows.
    """
    rng, parent = np.random.default_rng([1, seed]), frozen(method)
    tracker, due, figures = adats_jax.Tracker(parent, **options), collections.defaultdict(list), []
    for step in range(periods):
        if due[step]:
            ids, given, chances = map(np.concatenate, zip(*due[step], strict=True))
            tracker.label(ids, given, None if choose is None else chances)
        logits, features, labels = (np.repeat(array, copies, axis=0) for array in period(rng, **drift(step)))
        rows, calibrator = np.arange(len(labels)), tracker.calibrator
        nll = [-np.log(one.predict_proba(logits, features)[rows, labels]).mean() for one in (calibrator, parent)]
        coverage = calibrator.predict_set(logits, features)[rows, labels].mean()
        caught = calibrator.flag(logits, features, positive=1)[labels == 1]
        figures.append([*nll, coverage, np.mean(logits.argmax(axis=1) == labels), caught.sum(), len(caught)])
        ids = 10**6 * step + rows
        tracker.observe(logits, features, ids=ids, period=step, groups=ids // copies if copies > 1 else None)
        chance = np.full(len(rows), share) if choose is None else choose(logits, labels)
        known = np.repeat(rng.random(len(rows) // copies), copies) < chance
        delays = delay(rng, labels) if callable(delay) else np.full(len(rows), delay)
        for late in np.unique(delays[known]):
            due[step + late].append([array[known & (delays == late)] for array in (ids, labels, chance)])
    served, unchanged, coverages, accuracies, caught, positives = np.transpose(figures)
    recall = caught.sum() / positives.sum()
    return Run(tracker, served.sum() / unchanged.sum(), coverages.mean(), accuracies, coverages, recall)


def held(tracker):
    return [one["period"] for one in tracker.history() if one["waiting"]]


def rare_positives(rng, rows):
    """1.9% are positive, and the logit is overconfident."""
    labels = (rng.random(rows) < 0.019).astype(int)
    features = np.float32(rng.normal(size=(rows, 4)) + np.outer(labels, [1.5, 1.2, 0.8, 0]))
    return np.float32(1.3 * (features @ [1.5, 1.2, 0.8, 0] - 4.2)), features, labels


@functools.cache
def frozen_on_rare_positives():
    logits, features, labels = rare_positives(np.random.default_rng(0), 8000)
    return adats_jax.fit(logits, labels, features, method="auto")

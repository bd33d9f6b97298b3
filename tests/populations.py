"""Kinds of rows as they really come, each of which can be drawn afresh. Promises are tested over many such draws."""

import functools

import numpy as np
from scipy.special import expit, softmax

from tests.classifiers import noise_only


def _from_truth(truth, uniform):
    """Overconfident logits, and labels drawn from their true probabilities with these random numbers."""
    labels = (softmax(truth, axis=1).cumsum(axis=1)[:, :-1] < uniform[:, None]).sum(axis=1)
    return {"logits": np.float32(2 * truth), "labels": labels}


def rare_classes(rng, rows):
    """Five classes, the last of which has about 3% of the rows."""
    return _from_truth(2 * rng.normal(size=(rows, 5)) + [2, 1, 0.5, 0, -1.5], rng.random(rows))


def two_classes(rng, rows):
    margin = rng.normal(-0.5, 2, rows)
    return {"logits": np.float32(1.5 * margin), "labels": (rng.random(rows) < expit(margin)).astype(int)}


def ties(rng, rows):
    """Probabilities of class 1 at one decimal, as from a forest of ten trees."""
    exact = two_classes(rng, rows)
    return {"probabilities": expit(exact["logits"] / 1.5).round(1), "labels": exact["labels"]}


def groups(rng, rows):
    """Frames of clips of 1 to 12, which are alike and nearly always share their label."""
    clip = np.repeat(np.arange(rows), rng.integers(1, 13, rows))[:rows]
    truth = 2 * rng.normal(size=(rows, 3))[clip] + 0.1 * rng.normal(size=(rows, 3))
    return _from_truth(truth, rng.random(rows)[clip]) | {"groups": clip}


def weights(rng, rows):
    """Heavy-tailed weights, which are three times as large on the mistakes."""
    drawn = rare_classes(rng, rows)
    is_wrong = drawn["logits"].argmax(axis=1) != drawn["labels"]
    return drawn | {"sample_weight": rng.lognormal(0, 0.8, rows) * (1 + 2 * is_wrong)}


def copies(rng, rows):
    """Each row occurs five times, and nothing says so."""
    return {name: np.repeat(values, 5, axis=0) for name, values in rare_classes(rng, rows // 5).items()}


KINDS = {kind.__name__: kind for kind in (rare_classes, two_classes, ties, groups, weights, copies)}


def down_sampled(rng, rows, shift=3.5):
    """2.1% of the rows are positive, and the scores are too high, as after training on down-sampled negatives."""
    truth = rng.normal(-4.6, 1.3, rows)
    return {"logits": np.float32(truth + shift), "labels": (rng.random(rows) < expit(truth)).astype(int)}


def few_inputs(rng, rows):
    """Four yes/no features. The classifier is linear, and misses that the first two interact."""
    features = rng.integers(2, size=(rows, 4))
    linear = (features - 0.5) @ [3.0, 2.0, 1.5, 0.7]
    labels = rng.random(rows) < expit(linear + 1.5 * (features[:, 0] ^ features[:, 1]) - 0.75)
    return {"logits": np.float32(linear), "labels": labels.astype(int), "features": np.float32(features)}


def repeated_sentences(seed, sentences=100, tokens=8, repeats=3):
    """Each sentence occurs several times, all start with the same token, and the features are noise."""
    arrays = [array.reshape(sentences, tokens, *array.shape[1:]) for array in noise_only(sentences * tokens, seed)]
    for array, first in zip(arrays, noise_only(1, 12345), strict=True):
        array[:, 0] = first[0]
    return dict(zip(("logits", "labels", "features"), (np.repeat(one, repeats, axis=0) for one in arrays), strict=True))


def draws(kind, rows, count):
    return (kind(np.random.default_rng([1, seed]), rows) for seed in range(count))


@functools.cache
def population(kind, rows):
    """So many rows that a rate among them stands for the true one."""
    return kind(np.random.default_rng(2), rows)


def inputs(rows):
    return {name: rows[name] for name in ("logits", "probabilities", "features") if name in rows}


def unlabelled(rows):
    return {name: values for name, values in rows.items() if name != "labels"}

"""The estimate of accuracy without labels, on real rows."""

import numpy as np
import pytest

import adats_jax
from tests.classifiers import SHARED, needs_shared, shared_table

pytestmark = [pytest.mark.slow, needs_shared]


def estimates(rarest_share, **options):
    """Over the batches: the mean error of the estimate, how often its interval held, and that interval's width."""
    seen, corrupted = (
        np.load(SHARED / "shift/cifar10-resnet20" / name) for name in ("calibration.npz", "corrupted.npz")
    )
    calibrator = adats_jax.fit(**seen, method="temperature")
    found = []
    for logits, features, labels in zip(
        *(corrupted[name][::2] for name in ("logits", "features", "labels")), strict=True
    ):
        kept = np.random.default_rng(0).random(len(labels)) < rarest_share ** (labels / 9)
        drift = calibrator.monitor(logits[kept], features[kept], **options)
        accuracy = np.mean(logits[kept].argmax(axis=1) == labels[kept])
        low, high = drift.accuracy_interval
        found.append([abs(drift.accuracy - accuracy), low <= accuracy <= high, high - low])
    return np.mean(found, axis=0)


def test_it_is_within_a_few_points():
    error, held, _ = estimates(rarest_share=1)
    assert error < 0.035
    assert held > 0.95


def test_known_shares_narrow_its_interval():
    _, held, width = estimates(rarest_share=1, class_shares="same")
    assert held > 0.95
    assert width < 0.2


def test_it_holds_under_label_shift_too():
    error, held, _ = estimates(rarest_share=0.02)
    assert error < 0.08
    assert held > 0.9


def test_the_luck_of_a_few_calibration_rows_is_not_carried_into_it():
    errors = []
    for path in sorted((SHARED / "tables").glob("*.npz")):
        for classifier in ("forest", "mlp", "naive_bayes"):
            seen, new = shared_table(path.stem, classifier, 200)
            calibrator = adats_jax.fit(probabilities=seen["probabilities"], labels=seen["labels"], method="temperature")
            accuracy = np.mean(new["probabilities"].argmax(axis=1) == new["labels"])
            errors.append(calibrator.monitor(probabilities=new["probabilities"]).accuracy - accuracy)
    assert np.sqrt(np.mean(np.square(errors))) < 0.0205

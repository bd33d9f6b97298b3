"""Segmentation outputs, whose classes come first."""

import io

import jax
import numpy as np
import pytest
from scipy.special import softmax

import adats_jax

RNG = np.random.default_rng(0)
LOGITS = np.float32(3 * RNG.normal(size=(2, 5, 6, 10, 12)))
LABELS = (LOGITS / 2 + RNG.gumbel(size=LOGITS.shape)).argmax(axis=1, keepdims=True)
FEATURES = np.float32(RNG.normal(size=(2, 3, 6, 10, 12)))
LAST = np.moveaxis(LOGITS, 1, -1)


def test_evaluate_scores_them_or_names_the_axis():
    said, expected = softmax(LOGITS, axis=1), adats_jax.evaluate(softmax(LAST, axis=-1), LABELS[:, 0])
    for labels in (LABELS, LABELS[:, 0], np.arange(5).reshape(1, 5, 1, 1, 1) == LABELS):
        assert adats_jax.evaluate(said, labels, class_axis=1) == pytest.approx(expected, abs=1e-5)
        with pytest.raises(adats_jax.InputError, match="give class_axis"):
            adats_jax.evaluate(said, labels)
    with pytest.raises(adats_jax.InputError, match="class_axis"):
        adats_jax.evaluate(said, LABELS, class_axis=7)


def test_a_calibrator_answers_in_the_layout_that_it_was_fitted_on():
    options = {"method": "temperature", "groups": np.arange(LABELS.size).reshape(2, 6, 10, 12)}
    adats_jax.fit(LOGITS, LABELS, FEATURES, class_axis=1, **options).save(buffer := io.BytesIO())
    first = adats_jax.load(io.BytesIO(buffer.getvalue()))
    last = adats_jax.fit(LAST, LABELS[:, 0], np.moveaxis(FEATURES, 1, -1), **options)
    expected = np.moveaxis(last.predict_proba(LAST), -1, 1)
    for said in (
        first.predict_proba(LOGITS),
        jax.jit(first.predict_proba)(LOGITS),
        last.predict_proba(LOGITS, class_axis=1),
    ):
        np.testing.assert_allclose(said, expected, atol=1e-6)
    np.testing.assert_array_equal(first.predict_set(LOGITS), np.moveaxis(last.predict_set(LAST), -1, 1))
    np.testing.assert_allclose(first.novelty(LOGITS, FEATURES), last.novelty(LAST, np.moveaxis(FEATURES, 1, -1)))
    np.testing.assert_allclose(first.predict_proba(LAST[0, 0, 0]), last.predict_proba(LAST[0, 0, 0]))
    assert first.temperature(LOGITS).shape == (2, 6, 10, 12)
    assert first.monitor(LOGITS, labels=LABELS).kind == "none"
    with pytest.raises(adats_jax.InputError, match="class_axis=1"):
        adats_jax.fit(LOGITS, LABELS)

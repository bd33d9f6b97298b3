"""What holds for every calibrator, whatever rows it is given, and after it is saved or exported."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import adats_jax
from adats_jax.calibrators.serving.prediction import answer
from tests.classifiers import CLASSES, KEEP_THE_CLASS, VARIANTS, WIDTH, fit, fitted, outputs

TEST = outputs(1, rows=300)
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
# Multiples of 1/64 can be shifted without rounding. The offset keeps them from looking like probabilities.
logit_rows = arrays(np.int32, (5, CLASSES), elements=st.integers(-4000, 4000)).map(lambda a: np.float32(a / 64 - 100))
feature_rows = arrays(np.float32, (5, WIDTH), elements=st.floats(-1024, 1024, width=32))
every_variant = pytest.mark.parametrize("variant", VARIANTS)


@every_variant
@seeded
@given(logits=logit_rows, features=feature_rows, shift=st.integers(-1000, -1))
def test_probabilities_sum_to_one_and_ignore_a_constant(variant, logits, features, shift):
    probabilities = fitted(variant).predict_proba(logits, features)
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_array_equal(fitted(variant).predict_proba(logits + np.float32(shift), features), probabilities)


@pytest.mark.parametrize("variant", [*KEEP_THE_CLASS, "adats+augmented"])
@seeded
@given(logits=logit_rows, features=feature_rows, winner=st.integers(0, CLASSES - 1), wide=st.booleans())
def test_the_class_is_kept_when_the_top_two_nearly_tie(variant, logits, features, winner, wide):
    logits = (logits / 1024).astype(np.float64 if wide else np.float32)
    logits[:, winner] = np.nextafter(logits.max(axis=1), np.inf)
    assert (fitted(variant).predict_proba(logits, features).argmax(axis=1) == winner).all()


@every_variant
def test_a_row_does_not_depend_on_its_batch(variant):
    calibrator = fitted(variant)
    together = calibrator.predict_proba(TEST.logits, TEST.features)
    alone = [calibrator.predict_proba(TEST.logits[row], TEST.features[row]) for row in range(50)]
    np.testing.assert_allclose(alone, together[:50], atol=1e-6, rtol=0)


@every_variant
def test_it_is_an_immutable_pytree_that_works_under_jit_and_export(variant):
    calibrator = fitted(variant)
    rows = TEST.logits[:128], TEST.features[:128]
    expected = calibrator.predict_proba(*rows)
    as_argument = jax.jit(lambda one, logits, features: one.predict_proba(logits, features=features))
    np.testing.assert_allclose(as_argument(calibrator, *rows), expected, atol=2e-6)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = (jax.ShapeDtypeStruct((batch, width), np.float32) for width in (CLASSES, WIDTH))
    exported = jax.export.deserialize(jax.export.export(jax.jit(calibrator.predict_proba))(*shapes).serialize())
    np.testing.assert_allclose(exported.call(*rows), expected, atol=2e-6)
    with pytest.raises(dataclasses.FrozenInstanceError):
        calibrator.num_classes = 3


def test_constants_can_be_calibrated_inside_jit():
    calibrator = fitted("temperature")
    inside = jax.jit(lambda: calibrator.temperature(TEST.logits))()
    np.testing.assert_array_equal(inside, calibrator.temperature(TEST.logits))


@pytest.mark.parametrize("variant", KEEP_THE_CLASS)
def test_the_temperature_explains_the_probabilities(variant):
    temperature = fitted(variant).temperature(TEST.logits, TEST.features)
    expected = jax.nn.softmax(TEST.logits / temperature[:, None])
    np.testing.assert_allclose(fitted(variant).predict_proba(TEST.logits, TEST.features), expected, atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["temperature", "adats-paper", "adats", "auto"])
def test_masked_classes_get_no_probability_and_no_nan(method):
    logits, labels, features = outputs()
    masked = np.arange(CLASSES) == (labels[:, None] + 1) % CLASSES
    masked[:20] = np.arange(CLASSES) != labels[:20, None]
    logits[masked] = -np.inf
    calibrator = fit(logits, labels, features, method)
    probabilities = calibrator.predict_proba(logits, features)
    assert (probabilities[masked] == 0).all()
    assert np.isfinite(probabilities).all()
    assert calibrator.uses_features == (method != "temperature")
    gradient = jax.jit(jax.grad(lambda rows: calibrator.predict_proba(rows, features[:40])[:, 0].sum()))(logits[:40])
    assert np.isfinite(gradient).all()


@every_variant
def test_a_loaded_calibrator_is_identical(variant, tmp_path):
    fitted(variant).save(tmp_path / "model.adats")
    loaded = adats_jax.load(tmp_path / "model.adats")
    assert loaded.summary == fitted(variant).summary
    expected = fitted(variant).predict_proba(TEST.logits, TEST.features)
    np.testing.assert_array_equal(loaded.predict_proba(TEST.logits, TEST.features), expected)


@every_variant
def test_every_saved_weight_is_used(variant):
    model, keys = fitted(variant).state.model, np.zeros((300, 2), np.uint32)
    traced = jax.make_jaxpr(
        lambda one: answer(one, *map(jax.numpy.asarray, (TEST.logits, TEST.features, keys)), wanted=("probabilities",))
    )(model)
    compiled = jax.jit(jax.extend.core.jaxpr_as_fun(traced)).lower(*jax.tree.leaves(model)).as_text()
    signature = next(line for line in compiled.splitlines() if "@main" in line)
    assert signature.count("%arg") - signature.count("jax.const") == len(jax.tree.leaves(model))


def test_jit_cannot_take_one_kind_of_model_for_another():
    kept, fused = (fitted(method).state.scaler for method in ("adats", "auto"))
    assert jax.tree.structure(kept) != jax.tree.structure(fused)


def test_a_refit_needs_no_compiling_and_calibrators_stack():
    first, second = fitted("adats"), fit(*outputs(5))
    serve = jax.jit(lambda one: (one.predict_proba(TEST.logits, TEST.features), one))
    assert [serve(one)[1].summary for one in (first, second)] == [first.summary, second.summary]
    assert serve._cache_size() == 1
    assert first.summary != second.summary
    both, _ = jax.vmap(serve)(jax.tree.map(lambda *leaves: np.stack(leaves), first, second))
    np.testing.assert_allclose(both[1], second.predict_proba(TEST.logits, TEST.features), atol=2e-6)

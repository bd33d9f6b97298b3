"""What holds for every calibrator, whatever rows it is given, and after it is saved or exported."""

import dataclasses
import json

import jax
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import adats_jax
from adats_jax.calibrators.calibrator import _predict
from tests.classifiers import CLASSES, KEEP_THE_CLASS, ROOT, VARIANTS, WIDTH, fit, fitted, outputs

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


def test_a_large_batch_is_sharded_and_batch_sizes_share_compiled_programs():
    calibrator, data = fitted("adats"), outputs(2, rows=9000)
    whole = calibrator.predict_proba(data.logits, data.features)
    before = _predict._cache_size()
    for rows in (0, 1, 2, 7, 30, 31, 200, 999, 1500, 3000):
        np.testing.assert_allclose(
            calibrator.predict_proba(data.logits[:rows], data.features[:rows]), whole[:rows], atol=1e-6
        )
    assert _predict._cache_size() - before <= 4


@every_variant
def test_it_is_an_immutable_pytree_that_works_under_jit_and_export(variant):
    calibrator = fitted(variant)
    expected = calibrator.predict_proba(TEST.logits, TEST.features)
    as_argument = jax.jit(lambda one, logits, features: one.predict_proba(logits, features=features))
    np.testing.assert_allclose(as_argument(calibrator, TEST.logits, TEST.features), expected, atol=2e-6)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = (jax.ShapeDtypeStruct((batch, width), np.float32) for width in (CLASSES, WIDTH))
    exported = jax.export.deserialize(jax.export.export(jax.jit(calibrator.predict_proba))(*shapes).serialize())
    np.testing.assert_allclose(exported.call(TEST.logits, TEST.features), expected, atol=2e-6)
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


@pytest.mark.parametrize("method", ["temperature", "adats-paper", "adats", "adats-fused"])
def test_masked_classes_get_no_probability_and_no_nan(method):
    logits, labels, features = outputs()
    masked = np.arange(CLASSES) == (labels[:, None] + 1) % CLASSES
    masked[:20] = np.arange(CLASSES) != labels[:20, None]
    logits[masked] = -np.inf
    calibrator = fit(logits, labels, features, method)
    probabilities = calibrator.predict_proba(logits, features)
    assert (probabilities[masked] == 0).all() and np.isfinite(probabilities).all()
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
    traced = jax.make_jaxpr(lambda one: one.predict_proba(TEST.logits, TEST.features, key=jax.random.key(0)))(
        fitted(variant)
    )
    compiled = jax.jit(jax.extend.core.jaxpr_as_fun(traced)).lower(*jax.tree.leaves(fitted(variant))).as_text()
    signature = next(line for line in compiled.splitlines() if "@main" in line)
    assert signature.count("%arg") - signature.count("jax.const") == len(jax.tree.leaves(fitted(variant)))


@every_variant
def test_onnx_agrees_at_any_batch_size(variant, tmp_path):
    calibrator = fitted(variant)
    calibrator.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits = TEST.logits.copy()
    logits[::3, 1] = -np.inf
    for rows in (1, 5, 300):
        given = {"logits": logits[:rows], "features": TEST.features[:rows]}
        probabilities, temperature = session.run(None, {node.name: given[node.name] for node in session.get_inputs()})
        np.testing.assert_allclose(probabilities, calibrator.predict_proba(**given), atol=1e-5, rtol=0)
        np.testing.assert_allclose(temperature, calibrator.temperature(**given), rtol=1e-5)


@every_variant
def test_files_of_format_one_still_open(variant):
    """These files stand for what users have stored. They must never be written again."""
    folder = ROOT / "tests" / "fixtures" / "calibrators-1"
    with np.load(folder / "expected.npz") as expected:
        probabilities = adats_jax.load(folder / f"{variant}.adats").predict_proba(
            expected["logits"], expected["features"]
        )
        np.testing.assert_allclose(probabilities, expected[variant], atol=1e-5)


def test_files_that_cannot_be_read_say_why(tmp_path):
    path = tmp_path / "model.adats"
    fitted("adats").save(path)
    content, weights = path.read_bytes(), safetensors.numpy.load_file(path)
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["adats"])
    cases = {
        "newer than this release": safetensors.numpy.save(weights, {"adats": json.dumps(header | {"version": 2})}),
        "damaged": safetensors.numpy.save(weights, {"adats": json.dumps(header | {"feature_width": 5})}),
        "not a calibrator": safetensors.numpy.save(weights),
        "truncated or damaged": content[:-10],
        "or is truncated": content[:20],
    }
    for message, broken in cases.items():
        path.write_bytes(broken)
        with pytest.raises(adats_jax.InputError, match=message):
            adats_jax.load(path)

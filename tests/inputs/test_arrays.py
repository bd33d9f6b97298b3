import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import adats_jax
from tests.classifiers import fit, fitted, outputs

LOGITS, LABELS, FEATURES = outputs()
NAMES = np.array(["cat", "dog", "ant", "bee"])


def temperature(logits=None, labels=LABELS, **options):
    return adats_jax.fit(logits, labels, method="temperature", **options).summary.temperature


def broken(array, row, value):
    array = array.astype(np.float64)
    array[row, 1] = value
    return array


@pytest.mark.parametrize(
    "arguments",
    [
        {"logits": LOGITS.tolist(), "labels": LABELS.tolist()},
        {"logits": jnp.asarray(LOGITS), "labels": jnp.asarray(LABELS)},
        {"logits": pd.DataFrame(LOGITS), "labels": pd.Series(LABELS, index=range(5, 1005))},
        {"logits": pd.DataFrame(LOGITS).convert_dtypes(), "labels": pd.Series(LABELS, dtype="Int64")},
        {"logits": pd.Series(list(LOGITS))},
        {"logits": LOGITS.astype(np.float64) + 1e9},
        {"probabilities": softmax(LOGITS, axis=1)},
        {"logits": LOGITS, "labels": LABELS[:, None]},
        {"logits": LOGITS, "labels": LABELS.astype(float)},
        {"logits": LOGITS, "labels": LABELS.astype(np.uint8)},
        {"logits": LOGITS, "labels": np.eye(4)[LABELS]},
        {"logits": LOGITS, "labels": NAMES[LABELS], "class_names": NAMES},
        {"logits": LOGITS, "labels": pd.Series(NAMES[LABELS], dtype="category"), "class_names": list(NAMES)},
        {"logits": LOGITS, "labels": LABELS + 1, "class_names": [1, 2, 3, 4]},
        {"logits": LOGITS.reshape(100, 10, 4), "labels": LABELS.reshape(100, 10)},
    ],
)
def test_every_form_of_the_same_rows_gives_the_same_fit(arguments):
    assert temperature(**arguments) == pytest.approx(fitted("temperature").summary.temperature, rel=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    logits, features = jnp.asarray(LOGITS, dtype), jnp.asarray(FEATURES, dtype)
    assert temperature(logits) == temperature(np.asarray(logits, np.float32))
    expected = fitted("adats").predict_proba(np.asarray(logits, np.float32), np.asarray(features, np.float32))
    np.testing.assert_array_equal(fitted("adats").predict_proba(np.asarray(logits), np.asarray(features)), expected)
    on_device = fitted("adats").predict_proba(logits.astype("float32"), features.astype("float32"))
    np.testing.assert_array_equal(fitted("adats").predict_proba(logits, features), on_device)


def test_one_column_is_a_binary_task():
    margin, labels = (LOGITS[:, 1] - LOGITS[:, 0]) / 2, LABELS == 1
    expected = fit(np.c_[np.zeros(1000), margin], labels, method="temperature").predict_proba(
        np.c_[np.zeros(1000), margin]
    )
    for given in ({"logits": margin}, {"logits": margin[:, None]}, {"probabilities": expit(margin.astype(float))}):
        calibrator = adats_jax.fit(labels=labels, method="temperature", **given)
        np.testing.assert_allclose(calibrator.predict_proba(**given), expected, atol=1e-5)


def test_padded_tokens_are_left_out_and_the_shape_is_kept():
    logits = np.concatenate([LOGITS.reshape(100, 10, 4), np.full((100, 2, 4), np.nan)], axis=1, dtype=np.float32)
    features = np.pad(FEATURES.reshape(100, 10, 12), ((0, 0), (0, 2), (0, 0)))
    labels = np.pad(LABELS.reshape(100, 10), ((0, 0), (0, 2)), constant_values=-100)
    calibrator = fit(logits, labels, features)
    assert calibrator.summary == fit(LOGITS, LABELS, FEATURES, groups=np.arange(1000) // 10).summary
    probabilities = calibrator.predict_proba(np.nan_to_num(logits), features)
    assert probabilities.shape == (100, 12, 4)
    assert calibrator.temperature(logits[:, :10], features[:, :10]).shape == (
        100,
        10,
    )
    assert adats_jax.evaluate(probabilities, labels) == adats_jax.evaluate(probabilities[:, :10], labels[:, :10])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": softmax(LOGITS, axis=1)}, "probabilities="),
        ({"logits": softmax(LOGITS, axis=1).astype(np.float16)}, "probabilities="),
        ({"logits": expit(LOGITS[:, 0]), "labels": LABELS % 2}, "probabilities="),
        ({"logits": None, "probabilities": LOGITS}, "are they logits"),
        ({"logits": None, "probabilities": softmax(LOGITS, axis=1) / 2}, "do not sum to 1"),
        ({"probabilities": softmax(LOGITS, axis=1)}, "not both"),
        ({"labels": LABELS + 1}, "from 1 to 4.*labels start at 0"),
        ({"labels": LABELS - LABELS // 3 - 1}, "ignore_label"),
        ({"logits": LOGITS[:, 0], "labels": LABELS % 2 * 2 - 1}, r"class_names=\[-1, 1\]"),
        ({"logits": np.ones((4, 3, 16, 24)), "labels": np.zeros((4, 16, 24))}, "class axis seems to be axis 1"),
        ({"sample_weight": -np.ones(1000)}, "sample_weight must be finite and 0 or more"),
        ({"groups": np.arange(7)}, "one value a row"),
        ({"labels": LABELS + 0.5}, "whole numbers"),
        ({"labels": LABELS[1:]}, r"shape \(999,\)"),
        ({"labels": softmax(LOGITS, axis=1)}, "not one-hot"),
        ({"labels": NAMES[LABELS]}, "class_names="),
        ({"labels": NAMES[LABELS], "class_names": ["cat", "dog", "ant", "elk"]}, "'bee', which is not among"),
        ({"labels": np.full(1000, -100)}, "every label is the ignored"),
        ({"labels": None}, "labels are missing"),
        ({"logits": broken(LOGITS, 7, np.nan)}, "logits hold NaN.*row 7"),
        ({"logits": broken(LOGITS, 8, np.inf)}, r"logits hold NaN or \+inf.*row 8"),
        ({"features": broken(FEATURES, 9, np.inf)}, "features hold NaN.*row 9"),
        ({"features": FEATURES[1:]}, "the same rows"),
        ({"logits": [[1.0, 2.0], [3.0]]}, "different lengths"),
        ({"logits": LOGITS[:0], "labels": LABELS[:0]}, "no rows"),
        ({"logits": LOGITS.astype(str)}, "real numbers"),
        ({"method": "platt"}, "the methods are"),
        ({"method": "adats-paper"}, "needs features"),
        ({"method": "adats-paper", "features": FEATURES, "epochs": 0}, "epochs must be"),
        ({"epochs": 3}, "no option 'epochs'"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(ValueError, match=message):
        adats_jax.fit(**({"logits": LOGITS, "labels": LABELS} | change))


@pytest.mark.parametrize(
    ("logits", "features", "message"),
    [
        (LOGITS, FEATURES[:, :5], "5 wide.* 12"),
        (LOGITS, None, "needs features"),
        (LOGITS[:, :3], FEATURES, "3 classes.* 4"),
        (softmax(LOGITS, axis=1), FEATURES, "probabilities="),
        (np.tile(LOGITS, (3, 1)), broken(np.tile(FEATURES, (3, 1)), 2500, np.nan), "features hold NaN.*row 2500"),
    ],
)
def test_prediction_checks_its_input_too(logits, features, message):
    with pytest.raises(ValueError, match=message):
        fitted("adats").predict_proba(logits, features)


def test_boolean_class_names_give_the_order():
    for labels in ([True, False], [1, 0]):
        assert adats_jax.evaluate([[0.9, 0.1], [0.2, 0.8]], labels, class_names=[True, False])["accuracy"] == 1


def test_rounded_probabilities_are_probabilities():
    rounded = np.tile([0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.08, 0.08], (20, 1))
    assert adats_jax.evaluate(rounded, np.zeros(20))["accuracy"] == 1
    with pytest.raises(ValueError, match="look like probabilities"):
        adats_jax.fit(rounded, np.zeros(20))
    with pytest.raises(ValueError, match="do not sum to 1"):
        adats_jax.evaluate(rounded + 1e-3, np.zeros(20))


@pytest.mark.filterwarnings("error")
def test_one_row_of_logits_may_look_like_probabilities():
    row = [0.0, 1.0, 0.0, 0.0]
    np.testing.assert_array_equal(
        *(fitted("temperature").predict_proba(rows)[0] for rows in ([row], [row, [3, 0, 0, 1]]))
    )

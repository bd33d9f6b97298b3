import warnings

import jax
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from scipy.special import softmax

import adats_jax
from tests.classifiers import fit, fitted, nll, outputs

CLEAN, TEST = outputs(), outputs(1, rows=500)
NAMES = np.array(["cat", "dog", "ant", "bee"])
COLUMNS = [f"feat_{letter}" for letter in "abcdefghijkl"]
libraries = pytest.mark.parametrize("make", [pd.DataFrame, lambda values: pl.from_pandas(pd.DataFrame(values))])


def named(array, names):
    return dict(zip(names, array.T, strict=True))


def backwards(columns):
    return dict(reversed(columns.items()))


@libraries
def test_columns_are_matched_by_name_even_after_saving(make, tmp_path):
    fit(make(named(CLEAN.logits, NAMES)), NAMES[CLEAN.labels], make(named(CLEAN.features, COLUMNS))).save(
        tmp_path / "m.adats"
    )
    calibrator, features = adats_jax.load(tmp_path / "m.adats"), named(TEST.features, COLUMNS)
    calibrated = calibrator.predict_proba(make(backwards(named(TEST.logits, NAMES))), make(backwards(features)))
    np.testing.assert_allclose(calibrated, fitted("adats").predict_proba(TEST.logits, TEST.features), atol=1e-5)
    assert calibrator.class_names == tuple(NAMES)
    assert calibrator.feature_names == tuple(COLUMNS)
    with pytest.raises(ValueError, match="missing: feat_a; not known: feat_z"):
        calibrator.predict_proba(TEST.logits, make(named(TEST.features, ["feat_z", *COLUMNS[1:]])))
    with pytest.raises(ValueError, match="missing: bee; not known: elk"):
        calibrator.predict_proba(make(named(TEST.logits, [*NAMES[:3], "elk"])), TEST.features)


@pytest.mark.parametrize("names", [NAMES, np.array([3, 1, 2, 0]), np.array([5, -1, 7, 2])])
@pytest.mark.parametrize("prefix", ["", "prob_"])
def test_class_columns_and_dummies_in_another_order(names, prefix):
    probabilities = softmax(TEST.logits, axis=1)
    expected = adats_jax.evaluate(probabilities, TEST.labels)
    frame, labels = pd.DataFrame(probabilities, columns=names).iloc[:, ::-1].add_prefix(prefix), names[TEST.labels]
    for given in (labels, pd.get_dummies(labels), pd.get_dummies(labels, prefix="is")):
        assert adats_jax.evaluate(frame, given, class_names=names) == pytest.approx(expected)
        assert adats_jax.evaluate(frame, given) == pytest.approx(expected, abs=1e-6)
    assert adats_jax.evaluate(probabilities, pd.get_dummies(labels), class_names=names) == expected


def test_a_lone_column_is_of_the_class_that_it_names():
    for name, accuracy in {0: 1, "prob_1": 1, "prob_0": 0}.items():
        assert adats_jax.evaluate(pd.DataFrame({name: [0.9, 0.2]}), [1, 0])["accuracy"] == accuracy
    assert adats_jax.evaluate(pd.DataFrame({"cat": [0.9]}), ["cat"], class_names=["cat", "dog"])["accuracy"] == 1


def table(rows):
    """Its category and its gaps each give the label away in part."""
    rng = np.random.default_rng(len(rows.labels))
    told = np.where(rng.random(len(rows.labels)) < 0.7, rows.labels, rng.integers(4, size=len(rows.labels)))
    age = np.where(told == 3, np.nan, 40 + 1e3 * rows.features[:, 0])
    return pd.DataFrame({"age": age, "town": pd.Categorical(np.array(["x", "y", "z", "z"])[told]), "flag": told < 9})


@libraries
def test_a_table_may_have_categories_and_missing_values(make, tmp_path):
    calibrator, new = fit(CLEAN.logits, CLEAN.labels, make(table(CLEAN)), "auto"), table(TEST)
    assert nll(calibrator, TEST._replace(features=make(new))) < 0.65 * nll(fitted("temperature"), TEST)
    expected = calibrator.predict_proba(TEST.logits, new)
    np.testing.assert_array_equal(
        calibrator.predict_proba(TEST.logits, new.astype({"town": str}).iloc[:, ::-1]), expected
    )
    codes = {"logits": TEST.logits, "features": new.assign(town=new.town.cat.codes).to_numpy(np.float32)}
    calibrator.export_onnx(tmp_path / "model.onnx")
    for served in (
        onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, codes)[0],
        jax.jit(calibrator.predict_proba)(**codes),
    ):
        np.testing.assert_allclose(served, expected, atol=2e-4)
    with pytest.warns(adats_jax.CalibrationWarning, match="town has categories .* elsewhere"):
        calibrator.predict_proba(TEST.logits, new.assign(town="elsewhere"))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.date_range("2020", periods=1000), "column odd holds timestamp"),
        ([f"id {row}" for row in range(1000)], "feature odd has 1,000 different values"),
        ([1, "a"] * 500, "column odd mixes types"),
        ([np.inf] * 1000, "infinity in the column odd"),
    ],
)
def test_a_column_that_cannot_be_used_is_named(column, message):
    with pytest.raises(adats_jax.InputError, match=message):
        fit(CLEAN.logits, CLEAN.labels, table(CLEAN).assign(odd=column))


@pytest.mark.parametrize("rare_rows", [0, 2, 150])
def test_a_recoded_column_gets_a_warning_whatever_was_rare_in_calibration(rare_rows):
    rng = np.random.default_rng(0)
    towns = [f"hamlet {row}" for row in range(rare_rows)] + rng.choice(["Oslo", "Rome"], 500 - rare_rows).tolist()
    margin = rng.normal(size=500)
    calibrator = adats_jax.fit(margin, margin + rng.normal(size=500) > 0, pd.DataFrame({"town": towns}))
    with pytest.warns(adats_jax.CalibrationWarning, match="town has categories that calibration did not.*OSL"):
        calibrator.predict_proba(margin, pd.DataFrame({"town": ["OSL", "ROM"] * 250}))
    with warnings.catch_warnings(action="error"):
        calibrator.predict_proba(margin, pd.DataFrame({"town": [town.replace("hamlet", "farm") for town in towns]}))


@pytest.mark.filterwarnings("error:the feature city has categories")
def test_a_lone_row_may_have_a_new_value_of_a_column_that_had_rare_ones():
    rng = np.random.default_rng(0)
    cities = np.r_[rng.choice(["Oslo", "Lima"], 397), ["Pune", "Graz", "Nice"]]
    margins = rng.normal(size=400)
    calibrator = adats_jax.fit(margins, margins > rng.logistic(size=400), pd.DataFrame({"city": cities}))
    new, rare = (calibrator.predict_proba([0.3], pd.DataFrame({"city": [city]})) for city in ("Cork", "Pune"))
    np.testing.assert_array_equal(new, rare)


@pytest.mark.filterwarnings("error:the feature shop has categories")
def test_many_new_values_are_no_surprise_in_a_column_that_had_many_rare_ones():
    def orders(seed):
        rng = np.random.default_rng(seed)
        shops = np.where(rng.random(400) < 0.4, rng.integers(10**6, size=400), rng.integers(3, size=400))
        margins = rng.normal(size=400)
        return margins, margins > rng.logistic(size=400), pd.DataFrame({"shop": [f"s{one}" for one in shops]})

    margins, _, table = orders(1)
    assert np.isfinite(adats_jax.fit(*orders(0)).predict_proba(margins, table)).all()  # A warning is an error here.


def test_a_category_may_be_called_nat():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"route": rng.choice(["NaT", "LHR"], 400), "load": rng.normal(size=400)})
    margins = rng.normal(size=400)
    calibrator = adats_jax.fit(margins, margins + 2 * (table["route"] == "NaT") > rng.logistic(size=400), table)
    as_array, as_frame = (calibrator.predict_proba(margins, one) for one in (table.to_numpy(), table))
    np.testing.assert_allclose(as_array, as_frame, atol=1e-6)

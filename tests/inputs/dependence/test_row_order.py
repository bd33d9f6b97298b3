"""A sorted file fits as well as an unsorted one, and a row number, an id or a date teaches nothing."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit

import adats_jax
from adats_jax.calibrators.calibration_set import check_calibration_set
from tests.classifiers import SHARED, needs_shared

ROWS = 1500
NUMBERS = np.arange(2 * ROWS)


def patients(seed):
    """The classifier makes too little of age, of dose and of the town."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 90, ROWS),
            "dose": rng.lognormal(size=ROWS),
            "smoker": rng.integers(2, size=ROWS),
            "town": rng.choice(list("abcdefgh"), ROWS),
        }
    )
    missed = (table["age"] - 54) / 15 + np.log(table["dose"]) + table["smoker"] + 1.5 * table["town"].isin(list("adg"))
    margin = rng.normal(size=ROWS) + 0.3 * missed.to_numpy()
    return margin, rng.random(ROWS) < expit(margin + missed.to_numpy() - 1), table


MARGIN, LABELS, TABLE = patients(0)
NEW_MARGIN, NEW_LABELS, NEW_TABLE = patients(1)


def scores(calibrator, features):
    """The NLL and the mean size of a set."""
    nll = adats_jax.evaluate(calibrator.predict_proba(NEW_MARGIN, features), NEW_LABELS)["nll"]
    return nll, calibrator.predict_set(NEW_MARGIN, features).sum(axis=1).mean()


@pytest.fixture(scope="module")
def unsorted():
    return scores(adats_jax.fit(MARGIN, LABELS, TABLE), NEW_TABLE)


@pytest.mark.parametrize("ascending", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("keys", ["age", "dose", "smoker", "town", "smoker,age", "label,dose", "town,label,age"])
def test_a_file_that_is_sorted_by_any_column_fits_as_well(keys, ascending, unsorted):
    order = TABLE.assign(label=LABELS).sort_values(keys.split(","), ascending=ascending).index
    calibrator = adats_jax.fit(MARGIN[order], LABELS[order], TABLE.iloc[order])
    assert scores(calibrator, NEW_TABLE) == pytest.approx(unsorted, rel=0.03)


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("column", range(5))
def test_so_does_a_real_table(column):
    table = np.load(SHARED / "tables" / "phoneme.npz")
    split = int(table["calibration_rows"])
    rows = {"probabilities": table["weighted_logistic"], "features": table["features"]}
    test = {name: array[split:] for name, array in rows.items()}

    def figures(order):
        calibrator = adats_jax.fit(
            **{name: array[order] for name, array in rows.items()}, labels=table["labels"][order]
        )
        nll = adats_jax.evaluate(calibrator.predict_proba(**test), table["labels"][split:])["nll"]
        return nll, calibrator.predict_set(**test).sum(axis=1).mean()

    assert figures(np.argsort(table["features"][:split, column])) == pytest.approx(figures(np.arange(split)), rel=0.03)


BOOKKEEPING = {
    "a row number": NUMBERS,
    "a scaled row number": NUMBERS / 866 - 1,
    "an id with gaps": np.cumsum(np.random.default_rng(0).integers(1, 1000, 2 * ROWS)),
    "a day": NUMBERS // 30,
    "a timestamp": 1.7e9 + np.cumsum(np.random.default_rng(0).exponential(600, 2 * ROWS)),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_sorted_by_label", [True, False])
@pytest.mark.parametrize("kind", BOOKKEEPING)
def test_an_unnamed_row_number_id_or_date_teaches_nothing(kind, is_sorted_by_label):
    order = np.argsort(LABELS, kind="stable") if is_sorted_by_label else np.arange(ROWS)
    features, new_features = (table.to_numpy()[:, :3].astype(float) for table in (TABLE.iloc[order], NEW_TABLE))
    without = adats_jax.fit(MARGIN[order], LABELS[order], features)
    calibrator = adats_jax.fit(MARGIN[order], LABELS[order], np.column_stack([features, BOOKKEEPING[kind][:ROWS]]))
    later = np.column_stack([new_features, BOOKKEEPING[kind][ROWS:]])
    assert scores(calibrator, later) == pytest.approx(scores(without, new_features), rel=0.005)
    assert "column 3" in str(calibrator.summary)
    assert calibrator.monitor(NEW_MARGIN, later).kind == "none"


def ignored(features):
    return check_calibration_set(MARGIN, LABELS, features).ignored_columns


def test_a_serial_number_is_ignored_in_any_order_and_other_whole_numbers_are_not():
    rng = np.random.default_rng(0)
    assert ignored(TABLE.assign(ticket=rng.permutation(5 * ROWS)[:ROWS])) == (4,)
    assert ignored(TABLE.assign(income=rng.integers(10**7, size=ROWS), visits=rng.integers(3000, size=ROWS))) == ()


def test_a_name_says_that_a_column_is_a_time():
    months = np.sort(TABLE["age"].to_numpy()) // 10
    order = np.argsort(TABLE["age"].to_numpy())

    def ignored_as(name, values):
        return check_calibration_set(MARGIN[order], LABELS[order], pd.DataFrame({name: values})).ignored_columns

    assert ignored_as("decade", months) == ()
    assert ignored_as("Month", months) == ignored_as("feature_month", months) == (0,)
    assert ignored_as("seen", [f"2026-0{month}-01" for month in months]) == (0,)
    assert ignored(TABLE.rename(columns={"age": "month"})) == ()
    assert ignored(TABLE.rename(columns={"age": "Date"})) == (0,)


def test_an_unnamed_date_is_told_by_rows_that_wander_together():
    """The rate moves with the days, as it might with a real feature. But so does another column, in no steady way."""
    rng = np.random.default_rng(0)
    days = np.arange(ROWS) // 15
    labels = rng.random(ROWS) < expit(MARGIN + np.sin(days / 15))
    wandering = np.convolve(rng.normal(size=ROWS + 49), np.ones(50), "valid")
    for other, expected in ((wandering, (0,)), (rng.normal(days / 30), ())):
        assert check_calibration_set(MARGIN, labels, np.column_stack([days, other])).ignored_columns == expected


@pytest.mark.slow
def test_a_column_that_the_rows_were_sorted_by_is_not_followed_past_its_range(tmp_path):
    order = np.argsort(TABLE["age"].to_numpy())
    calibrator = adats_jax.fit(MARGIN[order], LABELS[order], TABLE[["age", "dose"]].to_numpy()[order])
    logits = np.zeros((3, 2), np.float32)
    features = np.float32([[60, 1], [100, 1], [1000, 1]])
    inside, past, far_past = calibrator.predict_proba(logits, features)[:, 1]
    assert inside < past == far_past
    calibrator.export_onnx(tmp_path / "model.onnx")
    served, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"logits": logits, "features": features}
    )
    np.testing.assert_allclose(served[:, 1], [inside, past, far_past], atol=1e-5)


@needs_shared
@pytest.mark.slow
def test_a_date_does_not_undo_the_folds_of_real_rows_in_time_order():
    rows, test = (dict(np.load(SHARED / "later" / "claims-lgbm" / f"{name}.npz")) for name in ("calibration", "test"))
    labels = test.pop("labels")
    expected = adats_jax.evaluate(adats_jax.fit(**rows).predict_proba(**test), labels)["nll"]
    for part, start in ((rows, 0), (test, len(rows["labels"]))):
        part["features"] = np.column_stack([part["features"], (start + np.arange(len(part["features"]))) // 15])
    assert adats_jax.evaluate(adats_jax.fit(**rows).predict_proba(**test), labels)["nll"] < 1.005 * expected


@pytest.mark.filterwarnings("error::adats_jax.CalibrationWarning")
def test_later_dates_get_no_warning():
    calibrator = adats_jax.fit(
        MARGIN, LABELS, TABLE.assign(date=[f"2026-01-{1 + row // 60:02}" for row in range(ROWS)])
    )
    first, second = (
        calibrator.predict_proba(NEW_MARGIN, NEW_TABLE.assign(date=day)) for day in ("2026-01-02", "2026-03-01")
    )
    np.testing.assert_array_equal(first, second)

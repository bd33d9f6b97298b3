"""`adats fit` on a table that is larger than its sample, which is made small here."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import adats_jax
from adats_jax.calibrators import preparing
from adats_jax.calibrators.scaling import OneTemperature
from adats_jax.errors import InputError
from adats_jax.files import sampling, table_source
from adats_jax.files.loading import Reader
from adats_jax.files.roles import Names

ROWS = 40_000
SIZE = 4000


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_ROWS", SIZE)
    monkeypatch.setattr(sampling, "_FEWEST_ROWS", SIZE)
    monkeypatch.setattr(table_source, "_PIECE_BYTES", 2**16)


@pytest.fixture
def saved(tmp_path):
    def save(columns, suffix="parquet"):
        path = tmp_path / f"rows.{suffix}"
        write = pyarrow.parquet.write_table if suffix == "parquet" else pyarrow.csv.write_csv
        write(pa.table(columns), path)
        return path

    return save


def payments(intercept=-5.5):
    """About 1% are positive, and the logit is twice too steep and far too high. `f0` numbers the rows."""
    rng = np.random.default_rng(0)
    signal = 1.5 * rng.standard_normal(ROWS)
    labels = (rng.logistic(size=ROWS) < signal + intercept).astype(int)
    return {"label": labels, "logit": 2 * signal - 2, "f0": np.arange(ROWS, dtype=float)}


def sample_of(path, seed=0, multilabel=False, **names):
    return Reader(Names(**names), multilabel=multilabel, sampling_seed=seed).calibration_set(path).clean


def numbers_of(sample):
    return sample.features[:, 0].astype(int)


@pytest.mark.parametrize("order", ["as they came", "positives last", "positives first"])
def test_a_rare_class_is_kept_whole_with_its_share_wherever_it_lies(saved, order):
    columns = payments()
    keys = {"as they came": np.zeros(ROWS), "positives last": columns["label"], "positives first": -columns["label"]}
    rows = np.argsort(keys[order], kind="stable")
    sample = sample_of(saved({name: values[rows] for name, values in columns.items()}))

    assert sample.labels.sum() == columns["label"].sum()
    assert len(sample) == pytest.approx(SIZE + sample.labels.sum(), rel=0.05)
    assert np.average(sample.labels, weights=sample.weights) == pytest.approx(columns["label"].mean(), rel=0.05)
    assert sample.rows_before_sampling == pytest.approx(ROWS, rel=0.05)
    common = numbers_of(sample)[sample.labels == 0]
    assert (np.diff(common) > 0).all()
    assert np.bincount(4 * common // ROWS) == pytest.approx(SIZE / 4, rel=0.12)


def test_a_rare_class_of_many_rows_gets_a_quarter_of_an_even_share(saved):
    columns = payments(intercept=-4)
    sample = sample_of(saved(columns))
    assert columns["label"].sum() > SIZE / 4
    assert sample.labels.sum() == pytest.approx(SIZE / 8, rel=0.12)
    assert np.average(sample.labels, weights=sample.weights) == pytest.approx(columns["label"].mean(), rel=0.12)


def test_csv_and_parquet_give_one_sample_for_one_seed(saved):
    drawn = numbers_of(sample_of(saved(payments())))
    np.testing.assert_array_equal(numbers_of(sample_of(saved(payments(), "csv"))), drawn)
    assert set(numbers_of(sample_of(saved(payments()), seed=1))) != set(drawn)


def test_a_table_within_the_size_is_read_whole(saved):
    sample = sample_of(saved({name: values[:SIZE] for name, values in payments().items()}))
    assert len(sample) == SIZE
    assert sample.weights is None


def test_weights_groups_and_categories_stay_with_their_rows(saved):
    rng = np.random.default_rng(1)
    towns = np.array(["Bergen", "Oslo", "Tromsø"])
    town = rng.integers(3, size=ROWS)
    columns = payments() | {"weight": rng.uniform(1, 3, ROWS), "user": rng.integers(500, size=ROWS), "f1": towns[town]}
    sample = sample_of(saved(columns), groups="user", sample_weight="weight")

    rows = numbers_of(sample)
    expected = columns["weight"][rows] * sample.sampling_weights
    np.testing.assert_allclose(sample.weights, expected / expected.max(), rtol=1e-6)
    np.testing.assert_array_equal(sample.features[:, 1], town[rows])
    assert len(set(zip(sample.groups, columns["user"][rows], strict=True))) == len(set(sample.groups)) == 500


def test_stated_class_shares_replace_those_of_the_file(saved):
    sample = Reader(sampling_seed=0).calibration_set(saved(payments()), class_shares=[0.8, 0.2]).clean
    assert np.average(sample.labels, weights=sample.weights) == pytest.approx(0.2)


@pytest.mark.parametrize(("column", "nothing"), [("label", -100), ("weight", 0)])
def test_rows_that_do_not_count_take_no_room_and_are_not_checked(saved, column, nothing):
    columns = payments() | {"weight": np.ones(ROWS)}
    columns[column][3000:] = nothing
    columns["logit"][3000:] = np.inf
    np.testing.assert_array_equal(numbers_of(sample_of(saved(columns), sample_weight="weight")), np.arange(3000))

    columns[column][:] = nothing
    with pytest.raises(InputError, match="every label is the ignored label"):
        sample_of(saved(columns), sample_weight="weight")


def test_one_hot_labels_keep_their_rare_class(saved):
    columns = payments()
    sample = sample_of(saved(columns | {"label": np.eye(2)[columns["label"]].tolist()}))
    assert sample.labels.sum() == columns["label"].sum()
    assert len(sample) < 2 * SIZE


def test_rows_with_several_labels_all_have_one_chance(saved):
    one = payments(intercept=-1)
    columns = {"label_a": one["label"], "label_b": 1 - one["label"], "logit_a": one["logit"], "logit_b": -one["logit"]}
    sample = sample_of(saved(columns), multilabel=True)
    np.testing.assert_allclose(sample.sampling_weights, ROWS / SIZE)

    columns["label_b"][31_234] = 2
    with pytest.raises(InputError, match="row 31234 has 2"):
        sample_of(saved(columns), multilabel=True)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("prob_1", np.nan, "row 31234: the cell in column prob_1 is empty"),
        ("prob_1", 1.5, "outside 0 to 1 .* row 31234"),
        ("f0", np.inf, "infinity in the column f0, first in row 31234"),
        ("weight", -1, "row 31234 has -1"),
        ("label", 0.5, "row 31234 has 0.5"),
    ],
)
def test_a_bad_row_is_named_by_its_place_in_the_file(saved, column, value, message):
    one = payments()
    columns = {"label": 1.0 * one["label"], "prob_0": 1 / (1 + np.exp(one["logit"])), "f0": one["f0"]}
    columns |= {"prob_1": 1 - columns["prob_0"], "weight": np.ones(ROWS)}
    assert 31_234 not in numbers_of(sample_of(saved(columns), sample_weight="weight"))

    columns[column][31_234] = value
    with pytest.raises(InputError, match=message):
        sample_of(saved(columns), sample_weight="weight")


def test_labels_that_never_repeat_are_refused_before_they_fill_the_memory(saved, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_COLUMNS", 10_000)
    with pytest.raises(InputError, match="over 10,000 different labels"):
        sample_of(saved(payments() | {"label": np.arange(ROWS)}))


def test_the_fit_draws_as_many_rare_rows_from_the_sample_as_from_all_rows(saved, monkeypatch):
    monkeypatch.setattr(preparing, "_SAMPLE_ROWS", 1000)
    columns = payments(intercept=-3)
    rows = Reader(sampling_seed=0).calibration_set(saved(columns))
    drawn, _, factors = preparing._sample(rows, np.random.default_rng(0))

    assert drawn.clean.labels.sum() == 250
    for weights in (drawn.clean.weights, factors):
        assert np.average(drawn.clean.labels, weights=weights) == pytest.approx(columns["label"].mean(), rel=0.12)


@pytest.mark.slow
def test_the_command_fits_as_well_as_the_library_does_on_all_rows(adats, saved, tmp_path):
    columns = payments()
    del columns["f0"]
    status, printed, _ = adats("fit", saved(columns), "-o", tmp_path / "model.adats")
    assert status == 0
    assert "a random sample of 4," in printed

    ours = adats_jax.load(tmp_path / "model.adats").predict_proba(columns["logit"])
    whole = adats_jax.fit(columns["logit"], columns["label"]).predict_proba(columns["logit"])
    assert ours[:, 1].mean() == pytest.approx(columns["label"].mean(), rel=0.1)
    assert (
        adats_jax.evaluate(ours, columns["label"])["nll"] < 1.005 * adats_jax.evaluate(whole, columns["label"])["nll"]
    )


def softened(logits, labels, features):
    return OneTemperature(np.float32(2))


@pytest.mark.slow
@pytest.mark.parametrize("need", ["counts", "augmented", "own method"])
def test_a_fit_that_needs_every_row_gets_them(adats, saved, tmp_path, need):
    path = saved(payments() | {"n": np.ones(ROWS)})
    flags = {
        "counts": ["--method", "temperature", "--counts", "n"],
        "augmented": ["--method", "adats", "--augmented", path],
        "own method": ["--method", "tests.files.test_sampling:softened"],
    }
    _, printed, errors = adats("fit", path, "-o", tmp_path / "model.adats", *flags[need])
    assert "fitted on 40,000 rows" in printed, errors


def test_the_rows_that_are_held_do_not_grow_with_the_file():
    sampler = sampling._Sampler(size=1000, multilabel=False, ignore_label=-100, seed=0)
    for _ in range(100):
        sampler.add({"logits": np.zeros((1000, 2)), "labels": np.tile(["0", "1"], 500)})
    assert sum(len(piece["labels"]) for piece in sampler._pieces) < 2000

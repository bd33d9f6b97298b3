"""A customer who has many rows cannot be read from a calibrator, with `groups=` or without."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy import spatial
from scipy.special import expit

import adats_jax
from adats_jax.calibrators.privacy.anonymity import blurred_means, capped_weights, crowded_cells
from adats_jax.calibrators.privacy.owners import likely_owners, stated_owners
from tests.calibrators.privacy.test_anonymity import stored_arrays

FIXED_COLUMNS = {
    "measurements": lambda rng, people: rng.normal(size=(people, 5)),
    "small numbers": lambda rng, people: rng.integers(1, [50, 3, 10, 5, 20], (people, 5)),
    "yes or no": lambda rng, people: rng.integers(2, size=(people, 24)),
}


def customers(kind, rows_each):
    """Each customer's fixed columns; and their rows, which have one more column that varies."""
    rng = np.random.default_rng(0)
    fixed = FIXED_COLUMNS[kind](rng, len(rows_each))
    owners = rng.permutation(np.repeat(np.arange(len(fixed)), rows_each))
    margin = rng.normal(0, 2, len(fixed))[owners] + rng.normal(0, 0.3, len(owners))
    features = np.column_stack([fixed[owners], rng.normal(size=len(owners))])
    return fixed, owners, (margin, rng.random(len(owners)) < expit(margin), features)


def people_read_back(calibrator, fixed):
    """Turns every stored array that has the width for it from components back into columns, as a reader could."""
    projection = calibrator.state.reference.projection
    width = fixed.shape[1]
    wanted = (fixed - projection.mean[:width]) * projection.inverse_scale[:width]
    is_found = np.zeros(len(fixed), bool)
    for matrix in (one for array in stored_arrays(calibrator) if array.ndim == 2 for one in (array, array.T)):
        if matrix.shape[1] == projection.basis.shape[1]:
            points = (matrix @ projection.basis.T)[:, :width]
            is_found |= spatial.distance.cdist(wanted, points, "chebyshev").min(axis=1) < 1e-3
    return is_found.sum()


@pytest.mark.parametrize("has_groups", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize(
    ("kind", "rows_each"),
    [
        *((kind, [12] * 250) for kind in FIXED_COLUMNS),
        ("measurements", [100] * 30),
        ("measurements", [1] * 2500 + [25] * 20),
    ],
)
def test_no_customer_can_be_read(kind, rows_each, has_groups):
    fixed, owners, rows = customers(kind, rows_each)
    assert people_read_back(adats_jax.fit(*rows, groups=owners if has_groups else None), fixed) == 0


def test_the_reader_finds_them_if_each_row_is_said_to_be_a_person():
    fixed, owners, rows = customers("measurements", [12] * 250)
    assert people_read_back(adats_jax.fit(*rows, groups=np.arange(len(owners))), fixed) > 100


def test_one_precise_column_is_enough_to_tell_whose_rows_they_are():
    _, people, (_, _, features) = customers("measurements", [12] * 250)
    owners = likely_owners(np.float32(features[:, [0, 5]]), np.arange(3000), 5, joins_units=True)
    np.testing.assert_array_equal(pd.factorize(owners.units)[0], pd.factorize(people)[0])


def test_every_cell_has_five_units_which_count_alike():
    _, units, (_, _, points) = customers("measurements", [1, 3, 40] * 50)
    cells, may_store = crowded_cells(np.float32(points), 5, stated_owners(units, 5))
    assert may_store.all()
    assert pd.Series(units).groupby(cells).nunique().min() >= 5
    heavy = np.repeat(np.arange(5), [96, 1, 1, 1, 1])
    is_heavy = np.float32(heavy == 0)
    assert blurred_means(is_heavy[:, None], np.zeros(100, int), heavy)[0, 0] < 0.3
    capped = capped_weights(np.ones(100), 0 * heavy, stated_owners(heavy, 5))
    assert np.average(is_heavy, weights=capped) == pytest.approx(0.2)


@pytest.mark.parametrize("kind", FIXED_COLUMNS)
def test_independent_rows_are_not_taken_for_one_person(kind):
    *_, (_, _, features) = customers(kind, [1] * 3000)
    owners = likely_owners(np.float32(features), np.arange(3000), 5, joins_units=True)
    assert len(np.unique(owners.units)) > 2900


@pytest.mark.parametrize("has_groups", [True, False])
def test_one_customers_name_and_own_column_are_not_stored(has_groups):
    fixed, owners, (margin, labels, features) = customers("measurements", [12] * 100)
    table = pd.DataFrame(features).add_prefix("x").assign(email=[f"{owner}@example.com" for owner in owners])
    table["debt"] = np.where(owners == 7, 1234.5, np.nan)
    calibrator = adats_jax.fit(margin, labels, table, groups=owners if has_groups else None)
    calibrator.save(file := io.BytesIO())
    assert b"example.com" not in file.getvalue()
    assert not any(np.isclose(array, 1234.5).any() for array in stored_arrays(calibrator))


def test_under_five_groups_leave_no_mean_of_their_features():
    _, owners, (margin, labels, features) = customers("measurements", [100] * 4)
    calibrator = adats_jax.fit(margin, labels, pd.DataFrame(features), groups=owners)
    assert not any(np.isclose(array, features[:, 0].mean(), 1e-6).any() for array in stored_arrays(calibrator))
    assert "under 5 groups" in str(calibrator.summary)


def test_a_few_large_shops_are_not_taken_for_people():
    rng = np.random.default_rng(0)
    shop = rng.integers(8, size=2000)
    table = np.float32(np.c_[rng.normal(size=(8, 6))[shop], rng.normal(size=(2000, 2))])
    assert likely_owners(table, np.arange(2000), 5, joins_units=True).units.max() + 1 == 2000

"""Which features only number or date the rows."""

import numpy as np
import pandas as pd

from adats_jax.calibrators.calibration_set import check_calibration_set


def ignored(rng, table):
    margins = 2 * table["x"].to_numpy()
    rows = check_calibration_set(margins, margins > rng.logistic(size=len(table)), table)
    return [table.columns[column] for column in rows.ignored_columns]


def test_the_month_of_one_months_rows_is_a_date():
    rng = np.random.default_rng(0)
    assert ignored(rng, pd.DataFrame({"x": rng.normal(size=500), "month": 3})) == ["month"]


def test_a_real_feature_of_few_levels_is_no_date_though_the_rows_are_sorted_by_it_and_then_by_another():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"grade": rng.integers(8, size=3000), "income": rng.lognormal(size=3000)})
    table["x"] = table["grade"] / 4 - 1 + rng.normal(size=3000)
    assert ignored(rng, table.sort_values(["grade", "income"])) == []


def test_rows_that_came_day_by_day_keep_their_order_if_each_day_has_a_column():
    rng = np.random.default_rng(0)
    table = np.c_[rng.normal(size=(3000, 2)), np.eye(20)[np.arange(3000) // 150]]
    rows = check_calibration_set(table[:, 0], table[:, 0] > rng.logistic(size=3000), table)
    np.testing.assert_array_equal(rows.clean.features, np.float32(table))

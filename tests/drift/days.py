"""A made-up table whose days differ, as real ones do, with a classifier that reads it."""

import functools

import numpy as np
import pandas as pd
from scipy.special import expit

import adats_jax

ROWS_A_DAY = 400


def logit_of(table):
    of_numbers = np.tanh((table.temperature - 60) / 10) + np.log(table.distance.fillna(700) / 700)
    return (of_numbers + table.load + 0.8 * (table.carrier == "north") - 1).to_numpy()


def day(rng, rows=ROWS_A_DAY):
    """The weather, the load and the rate of delays each have a level of the day's own."""
    table = pd.DataFrame(
        {
            "temperature": rng.normal(60 + 5 * rng.normal(), 6, rows),
            "distance": rng.lognormal(6.5, 0.8, rows),
            "load": rng.normal(0.4 * rng.normal(), 1, rows),
            "carrier": rng.choice(["north", "south", "west"], rows),
            "gate": rng.normal(20, 5, rows),
        }
    )
    labels = (rng.random(rows) < expit(logit_of(table) + 0.4 * rng.normal())).astype(int)
    return table, labels


def month(seed, days=30):
    tables, labels = zip(*(day(np.random.default_rng([seed, number])) for number in range(days)), strict=True)
    return pd.concat(tables, ignore_index=True), np.concatenate(labels)


@functools.cache
def fitted_on_a_month(seed=0, method="temperature"):
    table, labels = month(seed)
    return adats_jax.fit(logit_of(table), labels, table, method=method)

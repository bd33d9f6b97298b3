import numpy as np

from adats_jax.calibrators.methods.adaptive.predictors.cuts import private_cuts
from adats_jax.calibrators.privacy.owners import stated_owners


def test_a_cut_is_too_coarse_to_show_a_small_change_in_one_persons_value():
    incomes = np.float32(np.random.default_rng(0).uniform(20_000, 80_000, 200))
    cuts = private_cuts(incomes, stated_owners(np.arange(200), 5))
    means = np.sort(incomes).reshape(20, 10).mean(axis=1)
    assert np.median(np.abs(cuts - (means[1:] + means[:-1]) / 2)) > 50

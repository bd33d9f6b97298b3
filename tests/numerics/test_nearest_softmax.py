import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import rel_entr, softmax

from adats_jax.numerics.nearest_softmax import matching_factor, refined_factor


def test_the_refined_factor_is_nearest_in_squared_error_plus_a_tenth_of_kl():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(100, 30))
    targets = 0.9 * softmax(1.3 * logits + 0.3 * rng.normal(size=logits.shape), axis=1) + 0.1 / 30

    def distance(factor, row):
        tempered = softmax(factor * logits[row])
        return np.square(tempered - targets[row]).sum() + 0.1 * rel_entr(targets[row], tempered).sum()

    start = matching_factor(logits, targets)
    at_start, refined = (sum(map(distance, one, range(100))) for one in (start, refined_factor(logits, targets, start)))
    best = sum(minimize_scalar(distance, bounds=(0.02, 20), args=(row,)).fun for row in range(100))
    assert refined < 1.005 * best
    assert at_start > 1.1 * best

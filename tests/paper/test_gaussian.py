import numpy as np
import pytest
from scipy import stats

from adats_jax.paper.gaussian import Gaussian


def test_gaussian_formulas_match_scipy():
    first, second = Gaussian(np.array([0.3]), np.array([0.7])), Gaussian(np.array([-1.0]), np.array([2.0]))
    p, q = stats.norm(0.3, 0.7), stats.norm(-1, 2)
    assert first.log_density(np.array([1.1])) == pytest.approx(p.logpdf(1.1), rel=1e-5)
    assert first.kl(second) == pytest.approx(p.expect(lambda z: p.logpdf(z) - q.logpdf(z)), rel=1e-5)

import numpy as np
import pytest

from adats_jax.statistics.label_shift import estimate_shares


def test_a_class_with_no_rows_keeps_a_share_above_zero():
    sure = np.float32(np.eye(3)[np.arange(100) % 2])
    assert estimate_shares(sure, np.ones(100, "f4"), np.full(3, 1 / 3))[2] == pytest.approx(0.5 / 101.5)

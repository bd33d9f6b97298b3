import numpy as np

from adats_jax.evaluation.predictions import face_value_threshold as threshold_for


def test_a_threshold_never_splits_a_tie():
    confidence = np.array([1.0, 0.9, 0.8, 0.8, 0.5])
    assert [threshold_for(confidence, target) for target in (0.89, 0.87, 0.5)] == [0.9, 0.8, 0.5]
    assert threshold_for(confidence[1:], 0.95) == np.inf

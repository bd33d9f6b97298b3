import numpy as np

from adats_jax.evaluation.predictions import default_target
from adats_jax.evaluation.predictions import face_value_threshold as threshold_for
from adats_jax.inputs.record import ClassifierOutputs


def test_a_threshold_never_splits_a_tie():
    confidence = np.array([1.0, 0.9, 0.8, 0.8, 0.5])
    assert [threshold_for(confidence, target) for target in (0.89, 0.87, 0.5)] == [0.9, 0.8, 0.5]
    assert threshold_for(confidence[1:], 0.95) == np.inf


def test_unknown_cells_are_no_errors_for_the_default_target():
    says_yes = np.tile(np.float32([0, 1]), (100, 2, 1))
    labels = np.ones((100, 2), np.int32)
    labels[:3, 0] = 0
    labels[:, 1] = -1
    assert default_target(ClassifierOutputs(says_yes, labels)) == 0.99

import numpy as np

import adats_jax
from tests.classifiers import multilabel


def test_a_label_with_no_mistakes_does_not_become_certain():
    logits, labels, _ = multilabel()
    labels[:, 0] = logits[:, 0] > 0
    calibrator = adats_jax.fit(logits, labels, multilabel=True, method="temperature")
    assert np.min(calibrator.temperature(logits[:1])) > 0.5

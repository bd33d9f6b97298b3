"""Rows of a made-up classifier: as in calibration, with other class shares, and with moved inputs."""

import numpy as np

from tests.classifiers import logits_of, outputs

TEST = outputs(1, rows=3000)
RNG = np.random.default_rng(0)
KEPT = RNG.random(3000) < np.array([1, 0.3, 0.1, 0.05])[TEST.labels]
SKEWED = TEST._make(array[KEPT] for array in TEST)


def faded(rows):
    """Inputs that lose their signal, and lean towards one class."""
    stranger = outputs(7, rows=len(rows.labels))
    features = 0.5 * rows.features + 0.4 * stranger.features + rows.features[rows.labels == 0].mean(axis=0)
    return rows._replace(logits=logits_of(features), features=features)


MOVED = faded(TEST)

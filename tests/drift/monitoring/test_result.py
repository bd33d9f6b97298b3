import numpy as np
import pytest

from tests.classifiers import METHODS, fit, fitted, outputs
from tests.drift.drifted_rows import MOVED, SKEWED, TEST


@pytest.mark.parametrize("variant", [*METHODS, "no features"])
def test_monitor_tells_what_moved(variant):
    calibrator = fit(*outputs()[:2]) if variant == "no features" else fitted(variant)
    for kind, rows in {"none": TEST, "classes": SKEWED, "inputs": MOVED}.items():
        drift = calibrator.monitor(rows.logits, None if variant == "no features" else rows.features)
        low, high = drift.accuracy_interval
        assert drift.kind == kind
        assert not drift.features_broken
        assert (
            low
            <= np.mean(rows.logits.argmax(axis=1) == rows.labels)
            <= high
            < low + (0.5 if kind == "inputs" else 0.12)
        )
        assert ("rule of thumb" in str(drift)) == (kind == "inputs")
        if kind == "classes":
            np.testing.assert_allclose(drift.class_shares, np.bincount(rows.labels) / len(rows.labels), atol=0.06)

"""What a calibrator remembers of ordinary periods. `period_fitting.py` learns it."""

import numpy as np

from adats_jax.monitoring.attribution import Attribution
from adats_jax.monitoring.ordinary import Variation
from adats_jax.runtime.records import weights_record


@weights_record
class Periods:
    """How ordinary periods vary in each thing that is tested. A calibrator of an earlier format has none of it."""

    logits: Variation = Variation()  # In the residuals of the reference's `logit_test`,
    features: Variation = Variation()  # and in those of its `feature_test`.
    classes: Variation = Variation()  # In the mean probabilities.
    outcomes: Variation = Variation()  # In each class's rate, and last in the accuracy, less what was expected.
    gain: Variation = Variation()  # In the log-likelihood that calibration gains.
    attribution: Attribution | None = None

    def accuracy_variance(self, rows: int) -> float:
        """The variance of a period's accuracy about its mean confidence, beyond sampling noise."""
        return float(self.outcomes.among(rows)[-1])

    def outcome_variances(self, classes: np.ndarray, rows: int) -> np.ndarray:
        """The same for the rates of these classes, and last a bound on it for the accuracy.

        In a period whose rows mostly get one prediction, the accuracy strays as far as that class's rate does.
        """
        variances = self.outcomes.among(rows)
        return np.append(variances[classes], variances.max()) if variances.any() else variances[:1]

"""What a calibrator remembers of ordinary periods. `period_fitting.py` learns it."""

import numpy as np

from adats_jax.runtime.records import weights_record
from adats_jax.statistics.attribution import Attribution
from adats_jax.statistics.ordinary_periods import Variation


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

    def accuracy_variance_given(self, predicted_shares: np.ndarray, rows: int) -> float:
        """The same for a period whose predictions have these shares.

        The more they lean to one class, the more of that class's stray rate shows in the accuracy.
        """
        variances = self.outcomes.among(rows)
        if not variances.any():
            return 0.0
        classes = len(predicted_shares)
        by_leaning = variances[:-1] @ np.square(predicted_shares - 1 / classes) * classes / (classes - 1)
        return float(max(variances[-1], by_leaning))

    def outcome_variances(self, classes: np.ndarray, rows: int) -> np.ndarray:
        """The variances of the rates of these classes, and last a bound on it for the accuracy.

        In a period whose rows mostly get one prediction, the accuracy strays as far as that class's rate does.
        """
        variances = self.outcomes.among(rows)
        return np.append(variances[classes], variances.max()) if variances.any() else variances[:1]

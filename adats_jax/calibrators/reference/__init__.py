"""What a calibrator remembers of its calibration rows, for `novelty` and `monitor` to compare later rows with."""

from adats_jax.calibrators.reference.multilabel import LabelReference
from adats_jax.calibrators.reference.reference import Reference

# The two store different statistics, and have the same methods. Their probabilities have the classes on the last axis,
# and in a multi-label task the labels on the axis before.
AnyReference = Reference | LabelReference

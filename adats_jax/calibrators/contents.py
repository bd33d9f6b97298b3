"""What a calibrator holds, which is what its file formats read and write."""

from typing import NamedTuple

from adats_jax.calibrators.scaling import Scaler
from adats_jax.calibrators.summary import Summary


class Contents(NamedTuple):
    scaler: Scaler
    summary: Summary
    num_classes: int
    feature_width: int | None
    class_names: tuple[str, ...] | None

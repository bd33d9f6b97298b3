"""What happens to rows before any method sees them: zeros get a floor, and a table's columns become numbers."""

import dataclasses
from typing import Any

from jaxtyping import Float

from adats_jax.calibrators.preprocessing.encoding import Encoding, fit_encoding
from adats_jax.calibrators.preprocessing.fillers import without_filler
from adats_jax.calibrators.preprocessing.floor import Floor, fit_floor
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.numerics.softmax import Logits
from adats_jax.runtime.chunks import map_rows
from adats_jax.runtime.records import Stored, weights_record


@weights_record
class Preprocessing:
    floor: Floor | None = None
    encoding: Encoding | None = None
    filler: Float[Stored, ""] | None = None  # A logit such as -9999 that stands for -inf.

    def masked(self, logits: Logits) -> Logits:
        """The logits with -inf in place of any filler, and with no floor yet."""
        return logits if self.filler is None else without_filler(self.filler, logits)

    def __call__(self, logits: Logits, features: Any) -> tuple[Logits, Any]:
        logits = self.masked(logits)
        if self.floor is not None:
            logits = self.floor(logits)
        if self.encoding is not None and features is not None:
            features = self.encoding(features)
        return logits, features


def preprocess(rows: CalibrationSet, has_impossible_labels: bool) -> tuple[Preprocessing, CalibrationSet]:
    """Learn the preprocessing, and apply it. Zeros get a floor, and so does -inf if some label has that logit."""
    schema = rows.schema
    floor = None
    if has_impossible_labels or schema.from_probabilities:
        floor = fit_floor(rows.clean, has_impossible_labels)
    encoding = fit_encoding(rows)

    def apply(outputs: ClassifierOutputs) -> ClassifierOutputs:
        if floor is not None:
            outputs = dataclasses.replace(outputs, logits=map_rows(floor, outputs.logits))
        if encoding is not None and outputs.features is not None:
            width = len(encoding.fill) + len(encoding.codes)
            outputs = dataclasses.replace(outputs, features=map_rows(encoding, outputs.features, width=width))
        return outputs

    return Preprocessing(floor, encoding), rows.map(apply)

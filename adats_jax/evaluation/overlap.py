"""Test rows that are also calibration rows, which make scores look too good."""

import numpy as np

from adats_jax.inputs.independence import row_hashes
from adats_jax.inputs.record import ClassifierOutputs

_WORTH_SAYING = 0.01  # A smaller share of the test rows moves no score by as much as its own noise.


def shared_rows(calibration: ClassifierOutputs, test: ClassifierOutputs) -> int:
    """How many there are, or 0 if they are too few to matter or no more than chance would give."""

    def fingerprints(outputs: ClassifierOutputs) -> np.ndarray:
        # Dropping the last bits lets a row match its copy from a file of another type.
        parts = [outputs.logits - outputs.logits.max(axis=-1, keepdims=True), outputs.labels]
        if outputs.features is not None and calibration.features is not None and test.features is not None:
            parts.append(outputs.features[:, :64])
        values = np.concatenate([part.reshape(len(outputs), -1) for part in parts], axis=1, dtype=np.float32)
        return row_hashes(values, 12 if values.shape[1] > 8 else 2)

    known, tested = fingerprints(calibration), fingerprints(test)
    if np.array_equal(np.sort(known), np.sort(tested)):
        return len(test)
    matches, counts = int(np.isin(tested, known).sum()), np.unique(known, return_counts=True)[1]
    # A new row matches by chance as often as a calibration row matches another.
    chance = counts[counts > 1].sum() / len(known)
    noise = np.sqrt(chance * (1 - chance) * (1 / len(known) + 1 / len(tested)))
    return matches if matches / len(test) > chance + max(_WORTH_SAYING, 4 * noise) else 0

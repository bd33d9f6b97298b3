"""Language models have too many classes to give each a bias. The commonest keep a column, and the rest share one."""

import numpy as np
from jaxtyping import Float

from adats_jax.numerics.softmax import Logits, flushed_exp
from adats_jax.runtime.records import Stored, float32, namespace, weights_record

MAX_COLUMNS = 1024  # ImageNet's 1,000 classes fit. The stack's solve takes the cube of this.
_MAX_KEPT = 255  # With the shared column, 256.
# Which classes get a column depends on the labels of all folds. For a class of one row, having a column would give
# that row's label away; with ten, one row hardly matters.
_MIN_ROWS = 10


@weights_record
class Pooling:
    """`kept` lists the classes that have a column of their own. All others share the last column."""

    kept: Float[Stored, " kept"]
    column_of_class: Float[Stored, " classes"]

    def pool(self, logs: Logits) -> Logits:
        """From the log-probability of each class to that of each column."""
        xp = namespace(logs)
        rest = (flushed_exp(logs) * (self.column_of_class == len(self.kept))).sum(axis=-1, keepdims=True)
        return xp.concatenate([logs[..., self.kept.astype("int32")], xp.log(rest + 1e-30)], axis=-1)

    def spread(self, correction: Logits) -> Logits:
        """From the correction of each column to that of each class."""
        return correction[..., self.column_of_class.astype("int32")]


def fit_pooling(labels: np.ndarray, classes: int) -> Pooling | None:
    if classes <= MAX_COLUMNS:
        return None
    counts = np.bincount(labels.ravel(), minlength=classes)
    common_classes = int(np.count_nonzero(counts >= _MIN_ROWS))
    kept = np.argsort(-counts, kind="stable")[: max(1, min(_MAX_KEPT, common_classes))]
    column_of_class = np.full(classes, len(kept))
    column_of_class[kept] = np.arange(len(kept))
    return Pooling(float32(kept), float32(column_of_class))

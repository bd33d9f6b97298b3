"""Language models have too many classes to weigh each. The commonest keep their own column, and the rest share one."""

import numpy as np
from jaxtyping import Float

from adats_jax.outputs.softmax import Logits, exp_of
from adats_jax.runtime.records import Numbers, namespace, single, weights_record

MAX_COLUMNS = 1024
_KEPT = 255


@weights_record
class Pooling:
    kept: Float[Numbers, " kept"]
    column_of_class: Float[Numbers, " classes"]

    def pool(self, logs: Logits) -> Logits:
        xp = namespace(logs)
        rest = (exp_of(logs) * (self.column_of_class == len(self.kept))).sum(axis=-1, keepdims=True)
        return xp.concatenate([logs[..., self.kept.astype("int32")], xp.log(rest + 1e-30)], axis=-1)

    def spread(self, correction: Logits) -> Logits:
        return correction[..., self.column_of_class.astype("int32")]


def fit_pooling(labels: np.ndarray, classes: int) -> Pooling | None:
    if classes <= MAX_COLUMNS:
        return None
    counts = np.bincount(labels.ravel(), minlength=classes)
    # A class that one label earned its column would give that label away.
    kept = np.argsort(-counts, kind="stable")[: max(1, min(_KEPT, np.count_nonzero(counts >= 10)))]
    column_of_class = np.full(classes, len(kept))
    column_of_class[kept] = np.arange(len(kept))
    return Pooling(single(kept), single(column_of_class))

"""A tracker's models. Each is a classifier's fitted calibrator, and only the newest serves and learns."""

from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.formats.adats import from_bytes
from adats_jax.drift.experts import component_count
from adats_jax.drift.tracking.frozen import Frozen
from adats_jax.drift.tracking.learning.learner import Learner
from adats_jax.drift.tracking.storage.store import Store, Targets
from adats_jax.errors import InputError
from adats_jax.inputs.schema import Schema
from adats_jax.names import listing

_LOADED_MODELS = 4  # Late labels are mostly of the last few.


class Model(NamedTuple):
    number: int  # From 0, in the order of the switches.
    frozen: Frozen
    learner: Learner


class Models:
    """Loads a store's models as they are needed, so that a job's cost does not grow with their number."""

    def __init__(self, targets: Targets) -> None:
        self.targets = targets
        # By their digests: a switch that failed leaves its number to another calibrator.
        self._loaded: dict[str, tuple[Frozen, Learner]] = {}

    def _load(self, store: Store, number: int) -> tuple[Frozen, Learner]:
        frozen = Frozen(Calibrator(from_bytes(store.calibrator(number), f"the calibrator in {store.name}")))
        classes = frozen.schema.num_classes
        targets = np.append(self.targets.coverage, np.full(classes, self.targets.recall))
        projection = frozen.projection(component_count(classes))
        return frozen, Learner(frozen.class_shares, projection, frozen.keeps_class, targets)

    def get(self, store: Store, number: int | None = None) -> Model:
        """One model; by default the newest. Call it inside a transaction of the `store`."""
        number = store.newest_model() if number is None else number
        digest = store.digest(number)
        loaded = self._loaded.get(digest) or self._load(store, number)
        others = [(key, one) for key, one in self._loaded.items() if key != digest]
        self._loaded = dict([*others, (digest, loaded)][-_LOADED_MODELS:])
        return Model(number, *loaded)


def check_successor(old: Schema, new: Schema) -> None:
    """Refuse a model for which the stored labels, or the history, would mean something else."""
    if new.num_classes != old.num_classes:
        raise InputError(
            f"the new calibrator has {new.num_classes} classes, and this tracker's labels are of {old.num_classes}; "
            "other classes need a tracker of their own"
        )
    if old.class_names and new.class_names != old.class_names:
        raise InputError(
            f"this tracker's classes are {listing(old.class_names)}, and the new calibrator's are "
            f"{listing(new.classes)}; fit it with those classes, in that order"
        )
    if old.num_classes == 2 and new.positive_column != old.positive_column:
        positive = old.classes[old.positive_column]
        raise InputError(f"this tracker's positive class is {positive}; fit the new calibrator with that as positive=")

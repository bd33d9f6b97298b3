"""What a calibrator remembers of its calibration rows, to compare later rows with. It is the same for any method."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from adats_jax.deployment import views
from adats_jax.deployment.novelty import Novelty, certainty, fit_novelty
from adats_jax.deployment.shares import balancing_weights, reweighted
from adats_jax.deployment.views import View
from adats_jax.outputs.groups import effective_rows
from adats_jax.outputs.projection import Projection
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.softmax import Logits, centre, scale, softmax
from adats_jax.runtime.records import Numbers, single, weights_record
from adats_jax.runtime.sharding import chunk_slices

_MAX_ROWS = 16_384
_MAX_VALUES = 2**24
_COMPONENTS = 160
_PRIOR_ROWS = 1.0


def affordable_rows(classes: int, most: int) -> int:
    return max(256, min(most, _MAX_VALUES // classes))


@weights_record
class Reference:
    temperature: Float[Numbers, ""]
    class_weights: Float[Numbers, " classes"]  # They correct one temperature's bias towards each class.
    shares: Float[Numbers, " classes"]  # The mean corrected probabilities.
    variances: Float[Numbers, " classes"]
    rows: Float[Numbers, ""]  # How many independent rows all this is worth.
    accuracy: Float[Numbers, ""]
    accuracy_offset: Float[Numbers, ""]  # The accuracy, less the mean corrected probability of the predicted class.
    entropy_cut: Float[Numbers, ""]  # About as many rows are below it as are right.
    below_cut: Float[Numbers, ""]
    columns: Float[Numbers, " _"]  # The classes whose logits are watched.
    logit_view: View
    novelty: Novelty
    logits_have_size: Float[Numbers, ""] | None = None  # Present if the fit had logits, and not probabilities.
    projection: Projection | None = None
    feature_view: View | None = None

    def row_novelty(self, logits: Logits, features: Any, have_size: bool) -> Any:
        components = None if features is None or self.projection is None else self.projection(features)[0]
        return self.novelty(logits, components, self.temperature, have_size and self.logits_have_size is not None)


def fit_reference(
    outputs: ClassifierOutputs,
    temperature: Any,
    projection: Projection | None,
    projected: Any,
    have_size: bool,
    rng: np.random.Generator,
) -> Reference:
    assert outputs.groups is not None
    chosen, classes = rng.permutation(len(outputs))[:_MAX_ROWS], outputs.num_classes
    parts = list(chunk_slices(len(chosen), classes))
    certainties = [
        np.concatenate([certainty(outputs.logits[chosen[part]], temperature, sized) for part in parts])
        for sized in (False, have_size)
    ]
    components = None if projection is None else projected[0][chosen]
    is_embedding = projection is not None and projection.limit is None
    novelty = fit_novelty(certainties, components, is_embedding, outputs.groups[chosen], outputs.row_weights[chosen])

    rows = chosen[: affordable_rows(classes, _MAX_ROWS)]
    labels, weights = outputs.labels[rows], outputs.row_weights[rows] / outputs.row_weights[rows].mean()
    plain = softmax(scale(centre(outputs.logits[rows]), temperature))
    counts = np.bincount(labels, weights, classes)
    class_weights = balancing_weights(plain, counts, _PRIOR_ROWS, weights)
    corrected, predicted = reweighted(plain, class_weights), plain.argmax(axis=1)
    shares, accuracy = weights @ corrected / len(rows) + 1e-12, np.average(predicted == labels, weights=weights)
    entropy, columns = views.entropy(plain), np.argsort(-counts, kind="stable")[: views.COMPONENTS]
    cut = np.quantile(entropy, accuracy, weights=weights, method="inverted_cdf") * (1 + 1e-4)
    confidence = corrected[np.arange(len(rows)), predicted]
    offset = accuracy - np.average(confidence, weights=weights)
    offset *= max(0, 1 - 4 * np.mean(confidence * (1 - confidence)) / len(rows) / (offset**2 + 1e-12))  # Less chance.
    numbers = (
        *(temperature, class_weights, shares, weights @ np.square(corrected - shares) / len(rows)),
        effective_rows(weights) * len(np.unique(outputs.groups[rows])) / len(rows),
        *(accuracy, offset),
        *(cut, np.average(entropy <= cut, weights=weights), columns),
    )
    logit_view = views.fit_view(views.logit_measurements(plain, columns), corrected, labels, weights)
    reference = Reference(*map(single, numbers), logit_view, novelty, single(1) if have_size else None)  # type: ignore[call-arg,arg-type]
    if projection is None:
        return reference
    measurements = views.feature_measurements(projected[0][rows, :_COMPONENTS], projected[1][rows])
    narrow = dataclasses.replace(projection, basis=np.ascontiguousarray(projection.basis[:, :_COMPONENTS]))
    return dataclasses.replace(
        reference, projection=narrow, feature_view=views.fit_view(measurements, corrected, labels, weights)
    )

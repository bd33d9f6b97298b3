"""Whether a row's features belong with its logits.

A network's logits are a linear function of the features that its last layer reads, whatever the input. So corrupted
inputs pass this check, and the outputs of another network do not. With two classes, about one row in a hundred
of another network passes by chance.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.projection import Features
from adats_jax.numerics.softmax import Logits, centre
from adats_jax.runtime.records import NumpyOrJax, Stored, float32, namespace, weights_record

_CHECKED_CLASSES = 16  # Another network is wrong about all of them, so more would only cost time.
_LOWEST_LOG = -1000.0  # A lower logit is of a class that was masked, or whose probability was rounded to 0.
_LEAST_SURE_PROBABILITY = 2e-3  # Four decimals give its log to 0.025.
_MOST_ROWS = 4096
_FEWEST_ROWS = 50
_HELD_OUT_SHARE = 0.1
_RIDGE = 1e-6  # Just enough for columns that are constant, or duplicates of each other.
# A tolerance is a share of the logits' size.
_LEAST_SIZE = 0.05  # Logits that are all alike differ only by rounding, which must not count as an error.
_LEAST_TOLERANCE = 0.02  # It lets a network run in half precision.
_MARGIN = 2.5  # Times the worst error of a calibration row.
# With fewer rows than features, the head is known only roughly. Past this, another network would pass too.
_LOOSEST_FOR_AN_EMBEDDING = 0.7
# A model of a table may be nearly linear where its calibration rows lay, and not where later rows do.
_LOOSEST_FOR_A_TABLE = 0.05
_SILENT_ROWS = 5  # A unit that fewer rows wake has no sure weight.
# On noisy digits, an MLP's error was up to 1.2 times the share of a row's length that lay in such units.
_ERROR_PER_AWAKE_SHARE = 2.0
_LARGEST_ALLOWANCE = 0.4  # Another network is off by 0.5 or more,
_CLASSES_TO_ALLOW = 4  # but with fewer classes than this, many of its rows come nearer by chance.
_COMMON_VALUE = 0.1  # No unit of a network has one value but 0 in this share of the rows.
_ANY_ERROR = 1e15


def _about_their_mean(values: Logits, is_seen: NumpyOrJax) -> Logits:
    """The values less their mean over the classes that are seen, and 0 for the other classes."""
    xp = namespace(values)
    values = xp.where(is_seen, values, 0)
    count = xp.maximum(is_seen.astype("float32").sum(axis=-1, keepdims=True), 1)
    return xp.where(is_seen, values - values.sum(axis=-1, keepdims=True) / count, 0)


def _checked_logits(logits: Logits, lowest_log: NumpyOrJax | float = _LOWEST_LOG) -> tuple[Logits, NumpyOrJax]:
    """The logits that the check reads, and which of them can be seen. Adding a constant to a row changes neither."""
    first = centre(logits)[:, :_CHECKED_CLASSES]
    is_seen = first > lowest_log
    return _about_their_mean(first, is_seen), is_seen


def _size(values: Logits) -> NumpyOrJax:
    """The Euclidean length of each row."""
    return namespace(values).sqrt((values * values).sum(axis=tuple(range(1, values.ndim))))


class Check(NamedTuple):
    falls_back: Bool[NumpyOrJax, " rows"]  # The row's features cannot be trusted.
    is_mismatched: Bool[NumpyOrJax, " rows"]  # They surely do not belong with its logits.


@weights_record
class LinearHead:
    """The classifier's last layer, as the calibration rows show it. If it is not linear, every row passes."""

    weights: Float[Stored, "width outputs"]
    bias: Float[Stored, " outputs"]
    is_silent: Float[Stored, " width"]  # 1 for a unit that was 0 in nearly every row.
    usual_size: Float[Stored, ""]  # Of a row's logits.
    tolerance: Float[Stored, ""]
    temperature: Float[Stored, "*labels"]  # What a row that fails the check is calibrated with.
    lowest_log: Float[Stored, ""] | None = None  # In place of `_LOWEST_LOG`. It is never saved.

    @property
    def is_linear(self) -> bool:
        return bool(self.tolerance < 1)

    def for_probabilities(self) -> "LinearHead":
        """For probabilities after a fit on logits. Nothing says how they were rounded, so small ones are left out."""
        return dataclasses.replace(self, lowest_log=float32(np.log(_LEAST_SURE_PROBABILITY)))

    def error(self, logits: Logits, features: Features) -> NumpyOrJax:
        """How far each row's logits are from those of its features, as a share of their size."""
        given, is_seen = _checked_logits(logits, _LOWEST_LOG if self.lowest_log is None else self.lowest_log)
        expected = (features @ self.weights + self.bias).reshape(given.shape)
        xp = namespace(logits)
        size = xp.maximum(xp.maximum(_size(given), self.usual_size), _LEAST_SIZE)
        return _size(given - _about_their_mean(expected, is_seen)) / size

    def check(self, logits: Logits, features: Features) -> Check:
        """Damaged inputs can wake units that were silent in calibration, whose weights are not known."""
        xp = namespace(logits)
        squares = features * features
        awake_share = xp.sqrt((squares * self.is_silent).sum(axis=1) / (squares.sum(axis=1) + 1e-30))
        allowance = xp.minimum(_ERROR_PER_AWAKE_SHARE * awake_share, _LARGEST_ALLOWANCE)
        error = self.error(logits, features)
        is_mismatched = error > self.tolerance + allowance
        if logits.shape[1] >= _CLASSES_TO_ALLOW:
            return Check(falls_back=is_mismatched, is_mismatched=is_mismatched)
        return Check(falls_back=error > self.tolerance, is_mismatched=is_mismatched)


def _least_squares(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights and a bias. The system that is solved has the size of the rows or of the columns, whichever is less."""
    mean = features.mean(axis=0)
    spread = features.std(axis=0, dtype=np.float64)
    spread = float32(np.where(spread > 1e-6 * np.abs(mean) + 1e-30, spread, np.inf))
    standard = (features - mean) / spread
    centred = targets - targets.mean(axis=0)
    rows, width = standard.shape
    ridge = _RIDGE * rows * np.eye(min(rows, width))
    if rows > width:
        weights = np.linalg.solve(standard.T @ standard + ridge, standard.T @ centred)
    else:
        weights = standard.T @ np.linalg.solve(standard @ standard.T + ridge, centred)
    weights = weights / spread[:, None]
    return float32(weights), float32(targets.mean(axis=0) - mean @ weights)


def _has_discrete_column(features: np.ndarray) -> bool:
    """Whether some column is a category or a constant. A linear model may have a weight for a value not yet seen."""
    ordered = np.sort(features, axis=0)
    span = int(_COMMON_VALUE * len(ordered)) + 1
    if ((ordered[span:] == ordered[:-span]) & (ordered[span:] != 0)).any():
        return True
    # A column of zeros is a dead unit only among rectified ones, which are never negative and often 0.
    is_zero = ~features.any(axis=0)
    if is_zero.all() or not is_zero.any():
        return bool(is_zero.all())
    return bool(features.min() < 0 or np.mean(features[:, ~is_zero] == 0) < _COMMON_VALUE)


def unchecked(outputs: ClassifierOutputs, temperature: np.ndarray) -> LinearHead:
    """A head that every row passes. It has the shapes of any other, so that a refit needs no compiling."""
    weights = np.zeros((outputs.feature_width or 0, outputs.logits[0, :_CHECKED_CLASSES].size), np.float32)
    return LinearHead(weights, weights[0], weights[:, 0], float32(1), float32(_ANY_ERROR), temperature)


def fit_linear_head(
    clean: ClassifierOutputs,
    augmented: tuple[ClassifierOutputs, ...],
    temperature: np.ndarray,
    is_embedding: bool,
    rng: np.random.Generator,
) -> LinearHead:
    """Regress the logits on most rows' features. All rows, and any `augmented` sets of them, set the tolerance."""
    assert clean.features is not None
    assert clean.groups is not None
    rows = rng.permutation(len(clean))[:_MOST_ROWS]
    features = clean.features[rows]
    logits, is_seen = _checked_logits(clean.logits[rows])
    targets = np.asarray(logits).reshape(len(rows), -1)
    is_held_out = (rng.random(clean.groups.max() + 1) < _HELD_OUT_SHARE)[clean.groups[rows]]
    is_fitted = ~is_held_out & is_seen.reshape(targets.shape).all(axis=1)
    has_enough_rows = is_fitted.sum() >= _FEWEST_ROWS and is_held_out.any()
    if not has_enough_rows or (not is_embedding and _has_discrete_column(features)):
        return unchecked(clean, temperature)

    weights, bias = _least_squares(features[is_fitted], targets[is_fitted])
    usual_size = float32(np.median(_size(logits)) + 1e-6)
    is_silent = float32(np.count_nonzero(features[is_fitted], axis=0) < _SILENT_ROWS)
    head = LinearHead(weights, bias, is_silent, usual_size, float32(_LEAST_TOLERANCE), temperature)
    errors = [
        head.error(one.logits[rows], one.features[rows]) for one in (clean, *augmented) if one.features is not None
    ]
    tolerance = np.maximum(_LEAST_TOLERANCE, _MARGIN * np.max(errors))
    if tolerance <= (_LOOSEST_FOR_AN_EMBEDDING if is_embedding else _LOOSEST_FOR_A_TABLE):
        return dataclasses.replace(head, tolerance=float32(tolerance))
    return unchecked(clean, temperature)

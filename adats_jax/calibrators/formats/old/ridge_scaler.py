"""Prediction for the `adats` and `adats-fused` calibrators of formats 2 to 4: a stack with kernel ridge regressions.

Much of it is as in today's `methods/adaptive/`, which says what each part is for. It is a copy on purpose.
"""

import functools

import jax
from jaxtyping import Float

from adats_jax.calibrators.scaling import Features, Logits, Scaler, Scaling, for_each_row, weights_record
from adats_jax.numerics.kernels import Landmarks, kernel
from adats_jax.numerics.nearest_softmax import matching_factor
from adats_jax.numerics.projection import Projection, length
from adats_jax.numerics.softmax import FAR, centre, flushed_exp, largest, log_softmax, scale, softmax, unmasked
from adats_jax.runtime.chunks import in_blocks
from adats_jax.runtime.records import NumpyOrJax, Stored, namespace

# The stored weights were fitted with these values, so they must never change.
_LOWEST_LOG = -30.0
_VOTE_FLOOR = 0.003
_MAX_LOG_ODDS = 6.0
_DETECTOR_COMPONENTS = 128
_Predictors = dict[str, NumpyOrJax]


@weights_record
class _Stack:
    weights: dict[str, NumpyOrJax]
    bias: Float[Stored, "_ _"]

    def __call__(self, predictors: _Predictors) -> NumpyOrJax:
        return sum((weight * predictors[name] for name, weight in sorted(self.weights.items())), self.bias)


@weights_record
class _Pooling:
    kept: Float[Stored, " kept"]
    column_of_class: Float[Stored, " classes"]

    def pool(self, logs: NumpyOrJax) -> NumpyOrJax:
        xp = namespace(logs)
        rest = (flushed_exp(logs) * (self.column_of_class == len(self.kept))).sum(axis=-1, keepdims=True)
        return xp.concatenate([logs[..., self.kept.astype("int32")], xp.log(rest + 1e-30)], axis=-1)


@weights_record
class _Gaussians:
    whitening: Float[Stored, "components components"]
    means: Float[Stored, "components columns"]

    def predictors(self, components: NumpyOrJax) -> _Predictors:
        whitened = components @ self.whitening
        overlap = whitened @ self.means
        sizes = length(self.means.T)[:, 0]
        return {"likelihood": overlap - 0.5 * sizes * sizes, "alignment": overlap / (length(whitened) * (sizes + 1e-3))}


@weights_record
class _Neighbourhood:
    landmarks: Landmarks
    labels: Float[Stored, "landmarks columns"]
    inverse_vote_width: Float[Stored, ""]
    inverse_kernel_width: Float[Stored, ""]
    coefficients: Float[Stored, "_ _"]  # For the first landmarks.

    def predictors(self, components: NumpyOrJax, classes: int) -> _Predictors:
        columns = self.labels.shape[1]
        distances = self.landmarks.squared_distances(components)
        beyond_nearest = distances - distances.min(axis=-1, keepdims=True)
        votes = (kernel(beyond_nearest, self.inverse_vote_width) @ self.labels).reshape(-1, columns // classes, classes)
        shares = votes / (votes.sum(axis=-1, keepdims=True) + 1e-30)
        ridge = kernel(distances[:, : len(self.coefficients)], self.inverse_kernel_width) @ self.coefficients
        predictors = {"votes": namespace(shares).log(shares + _VOTE_FLOOR), "residual_ridge": ridge[:, -columns:]}
        # Format 2 has a regression of the labels before that of the residuals.
        return predictors | ({"label_ridge": ridge[:, :columns]} if ridge.shape[1] > columns else {})


@weights_record
class _Detector:
    stack: _Stack
    inverse_spreads: Float[Stored, " _"] | None = None
    landmarks: Landmarks | None = None
    inverse_width: Float[Stored, ""] | None = None
    coefficients: Float[Stored, "_ 1"] | None = None

    def log_odds(self, logs: NumpyOrJax, projected: tuple[NumpyOrJax, ...]) -> NumpyOrJax:
        xp = namespace(logs)
        entropy = -(flushed_exp(logs) * unmasked(logs)).sum(axis=-1).mean(axis=-1, keepdims=True)
        predictors = {"entropy": entropy, "log_entropy": xp.log(entropy + 1e-4)}
        if self.landmarks is not None and projected:
            assert self.inverse_spreads is not None
            assert self.inverse_width is not None
            assert self.coefficients is not None
            components, log_length = projected
            position = xp.concatenate([components[:, :_DETECTOR_COMPONENTS], log_length], axis=1)
            distances = self.landmarks.squared_distances(position * self.inverse_spreads)
            regression = kernel(distances, self.inverse_width) @ self.coefficients
            predictors |= {"log_length": log_length, "regression": regression}
        scores = self.stack({name: xp.stack([xp.zeros_like(one), one], axis=-1) for name, one in predictors.items()})
        return xp.clip(scores[..., 1:] - scores[..., :1], -_MAX_LOG_ODDS, _MAX_LOG_ODDS)


@weights_record
class _Perturbation:
    detector: _Detector
    stack: _Stack
    prior_log_odds: Float[Stored, ""]

    def correction(
        self, logs: NumpyOrJax, predictors: _Predictors, clean: NumpyOrJax, projected: tuple[NumpyOrJax, ...]
    ) -> NumpyOrJax:
        log_odds = self.detector.log_odds(logs, projected)
        perturbed = self.stack(predictors | {"severity": log_odds * predictors["log_probability"]})
        gate = 0.5 + 0.5 * namespace(logs).tanh(log_odds + self.prior_log_odds)
        return clean + gate * (perturbed - clean)


def _tempered_logs(temperature: NumpyOrJax, logits: Logits) -> NumpyOrJax:
    return log_softmax(scale(centre(logits), temperature))


def _logit_predictors(logs: NumpyOrJax) -> _Predictors:
    xp = namespace(logs)
    clipped = xp.maximum(logs, _LOWEST_LOG)
    return {
        "log_probability": clipped,
        "square_root": xp.exp(clipped / 2),
        "eighth_root": xp.exp(clipped / 8),
        "times_confidence": xp.exp(largest(clipped)) * clipped,
    }


@weights_record
class RidgeTemperature(Scaler, kind="stacked-temperature", takes_numpy=True):
    temperature: Float[Stored, "*labels"]
    stack: _Stack
    pooling: _Pooling | None = None
    projection: Projection | None = None
    gaussians: _Gaussians | None = None
    neighbourhood: _Neighbourhood | None = None
    perturbation: _Perturbation | None = None

    @property
    def uses_features(self) -> bool:
        return self.projection is not None

    def latents(self, features: Features) -> NumpyOrJax | None:
        if self.projection is None or self.gaussians is None:
            return None
        return self.projection(features)[0] @ self.gaussians.whitening

    def correction(self, tempered: NumpyOrJax, features: Features) -> NumpyOrJax:
        logs = tempered if self.pooling is None else self.pooling.pool(tempered)
        logs = logs if logs.ndim == 3 else logs[:, None]
        predictors = _logit_predictors(logs)
        projected: tuple[NumpyOrJax, ...] = ()
        if self.projection is not None and self.gaussians is not None:
            projected = self.projection(features)
            of_features = self.gaussians.predictors(projected[0])
            if self.neighbourhood is not None:
                of_neighbours = functools.partial(self.neighbourhood.predictors, classes=logs.shape[-1])
                of_features |= in_blocks(of_neighbours, projected[0])
            predictors |= {name: values.reshape(logs.shape) for name, values in of_features.items()}
        correction = self.stack(predictors)
        if self.perturbation is not None:
            correction = self.perturbation.correction(logs, predictors, correction, projected)
        correction = correction if tempered.ndim == 3 else correction[:, 0]
        return correction if self.pooling is None else correction[..., self.pooling.column_of_class.astype("int32")]

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        logs = _tempered_logs(self.temperature, logits)
        correction = self.correction(logs, features)
        if self.keeps_class:
            return Scaling(self.temperature / matching_factor(logs, softmax(logs + correction), False))
        return Scaling(for_each_row(self.temperature, logits), correction)


@weights_record
class RidgePosterior(RidgeTemperature, kind="stacked-posterior", takes_numpy=True):
    @property
    def keeps_class(self) -> bool:
        return False


@weights_record
class TrimmedTemperature(RidgeTemperature, kind="adaptive", takes_numpy=True):
    """Format 2. With `trim` = (a, b, c), the factor f is multiplied by exp(a + b (confidence - 1/2) + c log f)."""

    trim: Float[Stored, " 3"] | None = None

    def __call__(self, logits: Logits, features: Features, key: jax.Array | None = None) -> Scaling:
        if self.trim is None:
            raise ValueError("trim is missing")
        xp = namespace(logits)
        logs = _tempered_logs(self.temperature, logits)
        correction = self.correction(logs, features)
        if self.keeps_class:
            factor = matching_factor(logs, softmax(logs + correction), False)
        else:
            factor = xp.ones(logs.shape[:-1], logs.dtype)
            logs = logs + correction
        centred = xp.maximum(centre(logs), -1e4 * FAR)
        confidence = 1 / flushed_exp(centred * factor[..., None]).sum(axis=-1)
        factor *= xp.exp(self.trim[0] + self.trim[1] * (confidence - 0.5) + self.trim[2] * xp.log(factor))
        return Scaling(self.temperature / factor, None if self.keeps_class else factor[..., None] * correction)


@weights_record
class TrimmedPosterior(TrimmedTemperature, kind="fused", takes_numpy=True):
    @property
    def keeps_class(self) -> bool:
        return False

"""`adats` and `adats-fused`: a VAE and a head for each fold, kept only if they beat one temperature out of fold.

The head must never read evidence from a VAE that saw the row's label, or it learns to trust it too much.
So each row is read by the VAE that left it out, and a row's perturbed copies share its fold.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from adats_jax.calibrators.methods.adaptive.head import Head, Scales, fit_heads, fit_scales
from adats_jax.calibrators.methods.adaptive.projection import Projection, fit_projection
from adats_jax.calibrators.methods.adaptive.readings import Readings, read
from adats_jax.calibrators.methods.adaptive.vae import Encoder, fit_encoders
from adats_jax.calibrators.methods.temperature import one_temperature
from adats_jax.calibrators.scaling import (
    Features,
    Logits,
    Scaler,
    Scaling,
    centre,
    cross_entropy,
    member,
    scale,
    weights_record,
)
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.runtime.sharding import map_arrays, place_rows

FOLDS = 5
_PERTURBED_SHARES = (0.25, 0.5, 0.75)  # Of each batch. More buys calibration under shift with NLL on clean rows.
_MIN_MISTAKES = 25  # Mistakes are what the head learns from. With fewer, a lucky fit can do real harm.
_DOUBT_ROWS = 300  # With few rows a handful of mistakes decides the gain, and its standard error is too small.


@weights_record
class CrossFitted(Scaler, kind="cross-fitted"):
    """Predicts with a VAE that saw every row, and the mean of the folds' heads."""

    temperature: Float[Array, ""]
    scales: Scales
    heads: Head
    projection: Projection | None = None
    encoder: Encoder | None = None

    @property
    def uses_features(self) -> bool:
        return self.encoder is not None

    @property
    def keeps_class(self) -> bool:
        return self.heads.class_bias is None

    def latents(self, features: Features) -> Array | None:
        if self.projection is None or self.encoder is None:
            return None
        return self.encoder.latents(self.projection(features)[0])

    def __call__(self, logits: Logits, features: Any, key: Array | None = None) -> Scaling:
        projected = None if self.projection is None else self.projection(features)
        for_shift, fused = self.heads.detector is not None, not self.keeps_class
        readings = self.scales(_read(for_shift, fused, self.temperature, self.encoder, logits, projected))
        log_residual = jax.vmap(lambda head: head.log_residual(readings))(self.heads).mean(axis=0)
        # The correction is linear in its weights, so the mean head gives the mean correction.
        correction = jax.tree.map(lambda leaf: leaf.mean(axis=0), self.heads).correction(readings) if fused else None
        return Scaling(self.temperature * jnp.exp(log_residual), correction)


def _read(
    for_shift: bool, fused: bool, temperature: Array, encoder: Encoder | None, logits: Logits, projected: Any
) -> Readings:
    evidence = None if encoder is None else encoder.evidence(projected[0])
    return read(centre(logits) / temperature, evidence, projected, for_shift, fused)


_read_chunk = jax.jit(_read, static_argnums=(0, 1))
_project_chunk = jax.jit(Projection.__call__)


@jax.jit
def _judge_chunk(temperature: Array, scales: Scales, head: Head, logits: Logits, labels: Array, raw: Readings) -> tuple:
    """Each row's NLL under one temperature and under the head, and whether its class changed."""
    logits, readings = centre(logits), scales(raw)
    correction = head.correction(readings)
    calibrated = scale(logits, temperature * jnp.exp(head.log_residual(readings)), correction)
    changed = jnp.zeros(len(labels), bool) if correction is None else calibrated.argmax(axis=1) != logits.argmax(axis=1)
    return cross_entropy(scale(logits, temperature), labels), cross_entropy(calibrated, labels), changed


def assign_folds(labels: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each row, with every class spread evenly over the folds."""
    assignment = np.empty(len(labels), np.int32)
    assignment[np.lexsort((rng.random(len(labels)), labels))] = np.arange(len(labels)) % folds
    return assignment


def _out_of_fold(functions: Sequence[Callable[..., Any]], arrays: tuple, folds: np.ndarray) -> Any:
    """Apply each fold's function to the rows that the fold left out, and keep the rows' order."""
    joined = None
    for fold, function in enumerate(functions):
        rows = np.flatnonzero(folds == fold)
        result = map_arrays(function, arrays, rows)
        if joined is None:
            joined = jax.tree.map(lambda leaf: np.empty((len(folds), *leaf.shape[1:]), leaf.dtype), result)
        for whole, leaf in zip(jax.tree.leaves(joined), jax.tree.leaves(result), strict=True):
            whole[rows] = leaf
    return joined


def _stack(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def _relative_gain(baseline: np.ndarray, calibrated: np.ndarray) -> tuple[float, float]:
    """The share of the baseline's NLL that was saved, and its standard error."""
    saved = (baseline.astype(np.float64) - calibrated) / max(baseline.mean(dtype=np.float64), 1e-12)
    return float(saved.mean()), float(saved.std(ddof=1) / np.sqrt(len(saved)))


class _Trial(NamedTuple):
    """Heads, and their out-of-fold results shaped (1 + copies, rows)."""

    heads: Head
    perturbed_share: float
    baseline: np.ndarray
    nll: np.ndarray
    changed: np.ndarray

    def clean_gain(self) -> tuple[float, float]:
        return _relative_gain(self.baseline[0], self.nll[0])


def _conclude(task: Task, scaler: CrossFitted, trial: _Trial) -> Fitted:
    """Keep the scaler, or fall back to one temperature."""
    _, share, baseline, nll, changed = trial
    gain, error = trial.clean_gain()
    findings = {"gain": gain, "gain_interval": (gain - 1.96 * error, gain + 1.96 * error)}
    notes = [] if scaler.uses_features else ["No features were given, so it works from the logits alone."]
    if share:
        shifted = baseline[1:].mean(axis=0), nll[1:].mean(axis=0)
        notes.append(
            f"Augmented rows had {share:.0%} of the weight; on them it gains {_relative_gain(*shifted)[0]:.2%}."
        )
        gain, error = _relative_gain(
            (1 - share) * baseline[0] + share * shifted[0], (1 - share) * nll[0] + share * shifted[1]
        )
    if not gain > (0.5 + _DOUBT_ROWS / baseline.shape[1]) * error + 1e-5:
        notes.append("The folds showed no gain beyond noise, so it fell back to one temperature.")
        return task.fitted(one_temperature(task.summary.temperature), *notes, **findings)
    return task.fitted(scaler, *notes, changed=int(changed[0].sum()), **findings)


def _fit(task: Task, fused: bool) -> Fitted:
    clean, copies = task.rows.clean, len(task.rows.copies)
    mistakes = int(np.sum(clean.logits.argmax(axis=1) != clean.labels))
    if mistakes < _MIN_MISTAKES:
        note = f"Under {_MIN_MISTAKES} mistakes are too few to learn from, so it fell back to one temperature."
        return task.fitted(one_temperature(task.summary.temperature), note)
    # Separate streams, so that the shape of the features cannot change the folds or the head's batches.
    fold_rng, feature_rng, vae_rng, head_rng = np.random.default_rng(task.seed).spawn(4)
    temperature: Any = np.float32(task.summary.temperature)
    sets = [clean, *task.rows.copies]
    logits, labels = _stack([(outputs.logits, outputs.labels) for outputs in sets])
    folds = assign_folds(clean.labels, FOLDS, fold_rng)
    pools, folds = [np.flatnonzero(folds != fold) for fold in range(FOLDS)], np.tile(folds, len(sets))

    projection = projected = None
    encoders: list[Any] = [None] * (FOLDS + 1)
    if clean.features is not None:
        projection = fit_projection(clean.features, feature_rng)
        project = functools.partial(_project_chunk, projection)
        projected = _stack([map_arrays(project, (outputs.features,)) for outputs in sets])
        encoders = fit_encoders(projected[0], clean.labels, clean.num_classes, [*pools, np.arange(len(clean))], vae_rng)

    readers = [functools.partial(_read_chunk, copies > 0, fused, temperature, encoder) for encoder in encoders[:FOLDS]]
    readings = _out_of_fold(readers, (logits, projected), folds)
    scales = fit_scales(member(readings, slice(len(clean))))
    rows = logits, labels, readings
    placed, _ = place_rows(rows)

    def attempt(share: float) -> _Trial:
        heads = fit_heads(scales, placed, pools, len(clean), copies, share, temperature, fused, head_rng)
        judges = [functools.partial(_judge_chunk, temperature, scales, member(heads, fold)) for fold in range(FOLDS)]
        return _Trial(heads, share, *(part.reshape(len(sets), -1) for part in _out_of_fold(judges, rows, folds)))

    # Augmented rows get as much weight as still leaves a gain on the clean ones.
    trial = attempt(_PERTURBED_SHARES[0] if copies else 0)
    for bolder in map(attempt, _PERTURBED_SHARES[1:] if copies else ()):
        gain, error = bolder.clean_gain()
        if gain < error:
            break
        trial = bolder
    return _conclude(task, CrossFitted(temperature, scales, trial.heads, projection, encoders[-1]), trial)


def fit_adats(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, fused=False) for task in tasks]


def fit_fused(tasks: list[Task]) -> list[Fitted]:
    return [_fit(task, fused=True) for task in tasks]

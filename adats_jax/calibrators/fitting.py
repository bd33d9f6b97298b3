"""Fitting: from checked rows to calibrators, with the warnings that every method shares."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.methods import DEFAULT_METHOD, METHODS, check_options, find_method
from adats_jax.calibrators.methods.temperature import best_temperature, one_temperature
from adats_jax.calibrators.summary import Summary
from adats_jax.calibrators.task import Task
from adats_jax.errors import InputError, check_whole_number, warn
from adats_jax.limits import IGNORE_LABEL, MAX_SEED
from adats_jax.outputs.checks import check_calibration_set
from adats_jax.outputs.record import CalibrationSet, ClassifierOutputs


def _label_margin(outputs: ClassifierOutputs) -> np.ndarray:
    """How far each label's logit is below the row's largest."""
    return outputs.logits.max(axis=1) - outputs.logits[np.arange(len(outputs)), outputs.labels]


def _beats_chance(outputs: ClassifierOutputs) -> bool:
    """Whether the labels agree with the logits by three standard errors more than shuffled labels would."""
    sample = outputs.take(slice(None, None, max(1, len(outputs) // 2048)))
    frequency = np.bincount(sample.labels, minlength=sample.num_classes) / len(sample)
    predicted = sample.logits.argmax(axis=1)
    accuracy, chance = np.mean(predicted == sample.labels), frequency[predicted].mean()
    if accuracy > chance + 3 * np.sqrt(chance * (1 - chance) / len(sample)):
        return True
    # A classifier that always predicts the common class can still rank the rare one well.
    spread = np.exp(sample.logits - sample.logits.max(axis=1, keepdims=True))
    spread /= spread.sum(axis=1, keepdims=True)
    spread -= spread.mean(axis=0)
    agreement = spread[np.arange(len(sample)), sample.labels]
    return bool(agreement.mean() > 3 * agreement.std() / np.sqrt(len(sample)))


def _prepare(rows: CalibrationSet, method: str, seed: int) -> tuple[Task, bool]:
    """The task for one set, and whether it has anything to teach."""
    notes = []
    margin = _label_margin(rows.clean)
    possible = np.all([margin < 1e8, *(_label_margin(copy) < 1e8 for copy in rows.copies)], axis=0)
    if not possible.any():
        raise InputError("every row gives its label a probability of 0; do the rows and labels line up?")
    if not possible.all():
        notes.append(f"{np.sum(~possible):,} rows give their label a probability of 0, which no temperature can mend; "
                     "they were left out.")  # fmt: skip
        rows, margin = rows.take(possible), margin[possible]
    has_mistakes = bool(margin.any())
    if not has_mistakes:
        notes.append(
            "Every calibration row is correct, so there are no mistakes to learn from and the temperature stays 1. "
            "Use more rows, and rows that the classifier was not trained on."
        )
    elif not _beats_chance(rows.clean):
        notes.append("The logits predict these labels no better than chance. Do the rows and labels line up?")
    for note in notes:
        warn(note)
    temperature = best_temperature(rows.clean) if has_mistakes else 1.0
    return Task(rows, seed, Summary(method, len(rows.clean), temperature, notes=tuple(notes))), has_mistakes


def fit_sets(sets: Sequence[CalibrationSet], seeds: Sequence[int], method: str, **options: Any) -> list[Calibrator]:
    """Fit one calibrator for each set and seed. A method may fit them all under one `vmap`."""
    entry, options = find_method(method), check_options(method, options)
    if entry.needs_features and any(rows.clean.features is None for rows in sets):
        raise InputError(f"{method} needs features; {DEFAULT_METHOD} can work from the logits alone")
    if not entry.takes_augmented and any(rows.copies for rows in sets):
        able = " and ".join(name for name, other in METHODS.items() if other.takes_augmented)
        warn(f"{method} ignores augmented rows; {able} use them")
        sets = [CalibrationSet(rows.clean) for rows in sets]
    # A user's own JAX settings must not change the result.
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        prepared = [
            _prepare(rows, method, check_whole_number(seed, "seed", 0, MAX_SEED))
            for rows, seed in zip(sets, seeds, strict=True)
        ]
        learnt = iter(entry.load()([task for task, has_mistakes in prepared if has_mistakes], **options))
        calibrators = []
        for task, has_mistakes in prepared:
            scaler, summary = next(learnt) if has_mistakes else task.fitted(one_temperature(1))
            clean = task.rows.clean
            calibrators.append(
                Calibrator(jax.device_put(scaler), summary, clean.num_classes, clean.feature_width, clean.class_names)
            )
    return calibrators


def fit(
    logits: Any = None,
    labels: Any = None,
    features: Any = None,
    *,
    method: str = DEFAULT_METHOD,
    seed: int = 0,
    probabilities: Any = None,
    augmented_logits: Any = None,
    augmented_probabilities: Any = None,
    augmented_features: Any = None,
    class_names: Any = None,
    ignore_label: Any = IGNORE_LABEL,
    **options: Any,
) -> Calibrator:
    """Fit a calibrator on rows that the classifier was not trained on.

    Args:
        logits: `(..., classes)`, or one column for a binary task.
        labels: class indices, one-hot rows, or names when `class_names` gives their order.
        features: `(..., width)`, usually the input of the classifier's last layer.
        method: `adats`, `adats-fused`, `adats-paper`, `temperature` or `temperature-ece`.
        seed: the same rows and seed give the same calibrator.
        probabilities: in place of `logits`.
        augmented_logits: the logits of perturbed copies of the same rows, with an optional first axis of copies.
        augmented_probabilities: in place of `augmented_logits`.
        augmented_features: the features of those copies.
        class_names: the classes, in column order.
        ignore_label: rows with this label are left out.
        **options: `epochs`, `learning_rate` and `batch_size` for `adats-paper`; `bins` for `temperature-ece`.

    Raises:
        InputError: a `ValueError` that names what is wrong with the input.
    """
    rows = check_calibration_set(
        logits,
        labels,
        features=features,
        probabilities=probabilities,
        augmented_logits=augmented_logits,
        augmented_probabilities=augmented_probabilities,
        augmented_features=augmented_features,
        class_names=class_names,
        ignore_label=ignore_label,
    )
    return fit_sets([rows], [seed], method, **options)[0]


def fit_seeds(
    logits: Any = None, labels: Any = None, *, seeds: Sequence[int], method: str = DEFAULT_METHOD, **arguments: Any
) -> list[Calibrator]:
    """`fit` once for each seed, with the same other arguments. `adats-paper` fits them under one `vmap`."""
    options = {name: arguments.pop(name) for name in find_method(method).options if name in arguments}
    rows = check_calibration_set(logits, labels, **arguments)
    return fit_sets([rows] * len(seeds), seeds, method, **options)

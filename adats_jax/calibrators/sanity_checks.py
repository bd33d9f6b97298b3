"""Sanity checks on rows that are well formed, but may not be what the user meant. They are the same for any method."""

import numpy as np

from adats_jax.calibrators.best_temperature import SAMPLE_VALUES, top_two_margins
from adats_jax.errors import InputError
from adats_jax.inputs.independence import input_codes, is_coarse, is_common
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import MASKED_GAP
from adats_jax.numerics.effective_size import effective_size
from adats_jax.numerics.softmax import at_labels, softmax, tempered_softmax

_FEW_EFFECTIVE_ROWS = 100  # Below this, 99% sets hold every class, and `accept` can promise little.


def _evenly_spaced(outputs: ClassifierOutputs, rows: int) -> ClassifierOutputs:
    rows = max(64, min(rows, SAMPLE_VALUES // outputs.logits[0].size))
    return outputs.take(slice(None, None, max(1, len(outputs) // rows)))


def refuse_huge_scores(outputs: ClassifierOutputs, gaps: np.ndarray) -> None:
    """A gap of 1e8 between logits means a mask, so scores of that size cannot be told from masks."""
    margins = top_two_margins(outputs.logits)
    is_huge = np.isfinite(margins) & (margins > MASKED_GAP)
    is_nearly = (margins > MASKED_GAP / 10) & (margins <= MASKED_GAP)
    if (is_huge.any() and is_nearly.any()) or (is_huge.mean() > 0.5 and np.isinf(gaps).any()):
        raise InputError(
            f"the logits are about {np.median(margins):.0e} apart, and a gap over {MASKED_GAP:.0e} is read as a "
            "masked class; divide them by a constant, which changes no calibrated probability"
        )
    if np.isinf(gaps).all():
        raise InputError("every row gives its label a probability of 0; do the rows and labels line up?")


def _beats_chance(outputs: ClassifierOutputs) -> bool:
    """Whether the labels agree with the logits by three standard errors more than shuffled labels would."""
    sample = _evenly_spaced(outputs, 2048)
    if not sample.multilabel:
        frequency = np.bincount(sample.labels, minlength=sample.num_classes) / len(sample)
        predicted = sample.logits.argmax(axis=1)
        accuracy, chance = np.mean(predicted == sample.labels), frequency[predicted].mean()
        if accuracy > chance + 3 * np.sqrt(chance * (1 - chance) / len(sample)):
            return True
    # A classifier that always predicts the common class can still rank the rare one well.
    probabilities = softmax(sample.logits)
    agreement = at_labels(probabilities - probabilities.mean(axis=0), sample.labels)
    return bool(agreement.mean() > 3 * agreement.std() / np.sqrt(agreement.size))


def label_notes(rows: CalibrationSet, impossible: int, has_mistakes: bool) -> list[str]:
    """`impossible` counts the labels whose logit is -inf."""
    notes = []
    if impossible and not rows.schema.from_probabilities:
        notes.append(f"{impossible:,} labels have a logit of -inf, so -inf is given a floor and masks no class.")
    if not has_mistakes:
        notes.append(
            "Every calibration row is correct, so there are no mistakes to learn from and the temperature stays 1. "
            "Use more rows, and rows that the classifier was not trained on."
        )
    elif not _beats_chance(rows.clean):
        notes.append("The logits predict these labels no better than chance. Do the rows and labels line up?")
    return notes


def independence_notes(sample: ClassifierOutputs) -> list[str]:
    """Notes on how repeated and grouped rows were counted. The groups of `sample` are its independent units."""
    assert sample.groups is not None
    notes, inputs, size = [], input_codes(sample), effective_size(sample.row_weights, sample.groups)
    is_repeat = is_common(inputs) & ~is_common(sample.groups)
    if is_repeat.any() and not is_coarse(sample, inputs):
        notes.append(
            f"{is_repeat.mean():.0%} of the rows are repeats of a few common inputs. They count as "
            "independent, as if new rows will have them as often; if they are stray copies, remove them."
        )
    if size < min(_FEW_EFFECTIVE_ROWS, len(sample) / 2):
        notes.append(f"Given their groups, copies and weights, the rows are worth only {size:.0f} independent ones.")
    return notes


def class_bias_notes(outputs: ClassifierOutputs, temperature: np.ndarray) -> list[str]:
    """A note if one class gets far too much or too little probability, as after training with class weights."""
    sample = _evenly_spaced(outputs, 16_384)
    probabilities, weights = tempered_softmax(temperature, sample.logits), sample.row_weights
    hot = sample.labels[..., None] == np.arange(probabilities.shape[-1])
    given, real = (np.average(values, axis=0, weights=weights) for values in (probabilities, hot))
    given, real = (given[:, 1], real[:, 1]) if sample.multilabel else (given, real)
    larger = np.maximum(given, real)
    # The gap must be over five standard errors, and over 30% of the share.
    excess = np.minimum(
        np.abs(given - real) / (5 * np.sqrt((larger + 1e-9) / effective_size(weights, sample.groups))),
        np.abs(given - real) / (0.3 * larger + 1e-9),
    )
    if excess[worst := int(np.argmax(excess))] < 1:
        return []
    name = worst if outputs.class_names is None else outputs.class_names[worst]
    return [
        f"One temperature gives class {name} a mean probability of {given[worst]:.3f}, but its share of the rows is "
        f"{real[worst]:.3f}. A method that keeps the predicted class cannot fully mend that; adats-fused can."
    ]

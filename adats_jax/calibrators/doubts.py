"""What can be wrong with rows that pass their checks. Every method gets the same refusals and notes."""

import numpy as np

from adats_jax.calibrators.best_temperature import top_two_margins
from adats_jax.errors import InputError
from adats_jax.limits import MASKED_GAP
from adats_jax.outputs.record import ClassifierOutputs
from adats_jax.outputs.softmax import at_labels, centre, scale, softmax

_SAMPLE_VALUES = 2**22


def _spaced(outputs: ClassifierOutputs, rows: int) -> ClassifierOutputs:
    rows = max(64, min(rows, _SAMPLE_VALUES // outputs.logits[0].size))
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


def beats_chance(outputs: ClassifierOutputs) -> bool:
    """Whether the labels agree with the logits by three standard errors more than shuffled labels would."""
    sample = _spaced(outputs, 2048)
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


def favoured_class(outputs: ClassifierOutputs, temperature: np.ndarray) -> list[str]:
    """A note if one class gets far too much or too little probability, as after training with class weights."""
    sample = _spaced(outputs, 16_384)
    probabilities, weights = softmax(scale(centre(sample.logits), temperature)), sample.row_weights
    hot = sample.labels[..., None] == np.arange(probabilities.shape[-1])
    given, real = (np.average(values, axis=0, weights=weights) for values in (probabilities, hot))
    given, real = (given[:, 1], real[:, 1]) if sample.multilabel else (given, real)
    larger = np.maximum(given, real)
    excess = np.minimum(
        np.abs(given - real) / (5 * np.sqrt((larger + 1e-9) / len(sample))),
        np.abs(given - real) / (0.3 * larger + 1e-9),
    )
    if excess[worst := int(np.argmax(excess))] < 1:
        return []
    name = worst if outputs.class_names is None else outputs.class_names[worst]
    return [
        f"One temperature gives class {name} a mean probability of {given[worst]:.3f}, but its share of the rows is "
        f"{real[worst]:.3f}. A method that keeps the predicted class cannot fully mend that; adats-fused can."
    ]

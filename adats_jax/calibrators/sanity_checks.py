"""Sanity checks on rows that are well formed, but may not be what the user meant. They are the same for any method."""

import numpy as np

from adats_jax.calibrators.best_temperature import SAMPLE_VALUES, top_two_margins
from adats_jax.errors import InputError
from adats_jax.inputs.dependence.independence import input_codes, is_coarse, is_common
from adats_jax.inputs.meaning.positive import NO_POSITIVE
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import MASKED_GAP, NAMED_FINDINGS
from adats_jax.names import listing
from adats_jax.numerics.softmax import centre, log_softmax
from adats_jax.statistics.bias import class_outcomes
from adats_jax.statistics.effective_size import effective_size
from adats_jax.statistics.rank_test import mean_auroc

_FEW_EFFECTIVE_ROWS = 100  # Below this, 99% sets hold every class, and `accept` can promise little.
_USEFUL_AUROC = 0.75  # Between what textbooks call poor and good. Rows that cannot rule this out raise no doubt.
_RANKED_ROWS = 2**17  # Enough for a hundred positives at a rate of 0.1%, and quick to sort.
_RANKED_CLASSES = 64
_OUTLYING_GAP = 100  # Times the usual margin between logits. One such row weighs as much as hundreds of mistakes.


def _evenly_spaced(outputs: ClassifierOutputs, rows: int) -> ClassifierOutputs:
    rows = max(64, min(rows, SAMPLE_VALUES // outputs.logits[0].size))
    return outputs.take(slice(None, None, max(1, len(outputs) // rows)))


def refuse_huge_scores(outputs: ClassifierOutputs, gaps: np.ndarray) -> None:
    """Refuse logits that are too far apart to be told from masks, since a gap of 1e8 is read as a masked class."""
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


def _mean_auroc(sample: ClassifierOutputs) -> tuple[float, float]:
    """The mean AUROC of each class against the rest, and its standard error if the labels were shuffled."""
    _, scores, outcomes = class_outcomes(np.asarray(log_softmax(centre(sample.logits))), sample.known_labels)
    commonest = np.argsort(-(outcomes > 0).sum(axis=0))[:_RANKED_CLASSES]
    return mean_auroc(((scores[:, column], outcomes[:, column]) for column in commonest), np.ones(len(sample)))


def _is_like_chance(outputs: ClassifierOutputs) -> bool:
    """Whether the logits are within three standard errors of shuffled ones, with rows enough to have shown more."""
    if not outputs.multilabel:
        sample = _evenly_spaced(outputs, 2048)
        frequency = np.bincount(sample.labels, minlength=sample.num_classes) / len(sample)
        predicted = sample.logits.argmax(axis=1)
        accuracy = np.mean(predicted == sample.labels)
        chance = frequency[predicted].mean()
        if accuracy > chance + 3 * np.sqrt(chance * (1 - chance) / len(sample)):
            return False
    # A classifier that always predicts the common class can still rank the rare one well.
    auroc, error = _mean_auroc(_evenly_spaced(outputs, _RANKED_ROWS))
    return auroc < min(0.5 + 3 * error, _USEFUL_AUROC - 2 * error)


def outlier_notes(outputs: ClassifierOutputs, gaps: np.ndarray) -> list[str]:
    """A note if a few rows are so wrong that they decide the fit. `gaps` are from `label_gaps`."""
    worst = gaps.max(where=np.isfinite(gaps), initial=0)
    margins = top_two_margins(_evenly_spaced(outputs, 2048).logits)
    if worst < _OUTLYING_GAP * max(1, np.quantile(margins.clip(max=MASKED_GAP), 0.9)):
        return []
    return [
        f"One label's logit is {worst:.4g} below its row's largest, far beyond the usual logits, so a few such rows "
        "decide the temperature. If that stands for a missing value, give -inf, or leave the row out."
    ]


def label_notes(rows: CalibrationSet, impossible: int, has_mistakes: bool, filler: np.ndarray | None) -> list[str]:
    """Notes on how the labels and the logits agree. `impossible` counts the labels whose logit is -inf."""
    notes = []
    if filler is not None:
        notes.append(f"Some logits are exactly {filler:g}, which is taken as a filler for -inf: a class ruled out.")
    if impossible and not rows.schema.from_probabilities:
        notes.append(
            f"{impossible:,} labels have a logit of -inf, so the classifier ruled out their true class. -inf is "
            "therefore given a floor: such classes get a small probability, and not 0."
        )
    if notes:
        notes = [" ".join([*notes, "If only the top few log-probabilities are known, from_top_logprobs does better."])]
    if not has_mistakes:
        notes.append(
            "Every calibration row is correct, so there are no mistakes to learn from and the temperature stays 1. "
            "Use more rows, and rows that the classifier was not trained on."
        )
    elif _is_like_chance(rows.clean):
        notes.append("The logits predict these labels no better than chance. Do the rows and labels line up?")
    return notes


def independence_notes(sample: ClassifierOutputs) -> list[str]:
    """Notes on how repeated and grouped rows were counted. The groups of `sample` are its independent units."""
    assert sample.groups is not None
    notes = []
    inputs = input_codes(sample)
    size = effective_size(sample.row_weights, sample.groups)
    is_repeat = is_common(inputs) & ~is_common(sample.groups)
    if is_repeat.any() and not is_coarse(sample, inputs):
        notes.append(
            f"{is_repeat.mean():.0%} of the rows are repeats of a few common inputs. They count as "
            "independent, as if new rows will have them as often; if they are duplicates, remove them."
        )
    if size < min(_FEW_EFFECTIVE_ROWS, len(sample) / 2):
        notes.append(
            f"Given their groups, duplicates and weights, the rows are worth only {size:.0f} independent ones, so the "
            "fit is uncertain. Add rows from more groups if you can."
        )
    return notes


def reading_notes(rows: CalibrationSet) -> list[str]:
    """Notes on which class is positive, and on the features that are left out."""
    schema = rows.schema
    notes = []
    if schema.lacks_positive:
        notes.append(NO_POSITIVE)
    elif schema.positive is not None:
        notes.append(f"The positive class is {str(schema.positive_label)[:40]}.")
    if rows.ignored_columns:
        names = [schema.feature_names[one] if schema.feature_names else f"column {one}" for one in rows.ignored_columns]
        notes.append(
            f"It ignores features that seem only to number or date the rows: {listing(names[:NAMED_FINDINGS])}. "
            "If the rows were merely sorted by a real feature, shuffle them."
        )
    return notes

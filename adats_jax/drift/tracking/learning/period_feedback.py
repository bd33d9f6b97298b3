"""What one period's labels give the learner: examples to fit, and feedback on the answers that were served."""

from typing import NamedTuple

import jax
import numpy as np

from adats_jax.calibrators.serving.corrections import Mixture, floored
from adats_jax.drift.experts import Examples
from adats_jax.drift.tracking.history.period_summary import coverage_of
from adats_jax.drift.tracking.learning.label_weights import LabelWeights, learning_weights
from adats_jax.drift.tracking.learning.learner import Feedback, Learner
from adats_jax.drift.tracking.storage.period_rows import PeriodRows
from adats_jax.drift.tracking.storage.store import Store
from adats_jax.numerics.softmax import log_softmax, softmax
from adats_jax.runtime.records import float32
from adats_jax.statistics.selection_bias import WELL_REPRESENTED, LabelSample


class _ServedExamples(NamedTuple):
    """Examples, with the two fields of `Feedback` that have an entry for each."""

    examples: Examples
    log_likelihoods: np.ndarray
    staleness: np.ndarray


class _NeededOffsets(NamedTuple):
    """Each has an entry for the prediction sets, and then one for each class's flags."""

    offsets: np.ndarray
    label_counts: np.ndarray  # How many labels each offset rests on.


def _log_likelihoods(mixture: Mixture, frozen_logs: np.ndarray, rows: Examples) -> np.ndarray:
    """The log-likelihood of each example under each member of the mixture. `frozen_logs` are not floored."""
    experts = log_softmax(mixture.expert_logits(frozen_logs, rows.covariates))
    members = np.concatenate([frozen_logs[:, None], experts], axis=1)
    return np.einsum("rmc,rc->rm", members, rows.targets)


def _served_examples(store: Store, learner: Learner, rows: PeriodRows, weights: np.ndarray) -> _ServedExamples:
    """The rows that have a weight, each scored by the mixture that served it."""
    pieces = []
    for number in np.unique(rows.batch[weights > 0]).tolist():
        batch = store.batch(number)
        serving = store.serving(batch.serving)
        chosen = (rows.batch == number) & (weights > 0)
        positions = rows.position[chosen]
        logs = float32(batch.arrays["frozen_logs"][positions])
        labels = rows.labels[chosen, None]
        one_hot = labels == np.arange(logs.shape[1])
        examples = Examples(
            logs=np.asarray(floored(logs)),
            covariates=float32(batch.arrays["covariates"][positions]),
            targets=float32(np.where(labels < 0, softmax(logs), one_hot)),  # A row with no label is an anchor.
            weights=weights[chosen],
        )
        log_likelihoods = _log_likelihoods(learner.served_mixture(serving), logs, examples)
        pieces.append(_ServedExamples(examples, log_likelihoods, np.full(len(logs), serving["staleness"])))
    return jax.tree.map(lambda *parts: np.concatenate(parts), *pieces)


def _needed_offsets(store: Store, targets: np.ndarray, rows: PeriodRows, sample: LabelSample) -> _NeededOffsets:
    """The offsets that would have met the targets: each is the one that was served, plus the shortfall."""
    target_coverage = targets[0]
    target_recall = targets[1]  # It is the same for every class.
    classes = len(targets) - 1
    labels = rows.labels[rows.is_labelled]
    numbers, served_by = np.unique(rows.serving[rows.is_labelled], return_inverse=True)
    servings = [store.serving(number) for number in numbers.tolist()]
    offsets = np.stack([serving["offsets"] for serving in servings])
    for_sets = sample.mean(offsets[served_by, 0]) + target_coverage - coverage_of(rows, sample).mean

    thresholds = np.stack([serving["flag_thresholds"] for serving in servings])[served_by, labels]
    log_thresholds = np.log(np.maximum(thresholds, 1e-38)).astype(np.float16)  # Rounded as the stored logs are.
    was_flagged = -rows.served.nll >= log_thresholds
    needed = offsets[served_by, 1 + labels] + target_recall - was_flagged
    # Labels of the highest scores alone would say that every row of a class is flagged.
    is_usable = ~np.isnan(thresholds) & (sample.represented >= WELL_REPRESENTED)
    weights = sample.sampling_weights * is_usable
    for_flags = np.bincount(labels, weights * needed, classes) / np.bincount(labels, weights, classes).clip(1e-12)
    return _NeededOffsets(
        offsets=np.append(for_sets, for_flags),
        label_counts=np.append((sample.sampling_weights > 0).sum(), np.bincount(labels, weights > 0, classes)),
    )


def examples_and_feedback(
    store: Store, learner: Learner, rows: PeriodRows, weights: LabelWeights
) -> tuple[Examples, Feedback]:
    """The arguments of `Learner.update` for one period."""
    design_effect = weights.sample.design_effect(rows.residuals)  # Labels of one group count for less.
    served = _served_examples(store, learner, rows, learning_weights(rows, weights) / design_effect)
    needed = _needed_offsets(store, learner.targets, rows, weights.sample)
    feedback = Feedback(
        log_likelihoods=served.log_likelihoods,
        staleness=served.staleness,
        needed_offsets=needed.offsets,
        counts=needed.label_counts / design_effect,
    )
    return served.examples, feedback

"""The evidence that labels give against the way in which they were matched with the scores.

Names and arguments say which class is which. The tests here never choose another reading: they can only refute that
one. Both ignore the scale of the scores, so a classifier that is badly calibrated passes them.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.numerics.softmax import at_labels, centre, log_softmax
from adats_jax.numerics.softmax_regression import LOWEST_LOG
from adats_jax.statistics.effective_size import design_effect, effective_weights
from adats_jax.statistics.rank_test import mean_auroc

_MAX_VALUES = 2**21  # The tests read a sample of this many scores at most,
_MAX_ROWS = 2**13  # and of this many rows.
_ROWS_TO_SEARCH = 2**18  # The rows of rare classes are looked for among so many.
_ROWS_OF_A_CLASS = 16  # If there is no room for so many of each, the sample keeps to the commonest classes,
_FEWEST_CLASSES = 8  # but has at least these.
_MAX_LABELS = 256  # Only the commonest are matched. An order that is wrong shows in those too.
_FAR_BETTER = 0.6  # The AUROC with which another matching must beat the one that was read.
_STANDARD_ERRORS = 5.0  # Chance goes so far once in three million.
_STANDARD_ERRORS_IF_OPEN = 1.5  # For a rival that the names allow just as well. Five rows can reach it.
_MUCH_LIKELIER = 5.0  # In nats. Such a rival must also make the labels 150 times as likely.
_USUAL_MARGIN = 8.0  # Between the top two logits of a classifier that is right to be sure of itself.
_LUCK = 14.0  # In nats: one in a million.


class Mismatch(NamedTuple):
    columns: dict[int, int]  # For each label that is misplaced, the column that it fits.
    auroc: float  # With which that column, less the label's own, picks out the label's rows.


def sample_by_class(labels: np.ndarray, classes: int) -> np.ndarray:
    """The indices of the rows that the tests read. Classes get about equal shares, so a rare one stays."""
    most = max(64, min(_MAX_ROWS, _MAX_VALUES // classes))
    if len(labels) <= most:
        return np.arange(len(labels))
    # A random choice, because a stride might keep step with labels that take turns.
    rows = np.random.default_rng(0).choice(len(labels), min(len(labels), _ROWS_TO_SEARCH), replace=False)
    if labels.ndim == 1:
        counts = np.bincount(labels[rows])
        commonest = np.argsort(-counts, kind="stable")[: max(_FEWEST_CLASSES, most // _ROWS_OF_A_CLASS)]
        rows = rows[np.isin(labels[rows], commonest)]
        rows = rows[np.argsort(np.arange(len(rows)) * counts[labels[rows]], kind="stable")]
    return np.sort(rows[:most])


def _class_scores(outputs: ClassifierOutputs) -> np.ndarray:
    """Each class's log-probability, standardised, so that neither a temperature nor a class bias matters."""
    logs = np.maximum(log_softmax(centre(outputs.logits)), LOWEST_LOG)
    logs -= logs.mean(axis=-1, keepdims=True)
    if outputs.multilabel:
        logs = logs[..., 1]
    return (logs - logs.mean(axis=0)) / (logs.std(axis=0) + 1e-9)


def _outcomes(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """For each row and each of the `classes`: 1 if the row is of it, 0 if not, and -1 if that is not known."""
    return labels[:, classes] if labels.ndim == 2 else (labels[:, None] == classes).astype(np.int8)


def _best_columns(scores: np.ndarray, labels: np.ndarray) -> dict[int, int]:
    """The labels that the best matching of all would give another column."""
    counts = (labels == 1).sum(axis=0) if labels.ndim == 2 else np.bincount(labels)
    classes = np.argsort(-counts, kind="stable")[: min(_MAX_LABELS, np.count_nonzero(counts))]
    if len(classes) < 2:
        return {}
    means = (_outcomes(labels, classes) == 1).T.astype(scores.dtype) @ scores / counts[classes, None]
    means -= means.mean(axis=0)
    columns = means.argmax(axis=1)
    if (columns != classes).any():  # SciPy's optimisers take long to import, and a sound classifier needs none.
        from scipy.optimize import linear_sum_assignment

        _, columns = linear_sum_assignment(means, maximize=True)
    is_moved = columns != classes
    return dict(zip(classes[is_moved].tolist(), columns[is_moved].tolist(), strict=True))


def _advantage(columns: dict[int, int], scores: np.ndarray, outputs: ClassifierOutputs) -> tuple[float, float]:
    """The AUROC of `Mismatch`, and by how many standard errors it is above one half."""
    outcomes = _outcomes(outputs.labels, np.array(list(columns)))
    if not outputs.multilabel:  # Rows whose label stays where it is say nothing about either matching.
        outcomes[~outcomes.any(axis=1)] = -1
    contrasts = scores[:, list(columns.values())] - scores[:, list(columns)]
    auroc, error = mean_auroc(zip(contrasts.T, outcomes.T, strict=True), outputs.row_weights)
    variance = 2 * error**2  # Two classes that have changed places give the same evidence twice.
    if outputs.groups is not None:
        variance *= design_effect(outcomes == 1, outputs.row_weights, outputs.groups)
    return auroc, (auroc - 0.5) / np.sqrt(variance)


def _is_likelier(columns: dict[int, int], outputs: ClassifierOutputs) -> bool:
    """Whether the classifier's own probabilities make the labels much likelier in these columns."""
    logs = np.maximum(log_softmax(centre(outputs.logits)), LOWEST_LOG)
    moved = np.array([columns.get(label, label) for label in range(outputs.num_classes)])[outputs.labels]
    gains = at_labels(logs, moved) - at_labels(logs, outputs.labels)
    return bool(effective_weights(outputs.row_weights) @ gains > _MUCH_LIKELIER)


def find_mismatch(outputs: ClassifierOutputs, rival: dict[int, int] | None = None) -> Mismatch | None:
    """Another matching of labels and columns, if one fits far better. A `rival` need only fit clearly better."""
    scores = _class_scores(outputs)
    if rival and _is_likelier(rival, outputs):
        auroc, errors = _advantage(rival, scores, outputs)
        if errors > _STANDARD_ERRORS_IF_OPEN:
            return Mismatch(rival, auroc)

    # Among many matchings, some fit a few rows by luck. So one half of the rows proposes, and the other half judges.
    proposing = np.random.default_rng(0).random(len(outputs)) < 0.5
    judging = ~proposing
    if outputs.num_classes == 2:
        proposing = judging = np.ones(len(outputs), bool)
    columns = _best_columns(scores[proposing], outputs.labels[proposing])
    if len(columns) < 2 or not judging.any():  # One class that is taken for another is a weakness, and no mismatch.
        return None
    auroc, errors = _advantage(columns, scores[judging], outputs.take(judging))
    return Mismatch(columns, auroc) if auroc > _FAR_BETTER and errors > _STANDARD_ERRORS else None


def _margins(outputs: ClassifierOutputs, predicted: np.ndarray | None) -> np.ndarray | None:
    """How far each row is from getting another prediction. None unless every label is the prediction."""
    labels = outputs.labels
    all_agree = np.array_equal(labels, outputs.logits.argmax(axis=1) if predicted is None else predicted)
    if not all_agree and outputs.num_classes > 2:
        return None
    logs = np.maximum(centre(outputs.logits.astype(np.float64)), LOWEST_LOG)
    if all_agree:
        return -np.partition(logs, -2, axis=1)[:, -2]
    # A binary classifier may predict with any threshold. But a few different scores are soon separated by chance.
    log_odds = logs[:, 1] - logs[:, 0]
    below = log_odds[labels == 0].max()
    above = log_odds[labels == 1].min()
    return np.abs(np.unique(log_odds) - (below + above) / 2) if below < above else None


def are_predictions(outputs: ClassifierOutputs, predicted: np.ndarray | None = None) -> bool:
    """Whether the labels follow the classifier through more close calls than any luck would explain.

    A classifier may be right in every row, but then it has few close calls. `predicted` are its own classes, if those
    are not the largest logits.
    """
    if outputs.multilabel:
        outputs = outputs.as_cells()
    if not np.ptp(outputs.labels) or (margins := _margins(outputs, predicted)) is None:
        return False
    # It gets the benefit of the doubt: its margins may be small only because it is underconfident.
    sharpened = margins * max(1, _USUAL_MARGIN / max(np.median(margins), 1e-9))
    return bool(np.logaddexp(0, -sharpened).sum() > _LUCK)

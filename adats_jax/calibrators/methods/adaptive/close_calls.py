"""The class changes only on evidence.

Much of a stack's gain is among the unlikely classes, and what it learns there can turn over a close call at the top for
no reason. So where its favourite leads the classifier's by less than a margin, the two swap probabilities.
Two classes have no margin: they have no unlikely classes, and a risk score must pass smoothly through one half.
"""

from typing import NamedTuple

import numpy as np

from adats_jax.numerics.softmax import MASKED, Logits, PerRow, largest
from adats_jax.runtime.records import NumpyOrJax, float32, namespace

_MARGINS = (0.0, 0.25, 0.5)  # In log-odds.
_LARGEST_MARGIN = 1.0  # So large a lead is evidence in itself.
_LEAST_Z_SCORE = 0.5  # Of wins over losses. It was chosen on the development data.


class Calls(NamedTuple):
    """For each row, the class that each side puts first."""

    original: PerRow  # The classifier's. If it has a tie, the one of those that the stack prefers.
    proposed: PerRow  # The stack's.
    lead: PerRow  # The log-odds of the stack's class to the classifier's, under the stack. It is 0 if they agree.


def _is_class(indices: PerRow, like: Logits) -> Logits:
    return (indices[:, None] == np.arange(like.shape[-1], dtype=np.int32)).astype("float32")


def find_calls(logs: Logits, correction: Logits) -> Calls:
    posterior = logs + correction
    among_the_top = namespace(logs).where(logs >= largest(logs), posterior, MASKED)
    lead = (largest(posterior) - largest(among_the_top))[:, 0]
    return Calls(among_the_top.argmax(axis=-1), posterior.argmax(axis=-1), lead)


def with_close_calls_undone(margin: NumpyOrJax, logs: Logits, correction: Logits) -> Logits:
    """The correction that puts the classifier's class back on top, wherever the stack's lead is under the `margin`."""
    calls = find_calls(logs, correction)
    undone_lead = calls.lead * (calls.lead < margin)
    return correction + undone_lead[:, None] * (_is_class(calls.original, logs) - _is_class(calls.proposed, logs))


def fit_margin(calls: Calls, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The least margin past which changes of class win clearly more rows than they lose. `calls` are out of fold."""
    outcomes = weights * (float32(labels == calls.proposed) - float32(labels == calls.original))

    def changes_win(margin: float) -> bool:
        changed = outcomes[calls.lead >= margin]
        return bool(changed.sum() > _LEAST_Z_SCORE * np.sqrt(np.square(changed).sum()))

    return float32(min(filter(changes_win, _MARGINS), default=_LARGEST_MARGIN))

"""From what has been learnt to the calibrator that serves the next rows, and its file."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.serving.corrections import Mixture
from adats_jax.drift.tracking.learning.learner import SERVED_FIELDS
from adats_jax.drift.tracking.learning.replay import Replay
from adats_jax.drift.tracking.models import Model
from adats_jax.drift.tracking.storage.period_rows import unit_codes
from adats_jax.drift.tracking.storage.store import Arrays, Store, Targets, joined
from adats_jax.limits import LABELS_TO_CERTIFY
from adats_jax.runtime.records import float32
from adats_jax.statistics.selection_bias import WELL_REPRESENTED

CURRENT_FILE = "current.adats"
_MAX_RECENT_ROWS = 4096
_MAX_RECENT_VALUES = 2**16
_MIN_RECENT_ROWS = 256  # They place a set's threshold to about a point.


class Current(NamedTuple):
    """The calibrator that serves now."""

    serving: int
    calibrator: Calibrator
    model: Model  # The one that it builds on.


class Serving(NamedTuple):
    """A calibrator to publish, in the parts that the store keeps."""

    account: str
    mixture: Mixture
    arrays: Arrays
    tables: Arrays


def _recent_probabilities(store: Store, model: int, mixture: Mixture, with_frozen: bool) -> np.ndarray | None:
    """A stack of what `mixture`, and perhaps the frozen calibrator, give for a sample of the model's newest rows."""
    classes = mixture.coefficients.shape[-1]
    log_pieces = []
    covariate_pieces = []
    wanted = int(np.clip(_MAX_RECENT_VALUES // classes, _MIN_RECENT_ROWS // 4, _MAX_RECENT_ROWS))
    for period in reversed(store.kept_periods()):
        stride = store.rows_in(period, model) // wanted + 1
        for number in store.batches_of(period, model):
            arrays = store.batch(number).arrays
            log_pieces.append(float32(arrays["frozen_logs"][::stride]))
            covariate_pieces.append(float32(arrays["covariates"][::stride]))
        if sum(map(len, log_pieces)) >= min(_MIN_RECENT_ROWS, wanted / 4):
            break
    if not log_pieces:
        return None
    logs = np.concatenate(log_pieces)
    probabilities = [mixture.on_host(logs, np.concatenate(covariate_pieces))]
    if with_frozen:
        probabilities.append(np.exp(logs))
    return np.stack(probabilities)


def _recent_answers(store: Store) -> Arrays | None:
    """The stored answers of the newest periods, until there are enough labels to set the thresholds of `accept`."""
    answers = None
    for period in reversed(store.periods_in("answers")):
        own = store.get("answers", period) or {}
        answers = own if answers is None else joined(answers, own)
        if len(answers["correct"]) >= LABELS_TO_CERTIFY:
            break
    if not answers:
        return None
    return answers | {"units": unit_codes(answers["groups"])}


def next_serving(store: Store, replay: Replay, kept: Arrays | None = None) -> Serving:
    """The calibrator for the period after the newest.

    Given the arrays of a serving to be `kept`, only its thresholds are new.
    """
    number, frozen, learner = replay.model
    learnt = learner.prior
    staleness = 1
    recent = None
    mixture = learner.mixture(learnt)
    account = "Tracked, with no labels yet."
    checkpoint = max(store.periods_in("checkpoints"), default=None)
    if checkpoint is not None:
        newest = max(store.beginnings(), default=checkpoint)
        learnt = replay.forecast(checkpoint, newest, beyond=1)
        staleness += store.periods_between(checkpoint, newest)
        mixture = learner.mixture(learnt) if kept is None else learner.served_mixture(kept)
        # Labels of the highest scores alone can raise those, and say nothing of the positives among the rest.
        summary = store.finding(checkpoint, "summary") or {}
        is_partial = summary.get("represented", 1) < WELL_REPRESENTED
        recent = _recent_probabilities(store, number, mixture, is_partial)
        account = f"Tracked with late labels; the original fit has {mixture.weights[0]:.0%} of the weight."
    tables, flag_thresholds = frozen.tables(recent, _recent_answers(store), learnt.offsets, *replay.targets)
    arrays = {name: getattr(mixture, name) for name in SERVED_FIELDS}
    arrays |= {"staleness": np.array(staleness), "offsets": learnt.offsets, "flag_thresholds": flag_thresholds}
    return Serving(account, mixture, arrays, tables)


def publish(store: Store, replay: Replay, kept: Arrays | None = None) -> None:
    """Store the calibrator for the next rows. `kept` is as for `next_serving`."""
    serving = next_serving(store, replay, kept)
    store.add_serving(serving.account, serving.arrays, serving.tables)


def published(store: Store, model: Model, targets: Targets) -> Calibrator:
    """Rebuild the calibrator that `publish` stored last."""
    account, tables = store.newest_thresholds()
    mixture = model.learner.served_mixture(store.serving(store.newest_serving()))
    return model.frozen.extended(mixture, tables, targets.coverage, targets.recall, account)


def staged_file(folder: Path, serving: int) -> Path:
    """Where a serving's calibrator is written before it becomes the current one.

    It is written before the commit, so that a full disk undoes both. After the commit only a rename is left.
    """
    return folder / f".staged-{serving}.adats"


def promote(folder: Path, serving: int) -> None:
    """Rename a committed serving's staged file to the current one.

    Earlier staged files are deleted first, so that a slow job cannot put an older calibrator back.
    """
    for path in folder.glob(".staged-*.adats"):
        if int(path.stem.removeprefix(".staged-")) < serving:
            path.unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):  # Another job has seen to it.
        staged_file(folder, serving).replace(folder / CURRENT_FILE)

"""The tracker, as users hold it."""

import datetime
import os
from pathlib import Path
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.drift.tracking import opening
from adats_jax.drift.tracking.labelling import Labels
from adats_jax.drift.tracking.observing import Observed
from adats_jax.drift.tracking.storage.store import Targets, Timing
from adats_jax.errors import check_whole_number
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.ids import check_ids
from adats_jax.inputs.labels import read_labels
from adats_jax.inputs.per_row import check_propensity, refuse_stacked_batches
from adats_jax.inputs.rows import arrange_like
from adats_jax.limits import DEFAULT_COVERAGE, DEFAULT_RECALL, IGNORE_LABEL, MAX_COUNT


class Tracker:
    """Keeps a calibrator right as its data drifts, from labels that come late and for a few rows.

    Serve rows with `calibrator`, show them to `observe`, and give `label` whatever labels arrive. Each call is one
    transaction, and making it twice changes nothing. docs/tracking.md has the method, and what is promised.

    Args:
        calibrator: where it starts. It stays frozen, and the tracker learns corrections to it.
        coverage: the share of rows whose `predict_set` should hold the true class. Labels steer the sets towards it.
        path: a folder for the store and for `current.adats`. Without one, all is in memory.
        recall: the share of each class's rows that `flag` should catch. Labels steer the flags towards it.
        expire_after: rows can get labels until this many newer periods have been observed. By default they can for
            at least 180 days.
        settles_after: how many periods it takes until a label is final. Younger periods wait. Give it if labels start
            as a default and are corrected later; 0 says that they are final at once.

    Examples:
        >>> tracker = Tracker(calibrator, coverage=0.9)
        >>> served = tracker.calibrator.predict_proba(logits, features)
        >>> tracker.observe(logits, features, ids=range(1000), period="2026-03-01")
        >>> tracker.label(range(100), labels[:100])
        >>> tracker.history()[0]["labelled"]
        100
    """

    def __init__(
        self,
        calibrator: Calibrator,
        coverage: float = DEFAULT_COVERAGE,
        path: str | os.PathLike[str] | None = None,
        *,
        recall: float = DEFAULT_RECALL,
        expire_after: int | None = None,
        settles_after: int | None = None,
    ) -> None:
        folder = None if path is None else Path(path).absolute()
        self._ledger = opening.start(calibrator, Targets(coverage, recall), Timing(expire_after, settles_after), folder)

    @classmethod
    def open(
        cls, path: str | os.PathLike[str], *, expire_after: int | None = None, settles_after: int | None = None
    ) -> "Tracker":
        """Go on with a tracker that was started with a `path`, by this release or an earlier one.

        Args:
            path: its folder.
            expire_after: a new value, which counts from the next new period on.
            settles_after: a new value, which counts at once, for all periods that have not expired.

        Returns:
            The tracker. Any number of processes may have it open.

        Examples:
            >>> _ = Tracker(calibrator, path="tracked")
            >>> Tracker.open("tracked").coverage
            0.9
        """
        tracker = cls.__new__(cls)
        tracker._ledger = opening.reopen(Path(path).absolute(), Timing(expire_after, settles_after))  # noqa: SLF001
        return tracker

    @property
    def calibrator(self) -> Calibrator:
        """The calibrator for the next rows. As an argument of `jit`, it compiles once for each model."""
        return self._ledger.calibrator()

    @property
    def coverage(self) -> float:
        """The target coverage, which is its calibrator's default for `predict_set`."""
        return self._ledger.targets.coverage

    @property
    def recall(self) -> float:
        """The target recall for each class, which is its calibrator's default for `flag`."""
        return self._ledger.targets.recall

    def observe(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        ids: Values,
        period: int | str | datetime.date | Values | None = None,
        by: Values | None = None,
        groups: Values | None = None,
    ) -> None:
        """Record rows that the current `calibrator` has just served. A row that was observed before is passed over.

        Args:
            logits: as for `Calibrator.predict_proba`.
            features: as for `Calibrator.predict_proba`.
            probabilities: in place of `logits`.
            ids: a whole number, a text or bytes for each row, which no other row has in any period.
            period: a whole number or a date, for all rows or for each. By default, today.
            by: each row's segment, such as its region. `history` then has `segments`, by their names as text.
            groups: an id shared by rows that are not independent, such as those of one user.

        Examples:
            >>> tracker = Tracker(calibrator)
            >>> tracker.observe(logits, features, ids=range(1000), period=[1] * 600 + [2] * 400)
            >>> [record["rows"] for record in tracker.history()]
            [600, 400]
        """
        model = self._ledger.model()
        rows = arrange_like(model.frozen.schema, logits, probabilities, features)
        if groups is None:
            refuse_stacked_batches(rows.leading, rows.class_axis)
        checked = check_ids(ids, len(rows))
        self._ledger.observe([Observed(rows, checked, period, by, groups)] if len(rows) else [], model.number)

    def label(
        self,
        ids: Values,
        labels: Values,
        propensity: float | Values | None = None,
        *,
        ignore_label: int | str | None = IGNORE_LABEL,
        trust_labels: bool = False,
    ) -> None:
        """Learn from the true classes of observed rows. A later label for the same id corrects the earlier one.

        Args:
            ids: the ids of observed rows. Unknown ones get a warning, or an error if none is known.
            labels: class indices, one-hot rows, or names when the classes have names.
            propensity: each row's whole chance of getting a label. Give it if that chance depends on the true class.
                Rows that were chosen by their scores or by `to_label` need none.
            ignore_label: the label of a row that has none yet. None and NaN mean the same.
            trust_labels: True skips the check that refuses labels which seem to be in another order than the scores.

        Examples:
            >>> tracker = Tracker(calibrator)
            >>> tracker.observe(logits, features, ids=range(1000), period=1)
            >>> tracker.label(range(0, 1000, 5), labels[::5], propensity=0.2)
            >>> tracker.history()[0]["labelled"]
            200
        """
        checked = check_ids(ids)
        schema = self._ledger.frozen.schema
        count = len(checked.texts)
        labels = [labels] if np.isscalar(labels) else labels  # type: ignore[assignment]
        read = read_labels(labels, (count,), schema, ignore_label, "ids", may_lack=True)
        propensities = check_propensity(propensity, read.indices >= 0)
        self._ledger.label([Labels(checked, read, propensities)], trust_labels)

    def to_label(self, count: int) -> np.ndarray:
        """The rows most worth a reviewer's time: a random sample of the newest rows that favours unsure ones.

        The tracker remembers their chances, so their labels bias nothing. Until they are labelled, asking again gives
        the same rows.

        Args:
            count: how many.

        Returns:
            Their ids. There are fewer only if too few rows lack a label.

        Examples:
            >>> tracker = Tracker(calibrator)
            >>> tracker.observe(logits, features, ids=range(1000), period=1)
            >>> asked = tracker.to_label(100)
            >>> tracker.label(asked, labels[asked])
        """
        return self._ledger.to_label(check_whole_number(count, "count", 0, MAX_COUNT)).as_given()

    def switch(self, calibrator: Calibrator) -> None:
        """Start a new model, as after retraining. Observe all the rows that the old one served first.

        The history, the targets and the rows that wait for labels carry on. Labels of the old model's rows complete its
        history, and teach the new one nothing: until it has labels of its own, it answers as it was fitted.

        Args:
            calibrator: fitted on the new classifier's outputs. It has the same classes, and may have other features.

        Examples:
            >>> import adats_jax as adats
            >>> tracker = Tracker(calibrator)
            >>> tracker.observe(logits, features, ids=range(1000), period=1)
            >>> tracker.switch(adats.fit(2 * logits, labels))
            >>> tracker.observe(2 * logits, ids=range(1000, 2000), period=2)
            >>> [record["model"] for record in tracker.history()]
            [0, 1]
        """
        self._ledger.switch(calibrator)

    def remove(self, period: int | str | datetime.date) -> None:
        """Forget a period that was recorded by mistake, as if it had never come. Nothing of it stays in the folder.

        Args:
            period: one that has not expired.

        Examples:
            >>> tracker = Tracker(calibrator)
            >>> tracker.observe(logits, features, ids=range(1000), period=1)
            >>> tracker.remove(1)
            >>> tracker.history()
            []
        """
        self._ledger.remove(period)

    def history(self) -> list[dict[str, Any]]:
        """What is known of each period, given all labels so far.

        Returns:
            A dictionary for each period, earliest first. It has `period`, `rows`, `labelled`, the classifier's own
            `accuracy` with a 95% `accuracy_interval`, and the other fields of docs/tracking.md.

        Examples:
            >>> tracker = Tracker(calibrator)
            >>> tracker.observe(logits, features, ids=range(1000), period=1)
            >>> tracker.label(range(1000), labels)
            >>> bool(tracker.history()[0]["accuracy"] == (logits.argmax(axis=1) == labels).mean())
            True
        """
        return self._ledger.history()

"""A fitted calibrator, as users hold it."""

import dataclasses
import importlib
import os
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from adats_jax.calibrators.formats import adats
from adats_jax.calibrators.serving.inference import make_predictor
from adats_jax.calibrators.state import State
from adats_jax.calibrators.summary import Summary
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import Values, is_traced
from adats_jax.inputs.labels import ReadLabels, read_labels
from adats_jax.inputs.per_class import Costs
from adats_jax.inputs.rows import UncheckedRows, arrange_like
from adats_jax.limits import IGNORE_LABEL

if TYPE_CHECKING:
    from adats_jax.drift.monitoring.result import Drift

Shares = Literal["same"] | Values | Mapping[str, float] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibrator:
    """Turns a classifier's outputs into calibrated probabilities and decisions. It is made by `fit` or `load`.

    It is an immutable pytree. Pass it to `jax.jit` as an argument, and a refit needs no compiling.

    In the examples here, `logits`, `labels` and `features` are 1,000 rows from a classifier of four classes, and
    `calibrator` was fitted on others like them.

    Examples:
        >>> calibrator.method, calibrator.num_classes, calibrator.feature_width, calibrator.keeps_class
        ('adats', 4, 12, True)
    """

    state: State  # For this package alone. It is no part of the public interface.

    @property
    def summary(self) -> Summary:
        """What the fit found; print it."""
        return self.state.summary.read()

    @property
    def method(self) -> str:
        """The method that was fitted."""
        return self.state.summary.method

    @property
    def num_classes(self) -> int:
        """The number of classes, or of labels in a multi-label task."""
        return self.state.schema.num_classes

    @property
    def feature_width(self) -> int | None:
        """The number of features that it was fitted with, or None."""
        return self.state.schema.feature_width

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The classes in the order of the output's columns, if they have names."""
        return self.state.schema.class_names

    @property
    def positive(self) -> int | str | None:
        """The class that `flag` looks for by default: its name, or else its column. None if there is no such class."""
        return self.state.schema.positive_label

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the features' columns, if they came in a table."""
        return self.state.schema.feature_names

    @property
    def multilabel(self) -> bool:
        """Whether each column is a yes or no of its own."""
        return self.state.schema.multilabel

    @property
    def uses_features(self) -> bool:
        """Whether prediction needs features."""
        return self.state.model.uses_features

    @property
    def keeps_class(self) -> bool:
        """Whether the predicted class is always the classifier's own."""
        return self.state.model.keeps_class

    def __repr__(self) -> str:
        counts = self.state.summary.counts
        account = self.method
        if not is_traced(counts) and np.ndim(counts) == 1:  # Inside `jit`, or stacked with others, it has no summary.
            account = " ".join(self.summary.findings.split())
        return f"<Calibrator for {self.num_classes} classes: {account}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the `.adats` bytes and names a function of the top package, so it outlives any move."""
        return importlib.import_module("adats_jax").calibrator_from_bytes, (adats.to_bytes(self.state),)

    # skops, which MLflow saves with, runs no function that a file names. It uses these two instead.
    def __getstate__(self) -> bytes:
        return adats.to_bytes(self.state)

    def __setstate__(self, content: bytes) -> None:
        object.__setattr__(self, "state", adats.from_bytes(content, "the stored calibrator"))

    def _rows(self, given: tuple, class_axis: int | None, keeps_jax: bool = False) -> UncheckedRows:
        """`given` are the logits, the probabilities and the features."""
        logits, probabilities, features = given
        schema = self.state.schema
        return arrange_like(schema, logits, probabilities, features, class_axis=class_axis, keeps_jax=keeps_jax)

    def _answer(self, name: str, given: tuple, class_axis: int | None, key: Any = None, **targets: Any) -> Any:
        rows = self._rows(given, class_axis, keeps_jax=True)
        predictor = make_predictor(self.state, name, **targets)
        return rows.restored(predictor(rows, key)[name])

    def _labels(self, labels: Any, rows: UncheckedRows, ignore_label: Any) -> ReadLabels | None:
        if labels is None:
            return None
        labels = rows.aligned(labels, "labels")
        return read_labels(labels, rows.leading, self.state.schema, ignore_label, rows.name, may_lack=True)

    def predict_proba(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
        key: jax.Array | None = None,
    ) -> np.ndarray | jax.Array:
        """Calibrated probabilities: softmax(logits / T), plus a correction for `auto`.

        A row whose features do not belong with its logits, as after retraining, gets one temperature and a warning.

        Args:
            logits: `(..., classes)`, or one column for a binary task. A DataFrame's columns are matched by name.
            features: `(..., width)`, if `uses_features`. A DataFrame's columns are matched by name.
            probabilities: in place of `logits`.
            class_axis: the axis of the classes; the result has them there too. By default it is that of the fit if
                its length is right, and else the last.
            key: a PRNG key, with which `adats-paper` samples its latent as the authors' release does.

        Returns:
            float32, shaped `(..., classes)`: a JAX array for JAX arrays, and otherwise NumPy's.
            Inside `jax.jit` only shapes are checked.

        Examples:
            >>> calibrated = calibrator.predict_proba(logits, features=features)
            >>> calibrated.shape, bool((calibrated.argmax(axis=1) == logits.argmax(axis=1)).all())
            ((1000, 4), True)
        """
        return self._answer("probabilities", (logits, probabilities, features), class_axis, key)

    def temperature(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
        key: jax.Array | None = None,
    ) -> np.ndarray | jax.Array:
        """The temperature T of each row. Above 1, the classifier was overconfident there.

        Args:
            logits: as for `predict_proba`.
            features: as for `predict_proba`.
            probabilities: in place of `logits`.
            class_axis: as for `predict_proba`.
            key: as for `predict_proba`.

        Returns:
            float32, shaped `(...)`; in a multi-label task, `(..., labels)`.

        Examples:
            >>> calibrator.temperature(logits, features=features).shape
            (1000,)
        """
        return self._answer("temperature", (logits, probabilities, features), class_axis, key)

    def predict_set(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
        coverage: float | None = None,
        per_class: bool = False,
    ) -> np.ndarray | jax.Array:
        """A short list of classes for each row, which holds the true class in a share `coverage` of rows.

        A set has the predicted class, and each class whose probability reaches a quantile of the out-of-fold
        probabilities of the calibration labels (cross-conformal prediction). The promise is an average over rows
        like the calibration rows. Drift voids it.

        In a multi-label task the sets hold a share `coverage` of the true labels, and may be empty.

        Args:
            logits: as for `predict_proba`.
            features: as for `predict_proba`.
            probabilities: in place of `logits`.
            class_axis: as for `predict_proba`.
            coverage: the share of sets that should hold the true class. By default it is 0.95, or the target of the
                `Tracker` that made this calibrator.
            per_class: keep that promise within each true class. It needs 1 / (1 - coverage) rows of each.

        Returns:
            Booleans, shaped `(..., classes)`.

        Examples:
            >>> sets = calibrator.predict_set(logits, features=features, coverage=0.9)
            >>> round(float(sets[range(1000), labels].mean()), 1)
            0.9
        """
        given = logits, probabilities, features
        return self._answer("prediction_set", given, class_axis, coverage=coverage, per_class=per_class)

    def threshold(self, accuracy: float = 0.99) -> float:
        """A confidence above which rows reach `accuracy`, for at least 9 calibration sets in 10.

        It comes from Learn then Test on the out-of-fold calibration rows: exact binomial tests of ever lower
        thresholds, until one fails. It holds for rows like the calibration rows, so drift voids it.

        Args:
            accuracy: the share of accepted rows that should be right.

        Returns:
            The threshold. If none can be promised, it is infinite and a warning says why.

        Examples:
            >>> calibrator.threshold(accuracy=0.8) < calibrator.threshold(accuracy=0.9) < 1
            True
        """
        model = make_predictor(self.state, "accepted", accuracy=accuracy).model
        if model.threshold_temperature is not None:
            warn(
                f"do not compare this threshold with predict_proba; call accept instead. {self.method} was not "
                "cross-validated, so the threshold applies to the confidence under a single temperature"
            )
        threshold: Any = model.accept_threshold
        return threshold if is_traced(threshold) else float(threshold)

    def accept(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
        accuracy: float = 0.99,
    ) -> np.ndarray | jax.Array:
        """Selective prediction: which rows are sure enough to answer. Their confidence reaches `threshold(accuracy)`.

        Args:
            logits: as for `predict_proba`.
            features: as for `predict_proba`.
            probabilities: in place of `logits`.
            class_axis: as for `predict_proba`.
            accuracy: the share of accepted rows that should be right.

        Returns:
            Booleans, shaped `(...)`.

        Examples:
            >>> answered = calibrator.accept(logits, features=features, accuracy=0.9)
            >>> bool((logits.argmax(axis=1) == labels)[answered].mean() > 0.9)
            True
        """
        return self._answer("accepted", (logits, probabilities, features), class_axis, accuracy=accuracy)

    def decide(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
        costs: Costs,
    ) -> np.ndarray | jax.Array:
        """The action of least expected cost for each row. It is only as good as the probabilities.

        Args:
            logits: as for `predict_proba`.
            features: as for `predict_proba`.
            probabilities: in place of `logits`.
            class_axis: as for `predict_proba`.
            costs: `costs[true class][action]`, for any number of actions, such as pass, block and review. A mapping
                from each class to its row is matched by name; a list is in the order of the columns. A gain is a
                negative cost. A multi-label task takes the rows no and yes, for all labels or for each.

        Returns:
            Indices of actions, the first of any that tie, shaped `(...)`; in a multi-label task, `(..., labels)`.

        Examples:
            >>> costs = np.column_stack([1 - np.eye(4), np.full(4, 0.2)])  # A mistake costs 1, and a review 0.2.
            >>> reviewed = calibrator.decide(logits, features=features, costs=costs) == 4
            >>> bool((reviewed == (calibrator.predict_proba(logits, features).max(axis=1) < 0.8)).all())
            True
        """
        return self._answer("action", (logits, probabilities, features), class_axis, costs=costs)

    def flag(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
        precision: float | None = None,
        recall: float | None = None,
        share: float | None = None,
        positive: int | str | None = None,
    ) -> np.ndarray | jax.Array:
        """Which rows to flag as one class, to meet one target for at least 9 calibration sets in 10.

        The threshold on the class's probability comes from exact binomial tests on the out-of-fold calibration rows,
        so drift voids it. If they cannot support the target, a warning gives the best that they can. Nothing is then
        flagged, or for a recall every row.

        Args:
            logits: as for `predict_proba`.
            features: as for `predict_proba`.
            probabilities: in place of `logits`.
            class_axis: as for `predict_proba`.
            precision: at least this share of the flagged rows should be of the class.
            recall: or, at least this share of the class's rows should be flagged. A calibrator from a `Tracker` has
                that tracker's target as its default.
            share: or, at most this share of all rows should be flagged.
            positive: the class, as its label. By default it is the calibrator's `positive`.

        Returns:
            Booleans, shaped `(...)`; in a multi-label task `(..., labels)`, with the target met for each label.

        Examples:
            >>> flagged = calibrator.flag(logits, features=features, recall=0.9, positive=2)
            >>> bool(flagged[labels == 2].mean() > 0.9)
            True
        """
        targets: Any = {"precision": precision, "recall": recall, "share": share, "positive": positive}
        return self._answer("flagged", (logits, probabilities, features), class_axis, **targets)

    def novelty(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
    ) -> np.ndarray | jax.Array:
        """How unusual each row is: the share of calibration rows that are more typical than it.

        It reads the largest logit and, if features are given, the distance to the nearest stored mean of a few
        calibration rows. After a fit with `store_features=True`, that is the nearest stored row.

        Args:
            logits: as for `predict_proba`.
            features: optional. With them, the score tells unusual rows apart much better.
            probabilities: in place of `logits`.
            class_axis: as for `predict_proba`.

        Returns:
            float32, shaped `(...)`: uniform on rows like the calibration rows, and near 1 for those of no known class.

        Examples:
            >>> round(float(calibrator.novelty(logits, features=features).mean()), 1)
            0.5
        """
        return self._answer("novelty", (logits, probabilities, features), class_axis)

    def monitor(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
        class_shares: Shares = None,
        labels: Values | None = None,
        ignore_label: int | str | None = IGNORE_LABEL,
        groups: Values | None = None,
        sample_weight: Values | None = None,
        trust_labels: bool = False,
    ) -> "Drift":
        """Say whether rows differ more than an ordinary period's do, what moved, and how accurate they are.

        It tells label shift, where only the class shares move, from covariate shift, where the inputs do.

        Args:
            logits: at least 50 rows; a thousand is a good number.
            features: optional. With them it names the columns that moved, and tells a changed classifier.
            probabilities: in place of `logits`.
            class_axis: as for `predict_proba`.
            class_shares: None if unknown, `"same"` as in calibration, or one share for each class.
            labels: optional, and may be mostly `ignore_label`. The estimate of accuracy then rests on them. They may
                be of rows chosen by their scores, but not by their outcomes; for those, use a `Tracker`.
            ignore_label: the label of a row that has none.
            groups: an id for each row, shared by rows that are not independent, such as the frames of one clip.
                Without it such rows raise false alarms. By default, the rows under one index of a leading axis.
            sample_weight: how much each row counts. Only the ratios matter, and 0 leaves a row out.
            trust_labels: as for `fit`.

        Returns:
            What it found; print it.

        Examples:
            >>> calibrator.monitor(logits, features=features).kind
            'none'
            >>> calibrator.monitor(logits[labels < 2], features=features[labels < 2]).kind
            'classes'
        """
        from adats_jax.drift.monitor import monitor_batch
        from adats_jax.drift.monitoring.batch import batch_sampler

        sampler = batch_sampler(self.state, "monitor")
        rows = self._rows((logits, probabilities, features), class_axis)
        sampler.add(rows, self._labels(labels, rows, ignore_label), groups, sample_weight)
        return monitor_batch(self.state, sampler.batch(trust_labels), class_shares)

    def adapt(
        self,
        logits: Values | None = None,
        features: Values | None = None,
        *,
        probabilities: Values | None = None,
        class_axis: int | None = None,
        class_shares: Shares = None,
        labels: Values | None = None,
        ignore_label: int | str | None = IGNORE_LABEL,
        groups: Values | None = None,
        sample_weight: Values | None = None,
        trust_labels: bool = False,
    ) -> "Calibrator":
        """A new calibrator for rows like these. It starts from the original fit, and is that fit if nothing moved.

        Under label shift, it adds a bias for each class. Under covariate shift in the inputs to a network, it
        sets a temperature that brings the mean confidence down to the estimated accuracy; for tabular features,
        that takes labels. Two classes with no features need `class_shares` or labels. It keeps the predicted class if
        the original calibrator does.

        Args:
            logits: at least 50 rows; a thousand is a good number.
            features: needed if the method uses them, and ignored otherwise.
            probabilities: in place of `logits`.
            class_axis: as for `predict_proba`.
            class_shares: as for `monitor`. Wrong shares do harm, so give them only if you know them.
            labels: as for `monitor`. The more there are, the more they count.
            ignore_label: as for `monitor`.
            groups: as for `monitor`.
            sample_weight: as for `monitor`.
            trust_labels: as for `fit`.

        Returns:
            The adapted calibrator. Its summary says what was done.

        Examples:
            >>> adapted = calibrator.adapt(logits[labels < 2], features=features[labels < 2])
            >>> "other class shares" in adapted.summary.adaptation
            True
        """
        from adats_jax.drift.adapt import adapt_to_batch
        from adats_jax.drift.monitoring.batch import batch_sampler

        sampler = batch_sampler(self.state, "adapt")
        rows = self._rows((logits, probabilities, features), class_axis)
        sampler.add(rows, self._labels(labels, rows, ignore_label), groups, sample_weight)
        return Calibrator(adapt_to_batch(self.state, sampler.batch(trust_labels), class_shares))

    def save(self, path: str | os.PathLike[str] | IO[bytes]) -> None:
        """Write one `.adats` file, atomically. Every later release opens it.

        Args:
            path: where to write it; or a binary file object, which is left open.

        Examples:
            >>> calibrator.save("model.adats")
        """
        adats.write(self.state, path)

    def export_onnx(
        self,
        path: str | os.PathLike[str],
        *,
        as_fitted: bool = False,
        classifier: str | os.PathLike[str] | None = None,
        scores_from: str | None = None,
        features_from: str | None = None,
        novelty: bool = False,
        coverage: float | None = None,
        per_class: bool = False,
        accuracy: float | None = None,
        costs: Costs | None = None,
        precision: float | None = None,
        recall: float | None = None,
        share: float | None = None,
        positive: int | str | None = None,
    ) -> None:
        """Write an ONNX model that serves without JAX. Its first outputs are `probabilities` and `temperature`.

        By default it takes a logit for each class, and one matrix of features.

        Args:
            path: where to write it.
            as_fitted: take the inputs as `fit` did: probabilities or one column, and each column of a table by its
                name, with categories as text.
            classifier: the classifier's own ONNX model. The result then takes that model's inputs.
            scores_from: the name of the classifier's tensor that has the scores, if an error asks for it.
            features_from: the same, for the features; or `"inputs"`, if they are the classifier's own inputs.
            novelty: add the output `novelty`.
            coverage: add the output `prediction_set`, as from `predict_set`.
            per_class: as for `predict_set`.
            accuracy: add the output `accepted`, as from `accept`.
            costs: add the output `action`, as from `decide`.
            precision: add the output `flagged`, as from `flag`.
            recall: the same, for a recall.
            share: the same, for a budget.
            positive: as for `flag`.

        Examples:
            >>> calibrator.export_onnx("model.onnx", novelty=True, coverage=0.95)
        """
        from adats_jax.calibrators.formats.onnx import export, export_joined

        if classifier is None and (scores_from or features_from):
            raise InputError("scores_from and features_from name tensors of the classifier, so give classifier= too")
        predictor = make_predictor(
            self.state,
            "probabilities",
            "temperature",
            novelty=novelty,
            coverage=coverage,
            per_class=per_class,
            accuracy=accuracy,
            costs=costs,
            precision=precision,
            recall=recall,
            share=share,
            positive=positive,
        )
        if classifier is None:
            export(predictor, path, as_fitted)
        else:
            export_joined(predictor, path, classifier, scores_from, features_from)


def load(path: str | os.PathLike[str] | IO[bytes]) -> Calibrator:
    """Open a file that `Calibrator.save` wrote in this or any earlier release.

    Args:
        path: an `.adats` file; or a binary file object, which is read from its position to its end.

    Returns:
        The calibrator.

    Raises:
        InputError: if the file is damaged, or of a newer format.

    Examples:
        >>> calibrator.save("model.adats")
        >>> load("model.adats").summary == calibrator.summary
        True
    """
    return Calibrator(adats.read(path))

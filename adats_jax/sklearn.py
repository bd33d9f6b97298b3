"""`AdaTSClassifier`: calibration as a scikit-learn estimator."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.decomposition import TruncatedSVD
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import (
    BaseCrossValidator,
    FixedThresholdClassifier,
    StratifiedGroupKFold,
    TunedThresholdClassifierCV,
    check_cv,
)
from sklearn.pipeline import Pipeline
from sklearn.svm import LinearSVC
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable  # noqa: PLC2701  scikit-learn documents it.
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter

from adats_jax.calibrators import fitting
from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.methods import DEFAULT_METHOD, find_method
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.columns import Columns, is_frame
from adats_jax.inputs.groups import check_weights
from adats_jax.runtime.gpu_memory import allocate_as_needed

allocate_as_needed()

__all__ = ["AdaTSClassifier"]
_BLIND_TO_LABELS = tuple(
    f"sklearn.{package}"
    for package in ("compose", "decomposition", "feature_extraction", "impute", "pipeline", "preprocessing")
)
# Wider sparse features are reduced, to as many components as the neighbours use.
_WIDEST_SPARSE, _SPARSE_COMPONENTS = 1024, 128


def _unwrapped(estimator: Any) -> Any:
    """The estimator inside a `FrozenEstimator` or a fitted search."""
    estimator = estimator.estimator if isinstance(estimator, FrozenEstimator) else estimator
    return getattr(estimator, "best_estimator_", estimator)


def _last_steps_input(estimator: Any, X: Any) -> Any:
    while isinstance(estimator := _unwrapped(estimator), Pipeline):
        for _, step in estimator.steps[:-1]:
            X = step.transform(X) if hasattr(step, "transform") else X
        estimator = estimator.steps[-1][1]
    return X


def _has_own_threshold(estimator: Any) -> bool:
    """Whether it predicts by a threshold that was chosen, and not by the likeliest class."""
    while (inner := _unwrapped(estimator)) is not estimator or isinstance(inner, Pipeline):
        estimator = inner.steps[-1][1] if isinstance(inner, Pipeline) else inner
    return isinstance(estimator, FixedThresholdClassifier | TunedThresholdClassifierCV)


def _transforms_with_labels(estimator: Any) -> bool:
    """Whether a step such as SelectKBest or TargetEncoder could carry a row's label into its features."""
    if not isinstance(estimator := _unwrapped(estimator), Pipeline):
        return False
    steps = [step for _, step in estimator.steps[:-1] if hasattr(step, "fit")]
    nested = [part for step in steps for part in getattr(step, "get_params", dict)().values() if hasattr(part, "fit")]
    # Tags do not tell: SelectKBest's say that it needs no labels. So only the kinds that are known not to are trusted.
    is_blind = (
        type(part).__module__.startswith(_BLIND_TO_LABELS) and not get_tags(part).target_tags.required
        for part in steps + nested
    )
    return not all(is_blind) or _transforms_with_labels(estimator.steps[-1][1])


def _fitted(estimator: Any, X: Any, y: Any, weights: Any, parameters: dict[str, Any], rows: Any = None) -> Any:
    last, key = estimator, "sample_weight"
    if isinstance(estimator, Pipeline):
        last, key = estimator.steps[-1][1], f"{estimator.steps[-1][0]}__sample_weight"
    if weights is not None and has_fit_parameter(last, "sample_weight"):
        parameters = parameters | {key: weights}
    elif weights is not None and rows is None:
        warn(f"{type(last).__name__} takes no sample_weight, so only the calibration is weighted")
    if rows is not None:
        per_row = {
            name: _safe_indexing(value, rows) for name, value in parameters.items() if np.shape(value)[:1] == y.shape
        }
        X, y, parameters = _safe_indexing(X, rows), y[rows], parameters | per_row
    return clone(estimator).fit(X, y, **parameters)


class _Member(NamedTuple):
    estimator: Any
    reducer: TruncatedSVD | None
    calibrator: Calibrator


class AdaTSClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Calibrates any classifier or pipeline, in place of `CalibratedClassifierCV`.

    One calibrator is fitted on the out-of-fold outputs of all rows, and the classifier is then fitted on all rows.
    If a step might transform with labels, each fold gets its own calibrator and their probabilities are averaged.

    Args:
        estimator: the classifier; by default `LinearSVC`. A `FrozenEstimator` is calibrated as it is, on all rows.
        method: a method of `adats_jax.fit`.
        cv: as for `CalibratedClassifierCV`; by default five stratified folds.
        features: by default, the input of the pipeline's last step, or else `X`. Or a function of `X`, or False.
        n_jobs: how many folds to fit at once.
        random_state: the seed of the calibrator.

    Attributes:
        classes_: the classes, in the order of the columns of `predict_proba`.
        calibrators_: the fitted `Calibrator`s; one, unless each fold has its own.
        estimators_: the fitted classifier of each.

    Examples:
        >>> from sklearn.ensemble import RandomForestClassifier
        >>> model = AdaTSClassifier(RandomForestClassifier(10, random_state=0), cv=3).fit(features, labels)
        >>> model.predict_proba(features).shape
        (1000, 4)
    """

    def __init__(
        self,
        estimator: BaseEstimator | None = None,
        method: str = DEFAULT_METHOD,
        cv: int | BaseCrossValidator | list[tuple[Values, Values]] | None = None,
        features: Callable[[Values], Values] | Literal[False] | None = None,
        *,
        n_jobs: int | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.estimator, self.method, self.cv, self.features = estimator, method, cv, features
        self.n_jobs, self.random_state = n_jobs, random_state

    def _base(self) -> Any:
        return LinearSVC(random_state=0) if self.estimator is None else self.estimator

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self._base()).input_tags
        tags.input_tags.sparse, tags.input_tags.allow_nan = inner.sparse, inner.allow_nan
        return tags

    def _scores(self, estimator: Any, X: Any) -> dict[str, np.ndarray]:
        """With a column for every class, even one that a fold's classifier never saw."""
        is_pairwise = "ovo" in getattr(estimator, "get_params", dict)().values() and len(estimator.classes_) > 2
        as_logits = hasattr(estimator, "decision_function") and not is_pairwise
        own = np.asarray(estimator.decision_function(X) if as_logits else estimator.predict_proba(X), np.float64)
        own = np.column_stack([np.zeros_like(own), own]) if own.ndim == 1 else own
        scores = np.full((len(own), len(self.classes_)), -np.inf if as_logits else 0.0)
        scores[:, [self.classes_.tolist().index(name) for name in np.asarray(estimator.classes_).tolist()]] = own
        return {"logits" if as_logits else "probabilities": scores}

    def _features(self, estimator: Any, X: Any) -> Any:
        if self.features is False:
            return None
        return _last_steps_input(estimator, X) if self.features is None else self.features(X)

    def _table(self, features: Any, reducer: TruncatedSVD | None) -> Any:
        """As a table, features may have missing values. Raw text is no feature."""
        if features is None or is_frame(features):
            return features
        if sparse.issparse(features):
            features = features.toarray() if reducer is None else reducer.transform(features)
        try:
            matrix = np.asarray(features, np.float32).reshape(len(np.asarray(features)), -1)
        except (TypeError, ValueError):
            return None
        return Columns(tuple(f"x{index}" for index in range(matrix.shape[1])), matrix, {})

    def _calibrate(self, estimator: Any, scores: dict[str, Any], X: Any, per_row: dict[str, Any], rows: Any) -> _Member:
        features, reducer = self._features(estimator, _safe_indexing(X, rows)), None
        if sparse.issparse(features) and features.shape[1] > _WIDEST_SPARSE:
            reducer = TruncatedSVD(min(_SPARSE_COMPONENTS, len(rows) - 1), random_state=0).fit(features)
        arguments = scores | {name: values[rows] for name, values in per_row.items() if values is not None}
        seed = self.random_state or 0
        return _Member(
            estimator,
            reducer,
            fitting.fit(**arguments, features=self._table(features, reducer), method=self.method, seed=seed),
        )

    def fit(
        self,
        X: Values,
        y: Values,
        sample_weight: Values | None = None,
        groups: Values | None = None,
        **fit_params: Values,
    ) -> Self:
        """Fit the classifier, unless it is frozen, and calibrate it.

        Args:
            X: whatever the classifier takes.
            y: the labels.
            sample_weight: for the calibration, and for the classifier if it takes them.
            groups: an id shared by rows that are not independent. They stay in one fold.
            **fit_params: for the classifier's `fit`.

        Returns:
            Itself.

        Examples:
            >>> AdaTSClassifier(method="temperature").fit(features, labels).classes_.tolist()
            [0, 1, 2, 3]
        """
        find_method(self.method)
        if not (self.features is None or self.features is False or callable(self.features)):
            raise InputError(f"features must be None, False or a function of X, not {self.features!r}")
        base, labels = self._base(), column_or_1d(y, warn=True)
        check_classification_targets(labels)
        X, labels = indexable(X, labels)
        weights = None if sample_weight is None else np.asarray(sample_weight)
        check_weights(weights, labels.shape)
        is_frozen, everything = isinstance(base, FrozenEstimator), np.arange(len(labels))
        final = base if is_frozen else _fitted(base, X, labels, weights, fit_params)
        self.classes_ = np.asarray(final.classes_)
        if len(self.classes_) < 2:
            raise InputError("calibration needs at least two classes, and there is one class")
        index = {name: position for position, name in enumerate(self.classes_.tolist())}
        for unknown in set(labels.tolist()) - index.keys():
            raise InputError(f"y has the label {unknown!r}, which the frozen classifier does not know")
        per_row = {"labels": np.array([index[name] for name in labels.tolist()]), "sample_weight": weights}
        per_row["groups"] = None if groups is None else np.asarray(groups)
        if is_frozen:
            self._members = [self._calibrate(final, self._scores(final, X), X, per_row, everything)]
        else:
            by_groups = groups is not None and (self.cv is None or isinstance(self.cv, int))
            splitter = StratifiedGroupKFold(self.cv or 5) if by_groups else check_cv(self.cv, labels, classifier=True)
            trains, tests = zip(*splitter.split(X, labels, groups), strict=True)
            fits = Parallel(self.n_jobs)(
                delayed(_fitted)(base, X, labels, weights, fit_params, rows) for rows in trains
            )
            scores = [self._scores(fit, _safe_indexing(X, rows)) for fit, rows in zip(fits, tests, strict=True)]
            if self.features is None and _transforms_with_labels(final):
                each = zip(fits, scores, tests, strict=True)
                self._members = [self._calibrate(fit, own, X, per_row, rows) for fit, own, rows in each]
            else:
                rows, joined = (
                    np.concatenate(tests),
                    {name: np.concatenate([one[name] for one in scores]) for name in scores[0]},
                )
                if groups is None and len(np.unique(rows)) < len(rows):  # A row that is tested twice is one group.
                    per_row["groups"] = everything
                self._members = [self._calibrate(final, joined, X, per_row, rows)]
        self._thresholded = final if _has_own_threshold(final) else None
        self.estimators_ = [member.estimator for member in self._members]
        self.calibrators_ = [member.calibrator for member in self._members]
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(final, name):
                setattr(self, name, getattr(final, name))
        return self

    def predict_proba(self, X: Values) -> np.ndarray:
        """Calibrated probabilities.

        Args:
            X: whatever the classifier takes.

        Returns:
            float64, shaped `(rows, classes)`, in the order of `classes_`.

        Examples:
            >>> model = AdaTSClassifier(method="temperature").fit(features, labels)
            >>> round(float(model.predict_proba(features[:1]).sum()), 12)
            1.0
        """
        check_is_fitted(self)
        total: Any = 0
        for estimator, reducer, calibrator in self._members:
            scores: Any = self._scores(estimator, X)
            features = self._table(self._features(estimator, X), reducer) if calibrator.uses_features else None
            total += np.asarray(calibrator.predict_proba(**scores, features=features), np.float64)
        return total / total.sum(axis=1, keepdims=True)

    def predict(self, X: Values) -> np.ndarray:
        """The class with the highest calibrated probability.

        A `TunedThresholdClassifierCV` or `FixedThresholdClassifier` keeps its operating point: its own predictions.

        Args:
            X: whatever the classifier takes.

        Returns:
            One of `classes_` for each row.

        Examples:
            >>> AdaTSClassifier(method="temperature").fit(features, labels).predict(features).shape
            (1000,)
        """
        if (thresholded := getattr(self, "_thresholded", None)) is not None:  # Older pickles lack the attribute.
            return thresholded.predict(X)
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

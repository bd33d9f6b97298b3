"""`AdaTSClassifier`: calibration as a scikit-learn estimator."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.decomposition import TruncatedSVD
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import BaseCrossValidator, StratifiedGroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.svm import LinearSVC
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable  # noqa: PLC2701  scikit-learn documents it.
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object, process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, column_or_1d, has_fit_parameter

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.fitting import fit_sets
from adats_jax.calibrators.methods import DEFAULT_METHOD, find_method
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.calibration_set import check_calibration_set
from adats_jax.inputs.classes import check_class_names
from adats_jax.inputs.per_row import check_weights
from adats_jax.inputs.positive import choose_positive
from adats_jax.inputs.schema import Schema
from adats_jax.runtime.gpu_memory import allocate_as_needed
from adats_jax.sklearn.outputs import as_table, class_scores, logit_scale, scaled, usable_columns
from adats_jax.sklearn.wrappers import has_own_threshold, last_steps_input, transforms_with_labels

allocate_as_needed()

__all__ = ["AdaTSClassifier"]
# Wider sparse features are reduced, to as many components as the neighbours use.
_WIDEST_SPARSE = 1024
_SPARSE_COMPONENTS = 128


def _unrouted_parameters(estimator: Any, weights: Any, groups: Any) -> dict[str, Any]:
    """The arguments for the classifier's `fit` when metadata routing is off.

    It gets the weights if it takes them, and the groups if it takes them or splits by them.
    """
    last = estimator
    prefix = ""
    parameters = {}
    while isinstance(last, Pipeline):
        step_name, last = last.steps[-1]
        prefix += f"{step_name}__"
    if weights is not None and has_fit_parameter(last, "sample_weight"):
        parameters[f"{prefix}sample_weight"] = weights
    elif weights is not None:
        warn(f"{type(last).__name__} takes no sample_weight, so only the calibration is weighted")
    splits_by_groups = get_routing_for_object(getattr(last, "cv", None)).consumes("split", ["groups"])
    if groups is not None and (splits_by_groups or has_fit_parameter(last, "groups")):
        parameters[f"{prefix}groups"] = groups
    return parameters


def _is_per_row(value: Any, rows: int) -> bool:
    if hasattr(value, "shape"):
        return value.shape[:1] == (rows,)
    is_list = hasattr(value, "__len__") and not isinstance(value, str | Mapping)
    return is_list and len(value) == rows


def _take(estimator: Any, X: Any, rows: np.ndarray, trained_on: np.ndarray) -> Any:
    """Select rows of `X`. If it is a kernel matrix, keep only the columns of the rows that the fold trained on."""
    X = _safe_indexing(X, rows)
    return _safe_indexing(X, trained_on, axis=1) if get_tags(estimator).input_tags.pairwise else X


def _fit_fold(estimator: Any, X: Any, y: np.ndarray, parameters: Mapping[str, Any], rows: np.ndarray) -> Any:
    own = {name: _safe_indexing(one, rows) if _is_per_row(one, len(y)) else one for name, one in parameters.items()}
    return clone(estimator).fit(_take(estimator, X, rows, rows), y[rows], **own)


class _Member(NamedTuple):
    """A fitted classifier, its calibrator, and how the outputs of the first are prepared for the second.

    Pickles name this class, and older ones lack the fields that have defaults.
    """

    estimator: Any
    reducer: TruncatedSVD | None
    calibrator: Calibrator
    columns: tuple[int, ...] | None = None
    scale: float = 1.0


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
        positive: the class that the calibrators' `flag` looks for, as for `adats_jax.fit`.
        store_features: as for `adats_jax.fit`.
        trust_labels: as for `adats_jax.fit`. Only a `FrozenEstimator`'s labels are checked.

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

    # Defaults for older pickles, which lack these attributes.
    positive: int | str | None = None
    store_features = False
    trust_labels = False
    __metadata_request__fit = {"groups": True}  # Like a group splitter, `fit` requests groups by default.

    _thresholded: Any = None  # A classifier with an operating point of its own.

    def __init__(
        self,
        estimator: BaseEstimator | None = None,
        method: str = DEFAULT_METHOD,
        cv: int | BaseCrossValidator | list[tuple[Values, Values]] | None = None,
        features: Callable[[Values], Values] | Literal[False] | None = None,
        *,
        n_jobs: int | None = None,
        random_state: int | None = 0,
        positive: int | str | None = None,
        store_features: bool = False,
        trust_labels: bool = False,
    ) -> None:
        self.estimator = estimator
        self.method = method
        self.cv = cv
        self.features = features
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.positive = positive
        self.store_features = store_features
        self.trust_labels = trust_labels

    def _base(self) -> Any:
        if self.estimator is not None:
            return self.estimator
        default = LinearSVC(random_state=0)
        return default.set_fit_request(sample_weight=True) if get_config()["enable_metadata_routing"] else default

    def get_metadata_routing(self) -> MetadataRouter:
        """Where the arguments of `fit` go when scikit-learn's metadata routing is on.

        Returns:
            The routes to the calibration itself, to the classifier's `fit` and to `cv`.

        Examples:
            >>> AdaTSClassifier().get_metadata_routing().consumes("fit", ["colour"])
            set()
        """
        router = MetadataRouter(type(self).__name__).add_self_request(self)
        router.add(estimator=self._base(), method_mapping=MethodMapping().add(caller="fit", callee="fit"))
        return router.add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))

    def _routed(self, weights: Any, groups: Any, given: dict[str, Any]) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """The arguments of the classifier's `fit`, and those of `split`."""
        if not get_config()["enable_metadata_routing"]:
            return _unrouted_parameters(self._base(), weights, groups) | given, {"groups": groups}
        named = {"sample_weight": weights, "groups": groups}
        own = {name: value for name, value in named.items() if value is not None}
        routes = process_routing(self, "fit", **own, **given)
        return routes.estimator.fit, {"groups": groups, **routes.splitter.split}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inner = get_tags(self._base()).input_tags
        tags.input_tags.sparse = inner.sparse
        tags.input_tags.allow_nan = inner.allow_nan
        tags.input_tags.pairwise = inner.pairwise
        return tags

    def _features(self, estimator: Any, X: Any) -> Any:
        if self.features is False:
            return None
        return last_steps_input(estimator, X) if self.features is None else self.features(X)

    def _calibrate(self, estimator: Any, scores: dict[str, Any], X: Any, per_row: dict[str, Any], rows: Any) -> _Member:
        features = self._features(estimator, _safe_indexing(X, rows))
        reducer = None
        if sparse.issparse(features) and features.shape[1] > _WIDEST_SPARSE:
            reducer = TruncatedSVD(min(_SPARSE_COMPONENTS, len(rows) - 1), random_state=0).fit(features)
        columns = usable_columns(features)
        scale = logit_scale(scores)
        selected = {name: values[rows] for name, values in per_row.items() if values is not None}
        arguments: Any = scaled(scores, scale) | selected
        checked = check_calibration_set(
            **arguments,
            features=as_table(features, reducer, columns),
            positive=self._positive_column,
            # A classifier that has just learnt from these labels cannot have mixed them up.
            trust_labels=self.trust_labels or not isinstance(self.estimator, FrozenEstimator),
        )
        # The calibrator only numbers the classes, so it would take class 1 for positive where neither is.
        schema = dataclasses.replace(checked.schema, positive=self._positive_column)
        checked = dataclasses.replace(checked, schema=schema)
        (calibrator,) = fit_sets([checked], [self.random_state or 0], self.method, self.store_features)
        return _Member(estimator, reducer, calibrator, columns, scale)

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
            groups: an id shared by rows that are not independent. They stay in one fold, and an inner search that
                splits by groups gets them too.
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
        base = self._base()
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        X, labels = indexable(X, labels)
        weights = None if sample_weight is None else np.asarray(sample_weight)
        check_weights(weights, labels.shape)
        is_frozen = isinstance(base, FrozenEstimator)
        everything = np.arange(len(labels))
        groups = None if groups is None else np.asarray(groups)
        if is_frozen:
            final = base
        else:
            for_fit, for_split = self._routed(weights, groups, fit_params)
            final = clone(base).fit(X, labels, **for_fit)
        self.classes_ = np.asarray(final.classes_)
        if len(self.classes_) < 2:
            raise InputError("calibration needs at least two classes, and there is one class")
        index = {name: position for position, name in enumerate(self.classes_.tolist())}
        unknown = set(labels.tolist()) - index.keys()
        if unknown:
            raise InputError(f"y has the label {next(iter(unknown))!r}, which the frozen classifier does not know")
        columns = np.array([index[name] for name in labels.tolist()])
        per_row = {"labels": columns, "sample_weight": weights, "groups": groups}
        schema = Schema(len(self.classes_), class_names=check_class_names(self.classes_))
        self._positive_column = choose_positive(self.positive, schema, columns, weights)
        if is_frozen:
            self._members = [self._calibrate(final, class_scores(final, X, self.classes_), X, per_row, everything)]
        else:
            by_groups = groups is not None and (self.cv is None or isinstance(self.cv, int))
            splitter = StratifiedGroupKFold(self.cv or 5) if by_groups else check_cv(self.cv, labels, classifier=True)
            trains, tests = zip(*splitter.split(X, labels, **for_split), strict=True)
            fits = Parallel(self.n_jobs)(delayed(_fit_fold)(base, X, labels, for_fit, rows) for rows in trains)
            scores = [
                class_scores(fit, _take(base, X, test, trained_on=train), self.classes_)
                for fit, test, train in zip(fits, tests, trains, strict=True)
            ]
            if self.features is None and transforms_with_labels(final):
                self._members = [
                    self._calibrate(fit, fold_scores, X, per_row, test)
                    for fit, fold_scores, test in zip(fits, scores, tests, strict=True)
                ]
            else:
                rows = np.concatenate(tests)
                joined = {name: np.concatenate([one[name] for one in scores]) for name in scores[0]}
                if groups is None and len(np.unique(rows)) < len(rows):  # A row that is tested twice is one group.
                    per_row["groups"] = everything
                self._members = [self._calibrate(final, joined, X, per_row, rows)]
        self._thresholded = final if has_own_threshold(final) else None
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
        for estimator, reducer, calibrator, columns, scale in self._members:
            scores: Any = scaled(class_scores(estimator, X, self.classes_), scale)
            features = self._features(estimator, X) if calibrator.uses_features else None
            features = as_table(features, reducer, columns, calibrator.feature_names)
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
        if self._thresholded is not None:
            return self._thresholded.predict(X)
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

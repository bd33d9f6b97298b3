"""`AdaTSClassifier`: calibration as a scikit-learn estimator."""

import dataclasses
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.decomposition import TruncatedSVD
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import BaseCrossValidator, StratifiedGroupKFold, check_cv
from sklearn.svm import LinearSVC
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable  # noqa: PLC2701  scikit-learn documents it.
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, column_or_1d

from adats_jax.calibrators.calibration_set import check_calibration_set
from adats_jax.calibrators.calibrator import Calibrator, Shares
from adats_jax.calibrators.fitting import fit_sets
from adats_jax.calibrators.methods import DEFAULT_METHOD, find_method
from adats_jax.drift.monitoring.result import Drift
from adats_jax.errors import InputError
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.columns import Columns
from adats_jax.inputs.meaning.classes import check_class_names
from adats_jax.inputs.meaning.positive import choose_positive
from adats_jax.inputs.per_class import Costs, check_costs
from adats_jax.inputs.per_row import check_weights
from adats_jax.inputs.schema import Schema
from adats_jax.limits import IGNORE_LABEL
from adats_jax.sklearn.folds import fit_fold, take_rows, unrouted_parameters
from adats_jax.sklearn.outputs import as_table, class_scores, in_order_of, logit_scale, numbered, scaled, usable_columns
from adats_jax.sklearn.wrappers import (
    has_own_threshold,
    last_steps_input,
    past_the_transforms,
    transformed_names,
    transforms_with_labels,
)

__all__ = ["AdaTSClassifier"]
# Wider sparse features are reduced, to as many components as the neighbours use.
_WIDEST_SPARSE = 1024
_SPARSE_COMPONENTS = 128
# Each calibrator under the names of `classes_`. It is kept, so that it can keep the thresholds that it has looked up.
_named: "weakref.WeakKeyDictionary[Calibrator, Calibrator]" = weakref.WeakKeyDictionary()


class _Member(NamedTuple):
    """A fitted classifier, its calibrator, and how the outputs of the first are prepared for the second.

    Pickles name this class, and older ones lack the fields that have defaults.
    """

    estimator: Any
    reducer: TruncatedSVD | None
    calibrator: Calibrator
    columns: tuple[int, ...] | None = None
    scale: float = 1.0
    # If `estimator` was refitted on all rows: a fold's classifier, whose scores are like those of the calibration.
    stand_in: Any = None


class AdaTSClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Calibrates any classifier or pipeline, in place of `CalibratedClassifierCV`.

    One calibrator is fitted on the out-of-fold outputs of all rows, and the classifier is then fitted on all rows.
    If a step might transform with labels, each fold gets its own calibrator and their probabilities are averaged.
    Sets, flags and `accept` then go by the majority of the folds.

    Args:
        estimator: the classifier; by default `LinearSVC`. A `FrozenEstimator` is calibrated as it is, on all rows.
        method: a method of `adats_jax.fit`.
        cv: as for `CalibratedClassifierCV`; by default five stratified folds.
        features: by default, the input of the pipeline's last step, or else `X`. Or a function of `X`, or False.
        n_jobs: how many folds to fit at once.
        random_state: the seed of the calibrator.
        positive: the class that `flag` looks for, as for `adats_jax.fit`.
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
            return unrouted_parameters(self._base(), weights, groups) | given, {"groups": groups}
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
            fits = Parallel(self.n_jobs)(delayed(fit_fold)(base, X, labels, for_fit, rows) for rows in trains)
            scores = [
                class_scores(fit, take_rows(base, X, test, trained_on=train), self.classes_)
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
                member = self._calibrate(final, joined, X, per_row, rows)
                # The classifier of all rows is not quite any fold's, and must not be taken for a retrained one.
                stand_in = None if get_tags(base).input_tags.pairwise else fits[-1]
                unchecked = Calibrator(dataclasses.replace(member.calibrator.state, head=None))
                self._members = [member._replace(calibrator=unchecked, stand_in=stand_in)]
        self._thresholded = final if has_own_threshold(final) else None
        self.estimators_ = [member.estimator for member in self._members]
        self.calibrators_ = [member.calibrator for member in self._members]
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(final, name):
                setattr(self, name, getattr(final, name))
        return self

    def _checked(self, X: Any) -> Any:
        """`X` with its columns in the order of the fit. LightGBM would take them by position."""
        check_is_fitted(self)
        return in_order_of(getattr(self, "feature_names_in_", None), X)

    def _outputs(self, member: _Member, X: Any, with_features: bool = False, scorer: Any = None) -> dict[str, Any]:
        """What the member's calibrator is called with. Its features are left out unless they are needed or wanted.

        A `scorer` gives the scores in place of the member's own classifier.
        """
        calibrator = member.calibrator
        classifier, transformed = past_the_transforms(member.estimator, X)
        scored_by = (classifier, transformed) if scorer is None else (scorer, X)
        scores = scaled(class_scores(*scored_by, self.classes_), member.scale)
        if not (calibrator.uses_features or (with_features and calibrator.feature_width)):
            return scores
        features = self._features(classifier, transformed if self.features is None else X)
        return scores | {"features": as_table(features, member.reducer, member.columns, calibrator.feature_names)}

    def _with_class_names(self, member: _Member) -> Calibrator:
        if member.calibrator not in _named:
            names = check_class_names(self.classes_)
            _named[member.calibrator] = Calibrator(member.calibrator.state.with_schema(class_names=names))
        return _named[member.calibrator]

    def _mean(self, method: str, X: Any, **options: Any) -> np.ndarray:
        """The mean of what each member's calibrator answers. There is usually just one."""
        X = self._checked(X)
        total: Any = 0
        for member in self._members:
            outputs = self._outputs(member, X, with_features=method == "novelty")
            total += np.asarray(getattr(self._with_class_names(member), method)(**outputs, **options), np.float64)
        return total / len(self._members)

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
        probabilities = self._mean("predict_proba", X)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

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
            return self._thresholded.predict(self._checked(X))
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_set(self, X: Values, *, coverage: float | None = None, per_class: bool = False) -> np.ndarray:
        """A short list of classes for each row, as from `Calibrator.predict_set`.

        Args:
            X: whatever the classifier takes.
            coverage: the share of sets that should hold the true class; by default 0.95.
            per_class: keep that promise within each true class.

        Returns:
            Booleans, shaped `(rows, classes)`, in the order of `classes_`.

        Examples:
            >>> AdaTSClassifier().fit(features, labels).predict_set(features, coverage=0.9).shape
            (1000, 4)
        """
        sets = self._mean("predict_set", X, coverage=coverage, per_class=per_class) >= 0.5
        if len(self._members) > 1:  # The folds may each put another class first.
            sets[np.arange(len(sets)), self.predict_proba(X).argmax(axis=1)] = True
        return sets

    def accept(self, X: Values, *, accuracy: float = 0.99) -> np.ndarray:
        """Which rows are sure enough to answer with their likeliest class, as from `Calibrator.accept`.

        Args:
            X: whatever the classifier takes.
            accuracy: the share of accepted rows that should be right.

        Returns:
            Booleans, shaped `(rows,)`.

        Examples:
            >>> AdaTSClassifier().fit(features, labels).accept(features, accuracy=0.8).shape
            (1000,)
        """
        return self._mean("accept", X, accuracy=accuracy) > 0.5

    def flag(
        self,
        X: Values,
        *,
        precision: float | None = None,
        recall: float | None = None,
        share: float | None = None,
        positive: int | str | None = None,
    ) -> np.ndarray:
        """Which rows to flag as one class, to meet one target, as from `Calibrator.flag`.

        Args:
            X: whatever the classifier takes.
            precision: at least this share of the flagged rows should be of the class.
            recall: or, at least this share of the class's rows should be flagged.
            share: or, at most this share of all rows should be flagged.
            positive: the class, as one of `classes_`. By default it is that of the fit.

        Returns:
            Booleans, shaped `(rows,)`.

        Examples:
            >>> flagged = AdaTSClassifier().fit(features, labels).flag(features, recall=0.8, positive=2)
            >>> bool(flagged[labels == 2].mean() > 0.8)
            True
        """
        votes = self._mean("flag", X, precision=precision, recall=recall, share=share, positive=positive)
        return votes > 0.5 if recall is None else votes >= 0.5  # A tie goes to the side that the target is safe on.

    def decide(self, X: Values, *, costs: Costs) -> np.ndarray:
        """The action of least expected cost for each row, as from `Calibrator.decide`.

        Args:
            X: whatever the classifier takes.
            costs: `costs[true class][action]`. It is a mapping from each of `classes_`, or a list in their order.

        Returns:
            Indices of actions, shaped `(rows,)`.

        Examples:
            >>> model = AdaTSClassifier().fit(features, labels)
            >>> bool((model.decide(features, costs=1 - np.eye(4)) == model.predict(features)).all())
            True
        """
        probabilities = self.predict_proba(X)
        schema = self._with_class_names(self._members[0]).state.schema
        return (probabilities @ check_costs(costs, schema)).argmin(axis=1)

    def novelty(self, X: Values) -> np.ndarray:
        """How unusual each row is, as from `Calibrator.novelty`.

        Args:
            X: whatever the classifier takes.

        Returns:
            The share of the fit's rows that are more typical than each, shaped `(rows,)`.

        Examples:
            >>> AdaTSClassifier().fit(features, labels).novelty(features).shape
            (1000,)
        """
        return self._mean("novelty", X)

    def monitor(
        self,
        X: Values,
        labels: Values | None = None,
        *,
        class_shares: Shares = None,
        ignore_label: int | str | None = IGNORE_LABEL,
        groups: Values | None = None,
        sample_weight: Values | None = None,
        trust_labels: bool = False,
    ) -> Drift:
        """Whether the rows have drifted from those of the fit, as from `Calibrator.monitor`.

        Args:
            X: at least 50 rows of whatever the classifier takes.
            labels: optional. Each is one of `classes_`, or else `ignore_label`.
            class_shares: as for `Calibrator.monitor`.
            ignore_label: the label of a row that has none.
            groups: as for `Calibrator.monitor`.
            sample_weight: as for `Calibrator.monitor`.
            trust_labels: as for `Calibrator.monitor`.

        Returns:
            What it found; print it. Columns are named as the pipeline's last step knows them.

        Examples:
            >>> AdaTSClassifier().fit(features, labels).monitor(features).kind
            'none'
        """
        X = self._checked(X)
        member = self._members[-1]  # If each fold has its own, the last saw the latest rows.
        calibrator = self._with_class_names(member)
        outputs = self._outputs(member, X, with_features=True, scorer=member.stand_in)
        table = outputs.get("features")
        if self.features is None and isinstance(table, Columns) and table.names == numbered(len(table.names)):
            names = transformed_names(member.estimator)
            if member.reducer is None and len(set(names)) == len(table.names):
                calibrator = Calibrator(calibrator.state.with_schema(feature_names=names))
                outputs["features"] = table._replace(names=names)
        options: Any = {"groups": groups, "sample_weight": sample_weight, "trust_labels": trust_labels}
        return calibrator.monitor(
            **outputs, labels=labels, class_shares=class_shares, ignore_label=ignore_label, **options
        )

    def export_onnx(
        self, path: str | os.PathLike[str], *, classifier: str | os.PathLike[str], **options: object
    ) -> None:
        """Write one ONNX model, from the classifier's inputs to calibrated answers.

        Args:
            path: where to write it.
            classifier: the ONNX model of `estimators_[0]`, as skl2onnx or onnxmltools writes it.
            **options: as for `Calibrator.export_onnx`.

        Examples:
            >>> model = AdaTSClassifier().fit(features, labels)
            >>> model.export_onnx("calibrated.onnx", classifier="classifier.onnx", coverage=0.9)  # doctest: +SKIP
        """
        check_is_fitted(self)
        member, *others = self._members
        obstacles = {
            "each fold has its own classifier; freeze one, and calibrate it on other rows": bool(others),
            "the classifier's margins are huge, and were scaled down; standardise its columns": member.scale != 1,
            "its features were reduced; fit it with features=False": member.reducer is not None,
        }
        for why, is_so in obstacles.items():
            if is_so:
                raise InputError(f"this model cannot be exported, since {why}")
        keywords: Any = options
        self._with_class_names(member).export_onnx(path, classifier=classifier, **keywords)

"""Whatever `CalibratedClassifierCV` fits, `AdaTSClassifier` fits."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils import all_estimators

from adats_jax.sklearn import AdaTSClassifier

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
CODES = np.arange(360) % 3
X = np.abs(RNG.normal(size=(360, 4)) + 2.5 * np.eye(3, 4)[CODES]).round(1).clip(max=4)
Y = np.array(["low", "mid", "high"], object)[CODES]
SEEN, NEW = slice(180), slice(180, None)
QUICK = {"n_estimators": 5, "max_iter": 30, "cv": 2, "Cs": 2, "radius": 3.0, "random_state": 0}


def quick(kind):
    parameters = inspect.signature(kind).parameters
    options = {name: value for name, value in QUICK.items() if name in parameters}
    if "estimators" in parameters:
        return kind([("one", LogisticRegression())], **options)
    if (
        "estimator" in parameters
        and parameters["estimator"].default is inspect.Parameter.empty
        or "SelfTrain" in kind.__name__
    ):
        return kind(LogisticRegression(), **options)
    return kind(**options)


def side_by_side(classifier, features=X, labels=Y, **arguments):
    """Both, or None if scikit-learn's cannot be fitted."""
    try:
        theirs = CalibratedClassifierCV(classifier, cv=2).fit(features[SEEN], labels[SEEN], **arguments)
        theirs.predict_proba(features[NEW])
    except (ValueError, TypeError, AttributeError, IndexError, NotImplementedError):
        return None
    return AdaTSClassifier(classifier, cv=2).fit(features[SEEN], labels[SEEN], **arguments), theirs


def assert_as_good(pair, features=X, labels=Y):
    ours, theirs = (log_loss(labels[NEW], one.predict_proba(features[NEW])) for one in pair)
    assert ours < 1.25 * theirs + 0.05
    assert pair[0].classes_.tolist() == pair[1].classes_.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_every_classifier_of_scikit_learn(frozen, routing):
    fitted, labels = [], CODES > 0 if routing == frozen else Y  # Two classes and three, each frozen and not.
    with sklearn.config_context(enable_metadata_routing=routing):
        for name, kind in all_estimators("classifier"):
            if "Chain" in name or "MultiOutput" in name or ("Threshold" in name and labels is Y):
                continue  # They cannot be fitted on these labels at all.
            classifier, arguments = quick(kind), {}
            if frozen:
                classifier = FrozenEstimator(classifier.fit(X[::-2], labels[::-2]))
            if "sample_weight" in inspect.signature(kind.fit).parameters and not (routing and frozen):
                arguments = {"sample_weight": 1 + np.arange(180) % 2}
                classifier = classifier.set_fit_request(sample_weight=True) if routing else classifier
            if (pair := side_by_side(classifier, labels=labels, **arguments)) is not None:
                ours, theirs = (one.score(X[NEW], labels[NEW]) for one in pair)
                own = pair[0].estimators_[0].score(X[NEW], labels[NEW])
                assert ours > min(own, theirs) - 0.05, name
                assert np.isfinite(pair[0].predict_proba(X)).all(), name
                fitted.append(name)
    assert len(fitted) >= 30


@pytest.mark.external
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_boosting_libraries_with_early_stopping_categories_and_infinities(library):
    module, table = pytest.importorskip(library), pd.DataFrame(X).add_prefix("x")
    table["shop"] = pd.Categorical((np.arange(360) % 300).astype(str))
    if library == "lightgbm":
        classifier, extra = module.LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1), {}
        table.loc[::7, "x3"] = np.inf
    else:
        options = {"enable_categorical": True, "early_stopping_rounds": 3, "n_jobs": 1}
        classifier, extra = module.XGBClassifier(n_estimators=20, **options), {"verbose": False}
    arguments = {"eval_set": [(table[:60], CODES[:60])], "sample_weight": 1 + np.arange(180) % 2, **extra}
    assert_as_good(side_by_side(classifier, table, CODES, **arguments), table, CODES)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = clone(classifier).set_fit_request(**dict.fromkeys(arguments, True))
        assert_as_good(side_by_side(routed, table, CODES, **arguments), table, CODES)
    frozen = FrozenEstimator(classifier.fit(table[SEEN], CODES[SEEN], **arguments))
    assert AdaTSClassifier(frozen).fit(table[NEW], CODES[NEW]).score(table, CODES) > 0.8


def test_array_parameters_huge_margins_and_kernels():
    assert_as_good(side_by_side(RidgeClassifierCV(alphas=np.logspace(-2, 2, 5))))
    huge = FrozenEstimator(SGDClassifier(random_state=0).fit(1e6 * X, Y))
    assert_as_good(side_by_side(huge, 1e6 * X), 1e6 * X)
    by_kernel = AdaTSClassifier(SVC(kernel="precomputed")).fit(X[SEEN] @ X[SEEN].T, Y[SEEN])
    plain = AdaTSClassifier(SVC(kernel="linear"), features=False).fit(X[SEEN], Y[SEEN])
    np.testing.assert_allclose(by_kernel.predict_proba(X[NEW] @ X[SEEN].T), plain.predict_proba(X[NEW]), atol=5e-3)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda svc: svc,
        lambda svc: FrozenEstimator(make_pipeline(StandardScaler(), svc).fit(X[NEW], Y[NEW])),
        lambda svc: GridSearchCV(svc, {"C": [1.0]}, cv=2),
        lambda svc: BaggingClassifier(svc, 1, random_state=0),
    ],
)
def test_one_against_one_gives_what_one_against_the_rest_does(wrap):
    pairwise, plain = (
        AdaTSClassifier(wrap(SVC(decision_function_shape=one))).fit(X[SEEN], Y[SEEN]) for one in ("ovo", "ovr")
    )
    np.testing.assert_allclose(pairwise.predict_proba(X), plain.predict_proba(X), atol=1e-5)


class Recording(LogisticRegression):
    calls = []

    def fit(self, X, y, sample_weight=None, eval_set=None):
        self.calls.append((len(y), None if sample_weight is None else len(sample_weight), eval_set))
        return super().fit(X, y, sample_weight)


def test_arguments_of_fit_reach_the_classifier_with_routing_on_and_off():
    weights, groups, held_out = 1 + np.arange(360) % 2, np.arange(360) // 6, [(X[:5], Y[:5])]
    AdaTSClassifier(Recording(), cv=2).fit(X, Y, sample_weight=weights, eval_set=held_out)
    with sklearn.config_context(enable_metadata_routing=True):
        steps = (
            StandardScaler().set_fit_request(sample_weight=False),
            Recording().set_fit_request(sample_weight=True, eval_set=True),
        )
        AdaTSClassifier(make_pipeline(*steps), cv=2).fit(X, Y, sample_weight=weights, eval_set=held_out)
    assert [call[:2] for call in Recording.calls] == [(360, 360), (180, 180), (180, 180)] * 2
    assert all(call[2] is held_out for call in Recording.calls)
    for routing in (False, True):
        with sklearn.config_context(enable_metadata_routing=routing):
            search = GridSearchCV(LogisticRegression(), {"C": [1.0]}, cv=GroupKFold(2))  # It fails without groups.
            assert AdaTSClassifier(search, cv=GroupKFold(2)).fit(X, Y, groups=groups).score(X, Y) > 0.8
    with sklearn.config_context(enable_metadata_routing=True):
        model = AdaTSClassifier(LogisticRegression(), "temperature", GroupKFold(2))
        assert cross_val_score(model, X, Y, cv=GroupKFold(2), params={"groups": groups}).min() > 0.8


class OnItsOwnColumns(LogisticRegression):
    """Like a boosting library, it takes a DataFrame with anything in it."""

    def fit(self, X, y):
        self.inner_ = make_pipeline(make_column_transformer(("passthrough", [0])), LogisticRegression()).fit(X, y)
        self.classes_ = self.inner_.classes_
        return self

    def decision_function(self, X):
        return self.inner_.decision_function(pd.DataFrame(X, columns=self.inner_.feature_names_in_))


def test_columns_that_only_the_classifier_can_read_are_left_out_of_the_features():
    rows = np.random.default_rng(1).normal(size=(6000, 2))
    labels, table = rows.sum(axis=1) > 0, pd.DataFrame(rows, columns=["seen", "unseen"])
    table = table.assign(
        shop=pd.Categorical(np.arange(6000) % 5000), day=pd.Timestamp("2026-01-01"), ratio=np.r_[np.inf, np.ones(5999)]
    )
    model = pickle.loads(
        pickle.dumps(AdaTSClassifier(OnItsOwnColumns(), "auto", cv=2).fit(table[:2500], labels[:2500]))
    )
    assert model.calibrators_[0].feature_names == ("seen", "unseen", "ratio")
    assert model.score(table, labels) > 0.9
    np.testing.assert_allclose(model.predict_proba(table[:9].to_numpy()), model.predict_proba(table[:9]), atol=1e-5)

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import TunedThresholdClassifierCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import adats_jax
from adats_jax.sklearn import AdaTSClassifier
from tests.classifiers import outputs

TRAIN, TEST = outputs(), outputs(1)
NAMES = np.array(["dog", "cat", "ant", "bee"])


def expected_failures(_):
    reason = "folds, and the test of a gain, count rows, so a weight of 2 is not quite two rows"
    return {f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([AdaTSClassifier(LogisticRegression())], expected_failed_checks=expected_failures)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_it_beats_the_estimator_that_it_replaces():
    tree, losses = DecisionTreeClassifier(max_depth=4, random_state=0), []
    for model in (AdaTSClassifier(tree), CalibratedClassifierCV(tree, ensemble=False)):
        losses.append(
            log_loss(NAMES[TEST.labels], model.fit(TRAIN.features, NAMES[TRAIN.labels]).predict_proba(TEST.features))
        )
    assert losses[0] < 0.95 * losses[1]


def test_a_frozen_pipeline_gives_the_input_of_its_last_step():
    other = outputs(2)
    pipeline = make_pipeline(FunctionTransformer(lambda X: X[:, 3:]), DecisionTreeClassifier(max_depth=2))
    model = AdaTSClassifier(FrozenEstimator(pipeline.fit(other.features, other.labels)), "auto")
    seen, new = (pipeline.predict_proba(rows.features) for rows in (TRAIN, TEST))
    plain = adats_jax.fit(None, TRAIN.labels, TRAIN.features[:, 3:], probabilities=seen, method="auto")
    expected = plain.predict_proba(probabilities=new, features=TEST.features[:, 3:])
    np.testing.assert_allclose(
        model.fit(TRAIN.features, TRAIN.labels).predict_proba(TEST.features), expected, atol=1e-5
    )


def test_a_step_that_reads_labels_cannot_leak_them():
    rng = np.random.default_rng(0)
    noise, labels = rng.normal(size=(600, 2000)), rng.integers(2, size=600)
    model = AdaTSClassifier(make_pipeline(SelectKBest(k=30), LogisticRegression()), "auto")
    with pytest.warns(adats_jax.CalibrationWarning, match="no better than chance"):
        model.fit(noise[:300], labels[:300])
    assert log_loss(labels[300:], model.predict_proba(noise[300:])) < 0.71


def test_tables_with_gaps_and_sparse_text():
    table = pd.DataFrame(
        {"a": np.where(TRAIN.features[:, 0] > 1, np.nan, 1), "b": pd.Categorical(NAMES[TRAIN.logits.argmax(1)])}
    )
    model = AdaTSClassifier(HistGradientBoostingClassifier(max_iter=3), cv=2).fit(
        table, TRAIN.labels, groups=np.arange(1000) // 2
    )
    assert model.calibrators_[0].feature_names == ("a", "b")
    assert model.score(table, TRAIN.labels) > 0.55
    texts = [f"{NAMES[label]} word{row} other{row}" for row, label in enumerate(TRAIN.logits.argmax(axis=1))]
    model = AdaTSClassifier(make_pipeline(TfidfVectorizer(), MultinomialNB()), cv=2).fit(texts, TRAIN.labels)
    assert model.calibrators_[0].feature_width == 128
    assert model.predict(["cat"]).tolist() == [1]


@pytest.mark.parametrize("wrap", [FrozenEstimator, lambda tuned: make_pipeline(FunctionTransformer(), tuned)])
def test_a_tuned_threshold_keeps_its_operating_point(wrap):
    rare = (TRAIN.labels == 0) & (np.arange(1000) % 3 == 0)
    tuned = TunedThresholdClassifierCV(LogisticRegression(), cv=2, thresholds=10).fit(TRAIN.features, rare)
    model = AdaTSClassifier(wrap(tuned), "temperature", cv=2).fit(TRAIN.features, rare)
    np.testing.assert_array_equal(model.predict(TEST.features), tuned.predict(TEST.features))
    assert model.predict(TEST.features).sum() > 3 * model.predict_proba(TEST.features).argmax(axis=1).sum()

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier

import adats_jax
from tests.classifiers import log_loss_of, needs_shared, outputs, shared_table

CLEAN, TEST = outputs(), outputs(1, rows=3000)


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(random_state=0),
        RandomForestClassifier(10, random_state=0),
        KNeighborsClassifier(),
        GaussianNB(),
    ],
)
def test_zeros_from_a_model_get_a_floor(model):
    train, copies = outputs(2), 300 if isinstance(model, GaussianNB) else 1  # Copies make naive Bayes underflow.
    model.fit(np.tile(train.features, copies), train.labels)
    seen, new = (model.predict_proba(np.tile(rows.features, copies)) for rows in (CLEAN, TEST))
    assert (seen[range(1000), CLEAN.labels] == 0).any()

    def smoothed(probabilities, labels, log_temperature):
        return -log_softmax(np.log(probabilities + 1e-12) / np.exp(log_temperature), axis=1)[
            range(len(labels)), labels
        ].mean()

    best = minimize_scalar(lambda value: smoothed(seen, CLEAN.labels, value), bounds=(-3, 6)).x
    for method in ("temperature", "adats"):
        calibrator = adats_jax.fit(probabilities=seen, labels=CLEAN.labels, method=method)
        calibrated = calibrator.predict_proba(probabilities=new)
        assert adats_jax.evaluate(calibrated, TEST.labels)["nll"] <= 1.002 * smoothed(new, TEST.labels, best)
        assert calibrator.summary.rows == 1000
        assert (calibrated.argmax(axis=1) == new.argmax(axis=1)).all()


@needs_shared
def test_few_rows_move_the_floor_only_on_evidence():
    seen, new = shared_table("ada", "forest", 200)
    calibrator = adats_jax.fit(probabilities=seen["probabilities"], labels=seen["labels"], method="temperature")
    assert log_loss_of(calibrator.predict_proba(probabilities=new["probabilities"]), new["labels"]) < 0.376

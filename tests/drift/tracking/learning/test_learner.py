import warnings

import jax
import numpy as np
import onnxruntime
import pytest
from scipy import optimize
from scipy.special import log_softmax

import adats_jax
from adats_jax.drift.experts import Examples, ExpertFamily
from tests.classifiers import fitted, outputs
from tests.drift.tracking.streams import frozen, frozen_on_rare_positives, period, rare_positives, serve

LOGITS, FEATURES, LABELS = period(np.random.default_rng(5), 2000)


def test_an_update_finds_the_mode_and_curvature_of_the_posterior():
    rng, family = np.random.default_rng(0), ExpertFamily(np.ones(3), 2, np.array([[0.75, 2.5, 0.75]]))
    logs, covariates = log_softmax(LOGITS[:200], axis=1), np.float32(np.c_[np.ones(200), FEATURES[:200, 3]])
    targets, weights = np.eye(3, dtype="f4")[np.maximum(LABELS[:200], np.arange(200) % 3)], rng.random(200)
    belief, _ = family.update(family.prior, Examples(logs, covariates, targets, weights))

    def loss(parameters):
        scaled = (1 + parameters[0]) * logs + covariates @ parameters[1:].reshape(3, 2).T
        nll = -weights @ (targets * jax.nn.log_softmax(scaled)).sum(axis=1)
        return nll + (parameters**2 / family.prior.covariances[-1].diagonal()).sum() / 2

    with jax.enable_x64():
        mode = optimize.minimize(jax.jit(jax.value_and_grad(loss)), np.zeros(7), jac=True).x
        covariance = np.linalg.inv(jax.jit(jax.hessian(loss))(mode))
        assert loss(belief.means[-1]) - loss(mode) < 0.01  # In nats.
    np.testing.assert_allclose(belief.covariances[-1], covariance, atol=0.06)


@pytest.mark.parametrize(
    ("method", "drift", "ratio"),
    [("auto", {"bias": 3}, 0.6), ("auto", {"tilt": 4}, 0.7), ("temperature", {"sharpness": 0.2}, 0.85)],
)
def test_it_learns_what_moved_and_keeps_the_class_if_its_parent_does(method, drift, ratio):
    run = serve(lambda step: drift, 8, method=method)
    calibrator = run.tracker.calibrator
    keeps_class = (calibrator.predict_proba(LOGITS, FEATURES).argmax(axis=1) == LOGITS.argmax(axis=1)).all()
    assert run.nll_ratio < ratio
    assert keeps_class == calibrator.keeps_class == (method == "temperature")
    assert calibrator.uses_features == (method != "temperature")


def test_without_labels_it_is_the_original_fit():
    parent, rows = fitted("adats"), outputs(1)[::2]
    tracker = adats_jax.Tracker(parent)
    tracker.observe(*rows, ids=range(1000), period=0)
    np.testing.assert_allclose(tracker.calibrator.predict_proba(*rows), parent.predict_proba(*rows), atol=1e-5)
    sets = [one.predict_set(*rows, coverage=0.9) for one in (tracker.calibrator, parent)]
    assert (sets[0] == sets[1]).all()
    assert tracker.calibrator.threshold(0.85) == pytest.approx(parent.threshold(0.85))
    low, high = tracker.history()[0]["accuracy_interval"]
    assert high - low > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("method", ["adats", "auto"])
def test_its_calibrator_saves_exports_and_compiles_once(method, tmp_path):
    traces, logits = [], LOGITS[:50].copy()
    logits[::3, 1] = -np.inf

    @jax.jit
    def answers(calibrator):
        traces.append(1)
        rows = logits, FEATURES[:50]
        return [
            calibrator.predict_proba(*rows),
            calibrator.predict_set(*rows, coverage=0.9),
            calibrator.accept(*rows, accuracy=0.7),
            calibrator.flag(*rows, positive=1),
        ]

    before = answers(adats_jax.Tracker(frozen(method)).calibrator)
    serve(lambda step: {"bias": 2}, 4, 1.0, method=method).tracker.calibrator.save(tmp_path / "tracked.adats")
    calibrator = adats_jax.load(tmp_path / "tracked.adats")
    after = answers(calibrator)
    assert len(traces) == 1
    assert np.abs(after[0] - before[0]).max() > 0.1
    assert not after[0][::3, 1].any()
    calibrator.export_onnx(tmp_path / "model.onnx", coverage=0.9, accuracy=0.7, recall=0.9, positive=1)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = ["probabilities", "prediction_set", "accepted", "flagged"]
    served = session.run(names, {"logits": logits, "features": FEATURES[:50]})
    for ours, theirs in zip(after, served, strict=True):
        np.testing.assert_allclose(theirs, ours, atol=1e-4)
    with pytest.warns(adats_jax.CalibrationWarning, match="holds a coverage of 0.9"):
        calibrator.predict_set(logits, FEATURES[:50], coverage=0.8)
    with pytest.warns(adats_jax.CalibrationWarning, match="nothing of what the tracker learnt"):
        adapted = calibrator.adapt(LOGITS, FEATURES)
    for restarted in (adats_jax.Tracker(calibrator).calibrator, adapted):
        np.testing.assert_allclose(restarted.predict_proba(logits, FEATURES[:50]), before[0], atol=1e-4)


@pytest.mark.slow
def test_rare_classes_are_pooled_and_many_labels_are_thinned():
    rng, shares = np.random.default_rng(0), np.log(1 / np.arange(1, 301))

    def rows(bias):
        logits = np.float32(2 * rng.normal(size=(3000, 300)) + shares)
        return logits, (logits + bias * (np.arange(300) == 5) + rng.gumbel(size=logits.shape)).argmax(axis=1)

    tracker, (logits, labels) = adats_jax.Tracker(adats_jax.fit(*rows(0), method="auto")), rows(3)
    for step in range(2):
        tracker.observe(logits, ids=3000 * step + np.arange(3000), period=step)
        tracker.label(3000 * step + np.arange(3000), labels)
    assert tracker.calibrator.predict_proba(logits)[:, 5].mean() == pytest.approx(np.mean(labels == 5), rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("others", ["none", "complaints", "complaints and an audit"])
def test_labels_for_the_highest_scores_do_not_raise_the_mean_probability(others):
    rng, tracker, means = np.random.default_rng(1), adats_jax.Tracker(frozen_on_rare_positives()), []
    for step in range(6):
        logits, features, labels = rare_positives(rng, 2000)
        chance = {"none": 0, "complaints": 0.5 * labels, "complaints and an audit": 0.03 + 0.5 * labels}[others]
        chance = np.where(logits > np.quantile(logits, 0.98), 1, chance)
        known = np.flatnonzero(rng.random(2000) < chance)
        tracker.observe(logits, features, ids=2000 * step + np.arange(2000), period=step)
        given = 2000 * step + known, labels[known], None if others == "none" else chance[known]
        if others == "complaints":
            with pytest.warns(adats_jax.CalibrationWarning, match="as complaints are"):
                tracker.label(*given)
        else:
            tracker.label(*given)
        means.append(tracker.calibrator.predict_proba(logits, features)[:, 1].mean())
    last = tracker.history()[-1]
    assert np.mean(means) == pytest.approx(0.019, abs=0.005)
    assert (last["represented"] == 1) == ("audit" in others)
    assert last["accuracy_interval"][0] <= np.mean((logits > 0) == labels) <= last["accuracy_interval"][1]


@pytest.mark.slow
def test_labels_for_the_highest_scores_do_not_lower_the_recall():
    rng, tracker = np.random.default_rng(1), adats_jax.Tracker(frozen_on_rare_positives())
    for step in range(6):
        logits, features, labels = rare_positives(rng, 2000)
        top = np.argsort(-logits)[:100]
        tracker.observe(logits, features, ids=2000 * step + np.arange(2000), period=step)
        tracker.label(2000 * step + top, labels[top] | (rng.random(100) < 0.4))  # More are positive than before.
    logits, features, labels = rare_positives(rng, 50_000)
    assert tracker.calibrator.flag(logits, features)[labels == 1].mean() > 0.88


def test_to_label_favours_unsure_rows_and_its_chances_undo_that():
    tracker, correct = adats_jax.Tracker(frozen()), LOGITS.argmax(axis=1) == LABELS
    tracker.observe(3 * LOGITS, FEATURES, ids=range(2000), period=0)
    asked = tracker.to_label(700)
    assert len(set(asked)) == 700
    assert (tracker.to_label(700) == asked).all()
    tracker.label(asked, LABELS[asked])
    assert correct[asked].mean() < correct.mean() - 0.07
    assert tracker.history()[0]["accuracy"] == pytest.approx(correct.mean(), abs=0.03)
    assert sorted([*asked, *tracker.to_label(5000)]) == list(range(2000))


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", ["complaints, then asked", "complaints and random", "half of the asked", "asked in vain"]
)
def test_labels_from_two_sources_give_an_interval_that_holds(how):
    held = []
    for seed in range(10):
        rng, tracker = np.random.default_rng(seed), adats_jax.Tracker(frozen("temperature"))
        logits, _, labels = period(rng, 2000, sharpness=0.5)
        tracker.observe(logits, ids=range(2000), period=0)
        correct, chosen = logits.argmax(axis=1) == labels, rng.choice(2000, 200, replace=False)
        if how.startswith("complaints"):
            complaints = np.flatnonzero(~correct & (rng.random(2000) < 0.4))
            with pytest.warns(adats_jax.CalibrationWarning, match="in period 0"):
                tracker.label(complaints, labels[complaints], 0.4)
        asked = chosen if "random" in how else tracker.to_label(400)
        chosen = chosen if "vain" in how else asked[: 400 if "then" in how else 200]
        tracker.label(chosen, labels[chosen])
        (record,) = tracker.history()
        low, high = record["accuracy_interval"]
        held.append(low < correct.mean() < high < low + 0.17)
    assert sum(held) >= 8


def test_labels_that_contradict_the_fit_count_as_drift():
    history = serve(lambda step: {"sharpness": 0.2 if step == 2 else 1}, 4, 1.0).tracker.history()
    assert [one["drift"] for one in history] == ["none", "none", "labels", "none"]


def test_propensities_that_are_too_small_get_a_warning():
    tracker = adats_jax.Tracker(frozen())
    tracker.observe(LOGITS, FEATURES, ids=range(2000), period=0)
    with pytest.warns(adats_jax.CalibrationWarning, match="stand for 10,000 of 2,000 rows"):
        tracker.label(range(1000), LABELS[:1000], 0.1)


def test_labels_of_one_predicted_class_stand_for_that_class_alone():
    tracker, chosen = adats_jax.Tracker(frozen()), np.flatnonzero(LOGITS.argmax(axis=1) == 1)[:100]
    tracker.observe(LOGITS, FEATURES, ids=range(2000), period=0)
    tracker.label(chosen, LABELS[chosen])
    (record,) = tracker.history()
    assert record["represented"] == pytest.approx(np.mean(LOGITS.argmax(axis=1) == 1))
    assert record["coverage"] is None


@pytest.mark.slow
def test_one_bad_period_is_not_smoothed_away():
    run = serve(lambda step: {"sharpness": -0.3 if step == 14 else 1}, 30, 0.15, method="temperature")
    low, high = run.tracker.history()[14]["accuracy_interval"]
    assert low <= run.accuracies[14] <= high < 0.5


@pytest.mark.slow
def test_accept_follows_the_labels_as_they_were_served():
    calibrator = serve(lambda step: {"sharpness": 0.4}, 10, 1.0).tracker.calibrator
    logits, features, labels = period(np.random.default_rng(9), 20_000, sharpness=0.4)
    rates = [
        (one.predict_proba(logits, features).argmax(axis=1) == labels)[
            one.accept(logits, features, accuracy=0.6)
        ].mean()
        for one in (frozen(), calibrator)
    ]
    assert rates[0] < 0.55
    assert rates[1] >= 0.6
    with pytest.warns(adats_jax.CalibrationWarning, match="tracker's labels can promise"):
        assert calibrator.threshold(0.99) == np.inf


@pytest.mark.slow
def test_every_decision_follows_the_drift_at_the_trackers_own_targets():
    calibrator = serve(
        lambda step: {"sharpness": 0.4, "bias": 1, "rows": 1000}, 8, coverage=0.8, recall=0.8
    ).tracker.calibrator
    logits, features, labels = period(np.random.default_rng(9), 10_000, sharpness=0.4, bias=1)
    is_label = labels[:, None] == np.arange(3)
    with warnings.catch_warnings(action="error"):
        assert calibrator.predict_set(logits, features)[is_label].mean() == pytest.approx(0.8, abs=0.04)
        assert calibrator.flag(logits, features, positive=0)[labels == 0].mean() == pytest.approx(0.8, abs=0.05)
        assert 0.06 < calibrator.flag(logits, features, share=0.1, positive=0).mean() < 0.11
        by_class = calibrator.predict_set(logits, features, per_class=True)
    assert ((by_class & is_label).sum(axis=0) / is_label.sum(axis=0)).min() > 0.74
    with pytest.warns(adats_jax.CalibrationWarning, match="precision is what its probabilities expect"):
        flagged = calibrator.flag(logits, features, precision=0.7, positive=0)
    assert np.mean(labels[flagged] == 0) == pytest.approx(0.7, abs=0.04)


def test_a_few_labels_give_coverage_a_wide_interval():
    tracker, covered = adats_jax.Tracker(frozen()), np.flatnonzero(LOGITS.argmax(axis=1) == LABELS)
    tracker.observe(LOGITS, FEATURES, ids=range(2000), period=0)
    tracker.label(covered[:8], LABELS[covered[:8]])
    low, high = tracker.history()[0]["coverage_interval"]
    assert low < 0.7
    assert high > 0.95

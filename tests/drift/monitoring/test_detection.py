import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import adats_jax
from tests import populations
from tests.classifiers import fit, fitted, logits_of, nll, outputs
from tests.drift.drifted_rows import TEST
from tests.populations import KINDS, draws, inputs, unlabelled


@pytest.mark.parametrize("damage", ["rotated", "shuffled"])
def test_broken_features_are_reported_and_no_longer_trusted(damage):
    features = TEST.features @ stats.ortho_group.rvs(12, random_state=0) if damage == "rotated" else TEST.features[::-1]
    broken, calibrator = TEST._replace(features=features), fitted("auto")
    drift, adapted = calibrator.monitor(broken.logits, features), calibrator.adapt(broken.logits, features)
    assert (drift.kind, drift.features_broken) == ("inputs", True)
    assert "same encoder" in drift.advice
    assert not adapted.uses_features
    assert nll(adapted, broken) == nll(fitted("temperature"), TEST)
    assert adapted.adapt(TEST.logits, TEST.features).uses_features


@pytest.mark.parametrize("constant", [0, 7.3])
def test_a_column_that_was_constant_is_watched(constant):
    def with_column(rows, values):
        return np.c_[rows.features, np.broadcast_to(values, len(rows.labels))].astype(np.float32)

    calibrator = fit(*outputs()[:2], with_column(outputs(), constant), "temperature")
    stray = np.where(np.arange(3000) < 3, 40, constant)
    kinds = [calibrator.monitor(TEST.logits, with_column(TEST, one)).kind for one in (np.float16(constant), stray, 40)]
    assert kinds == ["none", "none", "inputs"]


def test_a_few_large_groups_get_no_all_clear_and_still_show_broken_features():
    logits, features = (array.reshape(10, 300, -1) for array in TEST[::2])
    assert "worth only 10 independent" in fitted("adats").monitor(logits, features, groups=range(10)).advice
    assert fitted("adats").monitor(logits, features[::-1], groups=range(10)).features_broken


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS.values(), populations.few_inputs])
def test_without_drift_alarms_are_rare_and_the_interval_holds(kind):
    alarms, held, widths = [], [], []
    for seed, calibration in enumerate(draws(kind, 2000, 20)):
        calibrator = adats_jax.fit(**calibration, method="temperature")
        for batch in (kind(np.random.default_rng([seed, number, 3]), 1000) for number in range(5)):
            drift, predicted = calibrator.monitor(**unlabelled(batch)), calibrator.predict_proba(**inputs(batch))
            accuracy = np.average(predicted.argmax(axis=1) == batch["labels"], weights=batch.get("sample_weight"))
            low, high = drift.accuracy_interval
            alarms.append(drift.kind != "none")
            held.append(low <= accuracy <= high)
            widths.append(high - low)
    assert np.mean(alarms) <= 0.02
    assert np.mean(held) >= 0.95 - 2 * np.sqrt(0.95 * 0.05 / 100)
    assert np.mean(widths) < (0.22 if kind.__name__ in ("groups", "weights", "copies") else 0.08)


def clips(seed):
    """A dozen nearly equal frames of each of 80 clips."""
    rng, features = np.random.default_rng(seed), outputs(seed, rows=80).features
    frames = np.repeat(features, 12, axis=0) + 0.05 * rng.normal(size=(960, features.shape[1]))
    return logits_of(frames), frames, np.repeat([f"clip {number}" for number in range(80)], 12)


def test_grouped_batches_raise_false_alarms_only_without_their_groups():
    calibrator, batches = fitted("adats"), [clips(seed) for seed in range(100, 140)]
    told = [calibrator.monitor(logits, features, groups=ids).kind != "none" for logits, features, ids in batches]
    untold = [calibrator.monitor(logits, features).kind != "none" for logits, features, _ in batches[:10]]
    assert np.mean(told) <= 0.05
    assert np.mean(untold) > 0.8
    logits, features, ids = batches[0]
    assert not calibrator.adapt(logits, features, groups=ids).summary.adaptation
    assert calibrator.monitor(logits, features + 3, groups=ids).kind == "inputs"
    by_axis = calibrator.monitor(logits.reshape(80, 12, -1), features.reshape(80, 12, -1))
    assert by_axis.input_drift == pytest.approx(calibrator.monitor(logits, features, groups=ids).input_drift)


def rounded(rng, share):
    """20,000 rows whose scores are right at a share of 0.3, and have two decimals."""
    labels = rng.random(20_000) < share
    return expit(2 * rng.normal(2 * labels - 1) + np.log(0.3 / 0.7)).round(2), labels


@pytest.mark.parametrize("seed", range(5))
def test_rounded_scores_show_a_moved_share(seed):
    rng = np.random.default_rng(seed)
    (seen, labels), (new, new_labels) = rounded(rng, 0.3), rounded(rng, 0.42)
    drift = adats_jax.fit(probabilities=seen, labels=labels, method="temperature").monitor(probabilities=new)
    low, high = drift.accuracy_interval
    assert drift.kind == "classes"
    assert drift.class_shares[1] == pytest.approx(0.42, abs=0.02)
    assert low <= np.mean((new > 0.5) == new_labels) <= high < low + 0.02


@pytest.mark.filterwarnings("ignore:these features had no missing values")
def test_one_row_that_lacks_a_category_raises_no_alarm():
    def rows(seed):
        logits, labels, features = outputs(seed)
        table = pd.DataFrame(features).add_prefix("x").assign(city=np.where(features[:, 0] > 0, "Oslo", "Lima"))
        return logits, labels, table

    calibrator = adats_jax.fit(*rows(0), method="temperature")
    logits, _, table = rows(1)
    table.loc[0, "city"] = None
    drift = calibrator.monitor(logits, table)
    assert (drift.kind, drift.features_broken) == ("none", False)

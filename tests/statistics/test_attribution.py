"""An alarm says what moved."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import adats_jax
from tests.classifiers import fit, multilabel, outputs
from tests.drift.days import day, fitted_on_a_month, logit_of

TODAY, _ = day(np.random.default_rng(1))
FAULTS = {
    "larger units": ("distance", 100 * TODAY.distance),
    "smaller units": ("distance", TODAY.distance / 100),
    "Celsius": ("temperature", (TODAY.temperature - 32) / 1.8),
    "stuck at its mean": ("gate", 20.0),
    "often missing": ("distance", TODAY.distance.mask(TODAY.index % 3 == 0)),
    "one category": ("carrier", "north"),
    "renamed categories": ("carrier", TODAY.carrier + " airlines"),
}


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_column_is_named_first_though_the_classifier_read_it_too(fault):
    column, values = FAULTS[fault]
    broken = TODAY.assign(**{column: values})
    drift = fitted_on_a_month().monitor(logit_of(broken), broken)
    assert drift.kind == "inputs"
    assert drift.moved_columns[0] == column
    assert drift.advice.startswith(f"Check column '{column}'")
    assert drift.class_shares is None


def test_a_stuck_column_is_found_however_much_its_days_differ_and_a_column_of_the_day_is_not():
    def with_columns(table, rng, number):
        height = rng.lognormal(rng.normal(), 1, len(table)) * (rng.random(len(table)) < rng.uniform(0.2, 0.9))
        return table.assign(height=np.where(rng.random(len(table)) < 0.1, np.nan, height), weekday=number % 7)

    rng = np.random.default_rng(0)
    tables, labels = zip(*(day(rng, 100) for _ in range(40)), strict=True)
    table = pd.concat([with_columns(one, rng, number) for number, one in enumerate(tables)])
    calibrator = fit(logit_of(table), np.concatenate(labels), table, "temperature")
    today = with_columns(TODAY, rng, 3)
    assert calibrator.monitor(logit_of(today), today).moved_columns == []
    assert calibrator.monitor(logit_of(today), today.assign(height=0 * today.height)).moved_columns == ["height"]


def test_columns_come_worst_first():
    broken = TODAY.assign(gate=TODAY.gate + 10, load=TODAY.load + 8)
    assert fitted_on_a_month().monitor(logit_of(TODAY), broken).moved_columns == ["load", "gate"]


def test_a_classifier_with_other_class_weights_is_called_that():
    calibrator = fitted_on_a_month()
    drift = calibrator.monitor(logit_of(TODAY) + 1.5, TODAY)
    assert (drift.kind, drift.moved_columns, drift.has_estimate) == ("scores", [], False)
    assert drift.advice.startswith("Fit a new calibrator")


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_a_new_last_layer_on_the_same_features_is_a_changed_classifier(is_multilabel):
    clean, new = (multilabel(seed) if is_multilabel else outputs(seed) for seed in range(2))
    calibrator = fit(*clean, "temperature", multilabel=is_multilabel)
    drift = calibrator.monitor(new.logits + np.float32([3, 0, 0, 0]), new.features)
    assert (drift.kind, drift.features_broken) == ("scores", False)


@pytest.mark.parametrize("is_embedding", [False, True])
def test_a_wide_array_has_its_columns_named_by_index_unless_a_linear_head_reads_it(is_embedding):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, 40))
    logit = features[:, 0] + (features[:, 1] if is_embedding else features[:, 1] * features[:, 2])
    calibrator = fit(logit[:2000], rng.random(2000) < expit(logit[:2000]), features[:2000], "temperature")
    features[:, 7] += 6
    drift = calibrator.monitor(logit[2000:], features[2000:])
    assert drift.kind == "inputs"
    assert drift.moved_columns == ([] if is_embedding else [7])


@pytest.mark.slow
def test_the_command_names_and_plots_the_column_as_text(adats, tmp_path):
    name = "<b>$load$"
    rng = np.random.default_rng(0)
    tables = [day(rng, 1000) for _ in range(2)]
    frames = [table.rename(columns={"load": name}) for table, _ in tables]
    fit(logit_of(tables[0][0]), tables[0][1], frames[0], "temperature").save(tmp_path / "model.adats")
    frames[0].assign(**{name: 50 * frames[0][name], "logit": logit_of(tables[0][0])}).to_csv(tmp_path / "a.csv")
    command = "monitor", tmp_path / "model.adats", tmp_path / "a.csv"
    (found,) = json.loads(adats(*command, "--json")[1])
    assert (found["moved_columns"], found["class_shares"]) == ([name], None)
    assert adats(*command, "--report", tmp_path / "a.html", "--fail-on-drift")[0] == 3
    page = (tmp_path / "a.html").read_text()
    assert "Columns that moved" in page
    assert name not in page


def test_with_every_label_the_accuracy_is_one_figure():
    table, labels = day(np.random.default_rng(1))
    said = str(fitted_on_a_month().monitor(logit_of(table), table, labels=labels))
    assert f"Accuracy on these 400 rows: {np.mean((logit_of(table) > 0) == labels):.1%}." in said
    assert "interval" not in said


def test_without_features_one_segment_is_not_taken_for_other_shares():
    rng = np.random.default_rng(0)
    logit = rng.normal(-1, 1.5, 12_000)
    labels = rng.random(len(logit)) < expit(logit)
    calibrator = adats_jax.fit(logit[:4000], labels[:4000])
    # The scores of such a segment are just those of other class shares, though its probabilities are right as they are.
    segment = logit[4000:][rng.random(8000) < 0.3 + 0.7 * expit(logit[4000:])]
    with pytest.warns(adats_jax.CalibrationWarning, match="cannot tell other class shares from another segment"):
        adapted = calibrator.adapt(segment)
    np.testing.assert_allclose(adapted.predict_proba(segment), calibrator.predict_proba(segment), atol=1e-6)
    assert "Use adapt" not in calibrator.monitor(segment).advice

    is_kept = labels[4000:] | (rng.random(8000) < 0.3)
    skewed, truth = logit[4000:][is_kept], labels[4000:][is_kept]
    told = calibrator.adapt(skewed, class_shares=[1 - truth.mean(), truth.mean()])
    for informed in (told, calibrator.adapt(skewed, labels=truth)):
        assert informed.predict_proba(skewed)[:, 1].mean() == pytest.approx(truth.mean(), abs=0.03)

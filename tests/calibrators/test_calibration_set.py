"""Stacked batches, counts and percentages give the result of the plain rows, or a message that says what to do."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import adats_jax
from tests.classifiers import fitted, outputs

CLEAN = outputs()
SAID = softmax(CLEAN.logits, axis=1)


@pytest.mark.parametrize("container", [np.array, list])
@pytest.mark.parametrize("batches", [4, 10])
def test_stacked_batches_are_refused(batches, container):
    logits, labels, features = (container(np.split(array, batches)) for array in CLEAN)
    with pytest.raises(adats_jax.InputError, match=f"only {batches} independent groups. Are these batches"):
        adats_jax.fit(logits, labels, features)
    with pytest.raises(adats_jax.InputError, match="Are these batches"):
        fitted("temperature").monitor(logits)
    with pytest.raises(adats_jax.InputError, match="Are these batches"):
        adats_jax.Tracker(fitted("temperature")).observe(logits, ids=range(1000))
    with pytest.raises(adats_jax.InputError, match="Are these batches"):
        adats_jax.compare(CLEAN._asdict(), {"logits": logits, "labels": labels, "features": features})
    assert adats_jax.fit(logits, labels, groups=range(batches), method="temperature").summary.rows == 1000
    assert fitted("temperature").predict_proba(logits).shape == (batches, 1000 // batches, 4)


def test_many_large_batches_are_refused_and_as_many_short_sentences_are_not():
    logits, labels, _ = outputs(rows=40 * 64)
    with pytest.raises(adats_jax.InputError, match="Are these batches"):
        adats_jax.fit(np.split(logits, 40), np.split(labels, 40))
    assert (
        adats_jax.fit(np.split(CLEAN.logits, 40), np.split(CLEAN.labels, 40), method="temperature").summary.rows == 1000
    )


def test_a_few_images_with_their_channels_first_are_no_batches():
    logits = np.moveaxis(CLEAN.logits.reshape(4, 10, 25, 4), -1, 1)
    calibrator = adats_jax.fit(logits, CLEAN.labels.reshape(4, 10, 25), class_axis=1, method="temperature")
    assert calibrator.summary.temperature == pytest.approx(fitted("temperature").summary.temperature)


def test_several_draws_are_to_be_averaged():
    with pytest.raises(adats_jax.InputError, match="several draws.*average their probabilities"):
        adats_jax.fit(np.stack([CLEAN.logits] * 5), CLEAN.labels)


def rounded_scores():
    rng = np.random.default_rng(0)
    margin = rng.normal(-1, 1.5, 20_000)
    return pd.DataFrame({"prob": expit(margin).round(1), "label": rng.random(20_000) < expit(margin - 0.7)})


@pytest.mark.slow
def test_counts_as_weights_are_refused_and_as_counts_give_the_plain_rows(adats, tmp_path):
    rows = rounded_scores()
    grouped = rows.groupby(["prob", "label"]).size().rename("n").reset_index()
    given = {"probabilities": grouped["prob"], "labels": grouped["label"]}
    with pytest.raises(adats_jax.InputError, match="counts="):
        adats_jax.fit(**given, sample_weight=grouped["n"])
    grouped.to_csv(tmp_path / "a.csv")
    command = "fit", tmp_path / "a.csv", "-o", tmp_path / "model.adats"
    assert "(--counts)" in adats(*command, "--weights", "n")[2]
    assert adats(*command, "--counts", "n")[0] == 0

    scored = json.loads(adats("evaluate", tmp_path / "a.csv", "--counts", "n", "--json")[1])
    assert scored["accuracy"] == pytest.approx(adats_jax.evaluate(rows["prob"], rows["label"])["accuracy"])

    plain = adats_jax.fit(probabilities=rows["prob"], labels=rows["label"])
    expected = plain.predict_proba(probabilities=rows["prob"])
    for calibrator in (adats_jax.fit(**given, counts=grouped["n"]), adats_jax.load(tmp_path / "model.adats")):
        assert calibrator.summary.rows == 20_000
        np.testing.assert_allclose(calibrator.predict_proba(probabilities=rows["prob"]), expected, atol=1e-3)
        assert calibrator.threshold(0.9) == pytest.approx(plain.threshold(0.9), abs=0.01)


def test_whole_weights_on_rows_that_were_not_grouped_are_weights():
    rows = rounded_scores()[:500]
    weights = np.where(rows["label"], 1, 10)
    calibrator = adats_jax.fit(probabilities=rows["prob"], labels=rows["label"], sample_weight=weights)
    assert calibrator.summary.rows == 500


@pytest.mark.parametrize(
    ("count", "message"), [(0.5, "whole numbers"), (-1, "whole numbers"), (0, "no weight"), (1e15, "past the limit")]
)
def test_bad_counts_name_their_cause(count, message):
    with pytest.raises(adats_jax.InputError, match=message):
        adats_jax.fit(*CLEAN, counts=np.full(1000, count))


@pytest.mark.parametrize("role", ["logits", "probabilities"])
@pytest.mark.parametrize("scores", [100 * SAID, (100 * SAID).round(), (255 * SAID).astype(np.uint8)])
def test_percentages_get_a_message_that_says_to_divide(scores, role):
    with pytest.raises(adats_jax.InputError, match="divide each row by its sum"):
        adats_jax.fit(**{role: scores}, labels=CLEAN.labels)
    with pytest.raises(adats_jax.InputError, match="divide each row by its sum"):
        fitted("temperature").predict_proba(**{role: scores})

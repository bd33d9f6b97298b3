"""The default claims and learns no more than its rows support. Each test needs one rule that holds it back."""

import numpy as np
import pytest
from scipy.special import expit, softmax

import adats_jax
from benchmarks.defaults import read_tasks
from benchmarks.summaries import intervals_hold
from tests import populations
from tests.classifiers import (
    SHARED,
    calibrated_margins,
    fitted,
    log_loss_of,
    needs_shared,
    nll,
    noise_only,
    outputs,
    shared_table,
)
from tests.populations import inputs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")]


def drawn_from(truth, rng):
    return (truth + rng.gumbel(size=truth.shape)).argmax(axis=1)


def test_few_rows_leave_a_calibrated_classifier_nearly_as_it_was():
    margins, labels = calibrated_margins(99, 20_000)
    fits = (adats_jax.fit(*calibrated_margins(seed, 200)) for seed in range(20))
    losses = [log_loss_of(one.predict_proba(margins), labels) for one in fits]
    assert np.mean(losses) < 1.005 * log_loss_of(expit(margins), labels)


def test_the_frames_of_a_clip_teach_no_more_than_the_clip():
    def clips_with_features(rng, rows):
        frames = populations.groups(rng, rows)
        return frames | {"features": rng.normal(size=(rows, 8))[frames["groups"]]}

    new = populations.population(clips_with_features, 20_000)
    fits = (adats_jax.fit(**rows) for rows in populations.draws(clips_with_features, 300, 12))
    losses = [log_loss_of(one.predict_proba(**inputs(new)), new["labels"]) for one in fits]
    assert np.mean(losses) < 1.08 * log_loss_of(softmax(new["logits"] / 2, axis=1), new["labels"])


def test_a_class_that_is_all_but_ruled_out_does_not_set_the_temperature():
    def with_far_logits(seed, rows):
        """As the log-probabilities of naive Bayes have."""
        rng = np.random.default_rng(seed)
        truth = 2 * rng.normal(size=(rows, 4))
        truth[:, 3] -= (rng.random(rows) < 0.3) * rng.uniform(1e5, 9e6, rows)
        return np.float32(truth / 3), drawn_from(truth, rng)

    logits, labels = with_far_logits(1, 5000)
    calibrated = adats_jax.fit(*with_far_logits(0, 300)).predict_proba(logits)
    assert log_loss_of(calibrated, labels) < 1.008 * log_loss_of(softmax(3 * logits, axis=1), labels)


def test_a_word_that_came_once_does_not_give_its_label_away():
    def next_words(seed, rows):
        rng = np.random.default_rng(seed)
        truth = np.float32(1.5 * rng.normal(size=(rows, 1500)) - np.log(np.arange(1, 1501)))
        return 1.3 * truth, drawn_from(truth, rng)

    logits, labels = next_words(1, 1500)
    ours, plain = (adats_jax.fit(*next_words(0, 600), method=method) for method in ("auto", "temperature"))
    assert ours.summary.gain < 0.02
    assert log_loss_of(ours.predict_proba(logits), labels) < 1.02 * log_loss_of(plain.predict_proba(logits), labels)


def test_remembering_a_common_input_is_claimed_as_no_gain():
    logits, labels, features = noise_only(1000)
    logits[::5], features[::5] = logits[0], features[0]  # Such as an empty record, which the classifier gets wrong.
    labels[::5] = np.random.default_rng(0).choice([logits[0].argmin(), logits[0].argmax()], 200, p=[0.9, 0.1])
    assert adats_jax.fit(logits, labels, features).summary.gain < 0.02


@needs_shared
def test_the_interval_of_the_gain_holds_on_real_tables_of_few_rows():
    held = []
    for name in ("ring", "segment", "splice", "twonorm", "chess", "titanic", "stroke"):
        for classifier in ("forest", "mlp", "naive_bayes", "weighted_logistic"):
            seen, new = shared_table(name, classifier, 200)
            ours, plain = (adats_jax.fit(**seen, method=method) for method in ("auto", "temperature"))
            after, before = (log_loss_of(one.predict_proba(**inputs(new)), new["labels"]) for one in (ours, plain))
            if ours.summary.gain_interval:
                low, high = ours.summary.gain_interval
                held.append(low <= 1 - after / before <= high)
    assert np.mean(held) > 0.85


def ratio_on_a_table(*task):
    seen, new = shared_table(*task)
    fits = (adats_jax.fit(**seen, method=method) for method in ("auto", "temperature"))
    after, before = (log_loss_of(one.predict_proba(**inputs(new)), new["labels"]) for one in fits)
    return after / before


@needs_shared
def test_a_class_bias_is_not_ruled_out_before_the_other_predictors_are_weighed():
    assert ratio_on_a_table("ring", "weighted_logistic", 200) < 0.545


@needs_shared
def test_trees_gain_more_as_a_second_opinion_than_as_a_residual():
    assert ratio_on_a_table("chess", "naive_bayes") < 0.069


def ratios_with_augmented(seen, new, damage):
    """The NLL of new rows, clean and damaged, as a ratio to one temperature's."""
    ours = adats_jax.fit(*seen, method="adats", augmented_logits=damage(seen), augmented_features=seen.features)
    plain = adats_jax.fit(*seen, method="temperature")
    return [nll(ours, rows) / nll(plain, rows) for rows in (new, new._replace(logits=damage(new)))]


def test_augmented_rows_are_learnt_from_even_if_clean_rows_gained_nothing():
    def noisy(rows):
        return rows.logits + np.float32(np.random.default_rng(0).normal(0, 4, rows.logits.shape))

    clean, damaged = ratios_with_augmented(noise_only(1000), noise_only(5000, 1), noisy)
    assert clean < 1.01
    assert damaged < 0.96


def test_augmented_rows_that_look_clean_cost_clean_rows_little():
    def confidently_wrong(rows):
        return outputs(7, len(rows.labels)).logits

    seen, new = (rows._replace(features=rows.features[:, 6:]) for rows in (outputs(), outputs(1, 5000)))
    clean, _ = ratios_with_augmented(seen, new, confidently_wrong)
    assert clean < 1.03


def test_a_wild_value_does_bounded_harm():
    new = outputs(1, 2000)
    new.features[:, 8] = -9999
    assert nll(fitted("auto"), new) < 4 * nll(fitted("temperature"), new)


def test_many_columns_in_unlike_units_are_read_as_a_table():
    def table(seed, rows):
        rng = np.random.default_rng(seed)
        columns = rng.normal(size=(rows, 40))
        labels = rng.random(rows) < expit(columns[:, 0] + 2 * columns[:, 1])
        return columns[:, 0], labels, columns * np.geomspace(1e-3, 1e4, 40)

    margins, labels, features = table(1, 3000)
    calibrated = adats_jax.fit(*table(0, 1500)).predict_proba(margins, features)
    assert log_loss_of(calibrated, labels) < 0.8 * log_loss_of(expit(margins), labels)


def test_outsized_dimensions_do_not_swamp_an_embedding():
    def embedded(seed, rows):
        """Transformers have a few such."""
        plain = outputs(seed, rows)
        noise = np.random.default_rng([seed, 3]).normal(size=(rows, 36)) * np.repeat([1, 100], [34, 2])
        return plain._replace(features=np.float32(np.c_[plain.features, noise]))

    assert nll(adats_jax.fit(*embedded(0, 1000)), embedded(1, 3000)) < 0.8 * nll(
        fitted("temperature"), outputs(1, 3000)
    )


@needs_shared
def test_a_temperature_under_1_is_not_taken_at_its_word_from_few_mistakes():
    assert ratio_on_a_table("chess", "weighted_logistic") < 0.225


@needs_shared
def test_one_temperature_is_not_flattered_by_its_own_few_rows():
    tasks = read_tasks(SHARED / "tables-tuned", "200", with_features=True)
    assert sum(intervals_hold(task)[0] for task in tasks) >= 20  # Of 21.

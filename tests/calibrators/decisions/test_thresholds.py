import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import adats_jax
from adats_jax.calibrators.decisions.thresholds import accept_table
from tests import populations
from tests.classifiers import METHODS, fit, fitted, outputs, shifted
from tests.populations import KINDS, draws, inputs, population

CLEAN, TEST = outputs(), outputs(1, rows=6000)
ROWS = TEST.logits, TEST.features


def covered(sets):
    return sets[range(len(sets)), TEST.labels]


@pytest.mark.parametrize("method", METHODS)
def test_sets_and_answers_keep_their_promise(method):
    calibrator = fitted(method)
    assert covered(calibrator.predict_set(*ROWS, coverage=0.95)).mean() == pytest.approx(0.95, abs=0.015)
    answered, right = (
        calibrator.accept(*ROWS, accuracy=0.85),
        calibrator.predict_proba(*ROWS).argmax(axis=1) == TEST.labels,
    )
    assert 0.85 <= right[answered].mean() < 0.92
    assert right.mean() < 0.85


def test_out_of_fold_sets_cover_where_the_fits_own_rows_would_not():
    calibrator = fit(*CLEAN, "auto", store_features=True)
    own = np.quantile(calibrator.predict_proba(CLEAN.logits, CLEAN.features)[range(1000), CLEAN.labels], 0.05)
    assert covered(calibrator.predict_proba(*ROWS) >= own).mean() < 0.93
    assert calibrator.predict_set(*ROWS).sum() < 0.85 * fitted("temperature").predict_set(*ROWS).sum()


def test_coverage_within_each_class():
    tilt = np.float32([0, 0, 0, -5])
    calibrator = fit(CLEAN.logits + tilt, CLEAN.labels, method="temperature")
    overall, each = (
        covered(calibrator.predict_set(TEST.logits + tilt, coverage=0.9, per_class=one)) for one in (False, True)
    )
    assert overall[TEST.labels == 3].mean() < 0.8
    assert min(each[TEST.labels == k].mean() for k in range(4)) > 0.86


def test_the_threshold_is_the_last_of_a_fixed_sequence_of_binomial_tests():
    calibrator = fit(*CLEAN, "temperature", store_features=True)
    confidence = calibrator.predict_proba(CLEAN.logits).max(axis=1)
    order, kept = np.argsort(-confidence), np.arange(1, 1001)
    right, expected = (np.cumsum(one[order]) for one in (CLEAN.logits.argmax(axis=1) == CLEAN.labels, confidence))
    starts = np.argmax(stats.beta.ppf(0.05, expected, kept - expected + 1)), 499
    for target in (0.6, 0.75, 0.8, 0.85):
        fails = np.append(stats.binom.sf(right - 1, kept, target) > 0.05, True)
        last = max(start + np.argmax(fails[start:]) - 1 for start in starts if not fails[start])
        assert (confidence >= calibrator.threshold(target)).sum() == last + 1
    np.testing.assert_array_equal(
        calibrator.accept(CLEAN.logits, accuracy=0.85), confidence >= calibrator.threshold(0.85)
    )


def test_a_set_reaches_down_to_the_conformal_rank_and_no_further():
    """Of 39 rows, 90% takes the 36th score and 92% the 37th. Without the n + 1, 92% would take the 36th too."""
    margins = np.linspace(0.1, 3.9, 39)
    labels = (np.arange(39) >= 8) * 1  # The eight least sure are wrong.
    of_rows, of_means = (fit(margins, labels, method="temperature", store_features=one) for one in (True, False))
    for coverage, rank in ((0.9, 36), (0.92, 37)):
        has_both = of_rows.predict_set(margins, coverage=coverage).all(axis=1)
        np.testing.assert_array_equal(has_both, np.arange(39) < rank - 31)
        assert of_means.predict_set(margins, coverage=coverage)[has_both].all()


def outcomes(calibrator, rows, accuracy):
    """Among very many rows: the coverage overall and of the last class, the share answered, and a broken promise."""
    labels, weights = rows["labels"], rows.get("sample_weight", np.ones(len(rows["labels"])))
    overall, by_class = (
        calibrator.predict_set(**inputs(rows), coverage=0.9, per_class=one)[np.arange(len(labels)), labels]
        for one in (False, True)
    )
    probabilities = calibrator.predict_proba(**inputs(rows))
    answered = weights * (probabilities.max(axis=1) >= calibrator.threshold(accuracy))
    return (
        np.average(overall, weights=weights),
        np.average(by_class, weights=weights * (labels == labels.max())),
        answered.sum() / weights.sum(),
        answered @ (probabilities.argmax(axis=1) == labels) < accuracy * answered.sum(),
    )


@pytest.mark.draws
@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_sets_and_answers_keep_their_promise_over_many_draws(kind):
    rows, accuracy = population(KINDS[kind], 30_000), 0.65 if kind == "weights" else 0.8
    calibrators = (adats_jax.fit(**one, method="temperature") for one in draws(KINDS[kind], 1000, 60))
    coverage, of_last_class, answered, broken = np.mean([outcomes(one, rows, accuracy) for one in calibrators], axis=0)
    assert 0.89 < coverage < (0.95 if kind == "ties" else 0.915)
    assert of_last_class > 0.885
    assert answered > 0.2
    assert broken <= 0.1 + 2 * np.sqrt(0.1 * 0.9 / 60)


@pytest.mark.draws
@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize("method", ["adats", "auto"])
def test_a_cross_fitted_method_keeps_them_too(method):
    new = outputs(1, rows=20_000)._asdict()
    calibrators = [fit(*outputs(seed, rows=600), method) for seed in range(10, 70)]
    coverage, of_last_class, answered, broken = np.mean([outcomes(one, new, 0.8) for one in calibrators], axis=0)
    assert np.mean([one.uses_features for one in calibrators]) > 0.9
    assert 0.89 < coverage < 0.92
    assert of_last_class > 0.885
    assert answered > 0.4
    assert broken <= 0.1 + 2 * np.sqrt(0.1 * 0.9 / 60)


def certified(confidence, correct, units=None):
    units = np.arange(len(correct)) if units is None else units
    return accept_table(confidence, correct, np.ones(len(correct)), units, size=1)


def test_learn_then_test_errs_in_at_most_one_draw_of_ten():
    """The confidences are true and uniform from 1/2 to 1, so rows above t are right (1 + t) / 2 of the time."""
    rng, targets, broken = np.random.default_rng(0), np.array([0.8, 0.85, 0.9]), []
    for _ in range(1500):
        confidence = rng.uniform(0.5, 1, 300)
        ordered, accuracy = certified(confidence, rng.random(300) < confidence)
        broken.append([(1 + ordered[accuracy >= target].min(initial=np.inf)) / 2 < target for target in targets])
    assert np.mean(broken, axis=0).min() > 0.01
    assert np.mean(broken, axis=0).max() <= 0.1


def test_mistakes_among_the_surest_rows_do_not_stop_the_second_sequence():
    confidence, correct = np.linspace(0.9999, 0.6, 1000), np.arange(1000) >= 20
    assert certified(confidence, correct)[1][-1] > 0.93


@pytest.mark.slow
def test_a_flat_accuracy_curve_below_the_target_seldom_gets_a_threshold():
    rng = np.random.default_rng(0)
    margins = (rng.uniform(1, 4, 5000) for _ in range(200))
    best = [certified(expit(margin), rng.random(5000) < 0.895)[1].max() for margin in margins]
    assert np.mean(np.array(best) >= 0.9) <= 0.1
    assert np.mean(np.array(best) >= 0.85) > 0.9


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
def test_unequal_groups_count_as_kishs_size():
    """1,000 single rows and five groups of 200 are worth 20 rows, which cannot show 97% however right they are."""
    rng, groups = np.random.default_rng(0), np.r_[np.arange(1000), 1000 + np.arange(1000) // 200]
    for _ in range(10):
        margins = rng.normal(5, 0.5, 2000)
        calibrator = fit(margins, (rng.random(1005) < np.where(np.arange(1005) < 1000, 0.99, 1))[groups], groups=groups)
        assert calibrator.threshold(0.97) == np.inf
        assert calibrator.threshold(0.8) < 1
    best = certified(np.ones(2000), np.ones(2000, bool), groups)[1].max()
    assert best == pytest.approx(0.05 ** (1 / (2000**2 / (1000 + 5 * 200**2))))


def test_equal_rows_from_different_folds_are_accepted_together_or_not_at_all():
    rows = populations.ties(np.random.default_rng(0), 4000)
    rows["probabilities"] = rows["probabilities"] ** 2  # A distortion that auto mends.
    calibrator = adats_jax.fit(**rows, method="auto")
    candidates = np.asarray(calibrator.state.thresholds.accuracy) > 0
    assert calibrator.summary.changed
    assert 0 < candidates.sum() <= len(np.unique(rows["probabilities"]))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["temperature", "auto"])
def test_few_distinct_inputs_count_as_independent_rows(method):
    rows = population(populations.few_inputs, 8000)
    calibrators = [adats_jax.fit(**one, method=method) for one in draws(populations.few_inputs, 1000, 3)]
    for calibrator in calibrators:
        coverage, _, answered, _ = outcomes(calibrator, rows, 0.8)
        assert coverage > 0.885
        assert answered > 0.6
        assert calibrator.predict_set(**inputs(rows)).mean() < 0.85
        assert calibrator.uses_features == (method == "auto")


@pytest.mark.parametrize("seed", range(3))
def test_a_row_that_recurs_in_every_group_hides_no_repeats(seed):
    calibrator = adats_jax.fit(**populations.repeated_sentences(seed), method="auto")
    new = populations.repeated_sentences(99, sentences=1000, repeats=1)
    covered = np.take_along_axis(calibrator.predict_set(**inputs(new)), new["labels"][..., None], axis=-1)
    assert calibrator.summary.gain < 0.01
    assert covered.mean() > 0.94


def test_copies_add_no_certainty_and_weights_move_the_promise():
    copied = fit(*(np.repeat(array, 6, axis=0) for array in CLEAN), "temperature")
    assert copied.threshold(0.85) == pytest.approx(fitted("temperature").threshold(0.85), abs=1e-4)
    weights = [1 + 4 * (rows.logits.argmax(axis=1) != rows.labels) for rows in (CLEAN, TEST)]
    sets = fit(*CLEAN, "temperature", sample_weight=weights[0]).predict_set(TEST.logits, coverage=0.9)
    assert np.average(covered(sets), weights=weights[1]) == pytest.approx(0.9, abs=0.03)


def test_what_cannot_be_promised_gives_a_warning():
    calibrator = fitted("adats")
    with pytest.warns(adats_jax.CalibrationWarning, match="nothing is accepted"):
        assert not calibrator.accept(*ROWS, accuracy=0.9999).any()
    with pytest.warns(adats_jax.CalibrationWarning, match="in every set"):
        assert calibrator.predict_set(*ROWS, coverage=0.9999).all()
    with pytest.warns(adats_jax.CalibrationWarning, match="voids the promise"):
        calibrator.adapt(*shifted(TEST)[::2]).predict_set(*ROWS)
    with pytest.raises(adats_jax.InputError, match="a fraction"):
        calibrator.predict_set(*ROWS, coverage=95)


def test_decisions_run_under_jit():
    def decide(calibrator, *rows):
        return calibrator.predict_set(*rows, per_class=True), calibrator.accept(*rows, accuracy=0.9)

    calibrator, rows = fitted("adats"), (TEST.logits[:128], TEST.features[:128])
    for traced in (jax.jit(decide)(calibrator, *rows), jax.jit(lambda *rows: decide(calibrator, *rows))(*rows)):
        jax.tree.map(np.testing.assert_array_equal, traced, decide(calibrator, *rows))


def test_on_a_tpu_tied_rows_reach_their_thresholds_despite_its_rough_logarithm(monkeypatch):
    rng = np.random.default_rng(0)
    votes = rng.choice([0.02, 0.1, 0.6, 0.9], 4000)
    probabilities, labels = np.stack([1 - votes, votes], axis=1), np.int32(rng.random(4000) < votes)
    calibrator = adats_jax.fit(probabilities=probabilities, labels=labels, method="temperature")

    def coverage(error):
        sets = calibrator.predict_set(jax.numpy.asarray(np.log(probabilities) * [1 - error, 1 + error]), coverage=0.9)
        return np.asarray(sets)[range(4000), labels].mean()

    exact, errors = coverage(0), (4030 * 2.0**-23, -4030 * 2.0**-23)
    assert min(map(coverage, errors)) < 0.9 < exact
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert list(map(coverage, errors)) == [exact, exact]

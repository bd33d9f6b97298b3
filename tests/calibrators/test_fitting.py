import jax
import numpy as np
import pytest
from flax import nnx
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

import adats_jax
from adats_jax.calibrators.methods import METHODS as METHOD_TABLE
from adats_jax.calibrators.methods import Method, Option, check_options
from adats_jax.paper import algorithm as paper
from adats_jax.paper.gaussian import Gaussian
from adats_jax.paper.model import AdaTS, Sizes
from adats_jax.runtime import chunks
from tests.classifiers import METHODS, ROWS, SHARED, Outputs, fit, fitted, needs_shared, nll, outputs, shifted

CLEAN, TEST = outputs(), outputs(1, rows=3000)


@pytest.mark.parametrize("factor", [1, 100, 0.01, 1e-6])
def test_temperature_finds_the_minimum_at_any_scale(factor):
    def loss(temperature):
        return -log_softmax(CLEAN.logits.astype(np.float64) / temperature, axis=1)[np.arange(ROWS), CLEAN.labels].mean()

    expected = minimize_scalar(loss, bounds=(0.5, 10), options={"xatol": 1e-8}).x
    calibrator = fit(CLEAN.logits * factor, CLEAN.labels, method="temperature")
    assert calibrator.summary.temperature == pytest.approx(expected * factor, rel=1e-5)


@pytest.mark.slow
@needs_shared
def test_a_real_classifier_at_three_scales():
    data = dict(np.load(SHARED / "outputs" / "cifar10-resnet56" / "calibration.npz"))
    results = []
    for factor in (1, 100, 0.01):
        calibrator = fit(data["logits"] * factor, data["labels"], data["features"])
        assert calibrator.summary.temperature == pytest.approx(2.4199 * factor, rel=1e-4)
        results.append(calibrator.predict_proba(data["logits"] * factor, data["features"]))
    np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "bins"), [(1, 15), (0.2, 15), (3, 200), (30, 15)])
def test_temperature_ece_is_the_best_of_its_grid(factor, bins):
    grid, logits = np.arange(1, 101) / 10, CLEAN.logits * factor
    each = (softmax(logits / np.float32(value), axis=1) for value in grid)
    errors = [adats_jax.evaluate(one, CLEAN.labels, bins)["ece"] for one in each]
    assert fit(logits, CLEAN.labels, None, "temperature-ece", bins=bins).summary.temperature == grid[np.argmin(errors)]


def test_features_beat_one_temperature_by_about_the_promised_gain():
    baseline = nll(fitted("temperature"), TEST)
    gains = {method: 1 - nll(fitted(method), TEST) / baseline for method in ("adats", "adats-fused")}
    assert gains["adats"] > 0.11 and gains["adats-fused"] > 0.3
    for method, gain in gains.items():
        assert gain == pytest.approx(fitted(method).summary.gain, abs=0.05)
        assert "95% interval" in str(fitted(method).summary)


def test_fused_counts_the_predictions_it_changes():
    calibrator = fitted("adats-fused")
    changed = np.mean(calibrator.predict_proba(TEST.logits, TEST.features).argmax(axis=1) != TEST.logits.argmax(axis=1))
    assert calibrator.summary.changed / ROWS == pytest.approx(changed, abs=0.05) and changed > 0.1
    assert f"changed {calibrator.summary.changed} of 1,000" in str(calibrator.summary)
    assert not calibrator.keeps_class


@pytest.mark.parametrize("method", ["adats", "adats-fused"])
def test_noise_features_cannot_leak_labels(method):
    seen, new = (np.random.default_rng(seed).normal(size=(rows, 300)) for seed, rows in ((0, ROWS), (1, 3000)))
    calibrator = fit(CLEAN.logits, CLEAN.labels, seen, method)
    assert calibrator.summary.gain < 0.005
    assert nll(calibrator, TEST._replace(features=new)) < 1.005 * nll(fitted("temperature"), TEST)


def test_without_features_it_learns_from_the_logits_and_says_so():
    calibrator, bent = fitted("adats+logits"), np.sign(TEST.logits) * TEST.logits**2
    assert "from the logits alone" in str(calibrator.summary)
    baseline = adats_jax.evaluate(softmax(bent / calibrator.summary.temperature, axis=1), TEST.labels)["nll"]
    assert nll(calibrator, Outputs(bent, TEST.labels, None)) < 0.99 * baseline


def test_augmented_rows_help_under_shift_and_cost_little_without_it():
    plain, robust, hard = fitted("adats"), fitted("adats+augmented"), shifted(TEST, 5)
    assert nll(robust, hard) < 0.95 * nll(plain, hard)
    assert nll(robust, TEST) < nll(fitted("temperature"), TEST)


def test_augmented_copies_may_be_stacked_and_must_match():
    copy = shifted(CLEAN)
    stacked = fit(*CLEAN, augmented_logits=copy.logits[None], augmented_features=copy.features[None])
    assert stacked.summary == fitted("adats+augmented").summary
    with pytest.raises(ValueError, match=r"augmented_logits have shape \(999, 4\)"):
        fit(*CLEAN, augmented_logits=copy.logits[1:], augmented_features=copy.features)
    with pytest.raises(ValueError, match="augmented_features"):
        fit(*CLEAN, augmented_logits=copy.logits)
    with pytest.warns(UserWarning, match="ignores augmented rows"):
        fit(*CLEAN, "temperature", augmented_logits=copy.logits, augmented_features=copy.features)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["adats", "adats-paper"])
def test_the_seed_alone_decides_the_result(method):
    first, again, other = (
        one.predict_proba(TEST.logits, TEST.features)
        for one in (fitted(method), fit(*CLEAN, method), fit(*CLEAN, method, seed=1))
    )
    np.testing.assert_array_equal(first, again)
    assert np.abs(first - other).max() > 1e-4


@pytest.mark.parametrize("method", METHODS)
def test_without_mistakes_confidence_is_left_alone(method):
    with pytest.warns(adats_jax.CalibrationWarning, match="no mistakes"):
        calibrator = fit(CLEAN.logits, CLEAN.logits.argmax(axis=1), CLEAN.features, method)
    np.testing.assert_allclose(
        calibrator.predict_proba(TEST.logits, TEST.features), softmax(TEST.logits, axis=1), atol=1e-6
    )


@pytest.mark.parametrize("method", METHODS)
def test_shuffled_labels_get_a_warning_and_a_finite_temperature(method):
    with pytest.warns(adats_jax.CalibrationWarning, match="line up"):
        calibrator = fit(CLEAN.logits, np.random.default_rng(0).permutation(CLEAN.labels), CLEAN.features, method)
    temperature = calibrator.temperature(TEST.logits, TEST.features)
    assert np.isfinite(temperature).all() and temperature.min() > 0


def test_minus_infinity_is_no_mask_if_labels_land_on_it():
    logits = np.where(CLEAN.logits < np.quantile(CLEAN.logits, 0.2, axis=1, keepdims=True), -np.inf, CLEAN.logits)
    with pytest.warns(UserWarning, match="given a floor"):
        calibrator = fit(logits, CLEAN.labels, method="temperature")
    floored = calibrator.predict_proba(logits)[np.isinf(logits)]
    assert calibrator.summary.rows == ROWS
    assert floored.mean() == pytest.approx(np.isinf(logits[range(ROWS), CLEAN.labels]).mean(), abs=0.015)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 1e4,
        lambda x: x * 1e-6,
        lambda x: np.c_[x, np.full((len(x), 30), 7.3)],
        lambda x: x * ([1e4] + [1] * 11),
    ],
    ids=["huge", "tiny", "dead", "one huge column"],
)
def test_dead_or_huge_features_keep_the_quality(change):
    calibrator = fit(CLEAN.logits, CLEAN.labels, change(CLEAN.features))
    assert nll(calibrator, TEST._replace(features=change(TEST.features))) == pytest.approx(
        nll(fitted("adats"), TEST), rel=0.01
    )


def test_the_papers_method_survives_huge_features():
    calibrator = fit(CLEAN.logits, CLEAN.labels, CLEAN.features * 1e4, "adats-paper")
    assert nll(calibrator, TEST._replace(features=TEST.features * 1e4)) == pytest.approx(
        nll(fitted("adats-paper"), TEST), rel=0.03
    )


@pytest.mark.slow
def test_the_papers_method_shards_a_large_set_and_learns(monkeypatch):
    large, devices, train_epoch = outputs(3, rows=8200), [], paper.train_epoch

    def watched(*arguments):
        devices.append(arguments[8] and arguments[8].size)
        return train_epoch(*arguments)

    monkeypatch.setattr(paper, "train_epoch", watched)
    calibrator = fit(*large, "adats-paper", epochs=1, batch_size=512)
    untouched = adats_jax.evaluate(softmax(TEST.logits, axis=1), TEST.labels)["nll"]
    assert devices == [4] and nll(calibrator, TEST) < 0.85 * untouched


def test_the_papers_model_has_the_released_size_and_logs_its_terms_apart():
    options = check_options("adats-paper", {})
    model = AdaTS(
        Sizes(2048, 100, options["latent"], options["hidden"], options["head_hidden"]), np.random.default_rng(0)
    )
    assert (
        sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model))) == 2_902_048 + 1_855_488 + 29_569 + 3_200
    )  # Encoder, decoder, head, priors.
    summary = fitted("adats-paper").summary
    assert summary.elbo[0] < summary.elbo[1] < 0 < summary.cross_entropy[1] < summary.cross_entropy[0]


def test_the_papers_method_samples_only_with_a_key():
    calibrator, rows = fitted("adats-paper"), (TEST.logits[:50], TEST.features[:50])
    first, again, other = (calibrator.temperature(*rows, key=jax.random.key(seed)) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert (first != other).all() and (first != calibrator.temperature(*rows)).all()


@pytest.mark.slow
def test_seeds_fitted_under_vmap_match_single_fits():
    together = adats_jax.fit_seeds(*CLEAN[:2], features=CLEAN.features, method="adats-paper", seeds=[1, 0], epochs=2)
    assert together[1].summary.elbo == pytest.approx(fitted("adats-paper").summary.elbo, rel=1e-3)
    assert together[0].summary.elbo != together[1].summary.elbo


def test_gaussian_formulas_match_scipy():
    first, second = Gaussian(np.array([0.3]), np.array([0.7])), Gaussian(np.array([-1.0]), np.array([2.0]))
    p, q = stats.norm(0.3, 0.7), stats.norm(-1, 2)
    assert first.log_density(np.array([1.1])) == pytest.approx(p.logpdf(1.1), rel=1e-5)
    assert first.kl(second) == pytest.approx(p.expect(lambda z: p.logpdf(z) - q.logpdf(z)), rel=1e-5)


def test_a_users_float64_setting_changes_nothing():
    with jax.enable_x64(True):
        probabilities = fit(*CLEAN).predict_proba(TEST.logits, TEST.features)
    np.testing.assert_allclose(probabilities, fitted("adats").predict_proba(TEST.logits, TEST.features), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["temperature", "temperature-ece", "adats", "adats-fused"])
def test_large_sets_run_jitted_and_give_the_same_fit(method, monkeypatch):
    small, calls, call = fitted(method), [], chunks._call
    monkeypatch.setattr(chunks, "_JIT_FROM_VALUES", 0)
    monkeypatch.setattr(chunks, "_BULK_CHUNK_VALUES", 1024)
    monkeypatch.setattr(chunks, "_call", lambda *arguments: calls.append(len(arguments[1])) or call(*arguments))
    large = fit(*CLEAN, method)
    assert set(calls) == {256} and large.threshold(0.85) == pytest.approx(small.threshold(0.85), abs=1e-4)
    np.testing.assert_allclose(*(one.predict_proba(TEST.logits, TEST.features) for one in (large, small)), atol=1e-4)


def test_fit_seeds_takes_what_fit_takes():
    assert adats_jax.fit_seeds(*CLEAN, seeds=[0])[0].summary == fitted("auto").summary
    with pytest.raises(adats_jax.InputError, match="no option 'epoch'"):
        adats_jax.fit_seeds(*CLEAN, seeds=[0], epoch=3)


def test_a_method_in_the_table_gets_its_options(monkeypatch, tmp_path):
    (tmp_path / "margin.py").write_text("""
import jax.numpy as jnp
from adats_jax.calibrators.scaling import Scaler, Scaling, weights_record

@weights_record
class ByMargin(Scaler, kind="by-margin"):
    temperature: jnp.ndarray

    def __call__(self, logits, features, key=None):
        return Scaling(self.temperature * (1 + 0.1 * jnp.exp(jnp.where(logits < 0, logits, -50).max(axis=1))))

def fit(tasks, warmth=1):
    return [task.fitted(ByMargin(jnp.float32(warmth * task.summary.temperature))) for task in tasks]
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(
        METHOD_TABLE, "margin", Method("warmer near a tie", "margin", "fit", {"warmth": Option(1.0, 10, "a factor")})
    )
    adats_jax.fit(*CLEAN, method="margin", warmth=2).save(tmp_path / "margin.adats")
    temperatures = adats_jax.load(tmp_path / "margin.adats").temperature(TEST.logits)
    assert temperatures.min() == pytest.approx(2 * fitted("temperature").summary.temperature, rel=1e-3)

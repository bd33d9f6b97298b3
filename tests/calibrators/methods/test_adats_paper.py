import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

import adats_jax
from adats_jax.calibrators.methods import check_options
from adats_jax.paper import algorithm as paper
from adats_jax.paper.model import AdaTS, Sizes
from tests.classifiers import fit, fitted, nll, outputs

CLEAN, TEST = outputs(), outputs(1, rows=3000)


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
    assert devices == [4]
    assert nll(calibrator, TEST) < 0.85 * untouched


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
    assert (first != other).all()
    assert (first != calibrator.temperature(*rows)).all()


@pytest.mark.slow
def test_seeds_fitted_under_vmap_match_single_fits():
    together = adats_jax.fit_seeds(*CLEAN[:2], features=CLEAN.features, method="adats-paper", seeds=[1, 0], epochs=2)
    assert together[1].summary.elbo == pytest.approx(fitted("adats-paper").summary.elbo, rel=1e-3)
    assert together[0].summary.elbo != together[1].summary.elbo

"""The sums behind every metric, on sharded rows, on very many rows and on a TPU."""

import functools

import jax
import numpy as np
import pytest

from adats_jax import metrics
from tests.metrics.formulas import EXPECTED, LABELS, PROBABILITIES


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(metrics.__all__) - {"PROBABILITY_FLOOR", "ReliabilityBins"}))
def test_sharded_and_weighted_rows_give_the_unsharded_result(name):
    metric, weights = getattr(metrics, name), np.float32(np.arange(600) % 3)
    by_rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    rows = (PROBABILITIES[:, 1], np.int32(LABELS == 1)) if "binary" in metric.__module__ else (PROBABILITIES, LABELS)
    probabilities, labels, sharded_weights = jax.device_put((*rows, weights), by_rows)
    found = jax.jit(metric)(probabilities, labels, weights=sharded_weights)
    expected = jax.jit(metric)(*rows, weights=weights)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)


def test_only_the_probabilities_need_be_sharded():
    by_rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows"))
    assert jax.jit(metrics.ece)(jax.device_put(PROBABILITIES, by_rows), LABELS) == pytest.approx(
        EXPECTED["ece"], abs=2e-6
    )


@pytest.mark.slow
def test_twenty_million_rows_do_not_saturate_float32():
    rows = 20_000_000
    probabilities, labels = np.tile(np.float32([0.9, 0.1]), (rows, 1)), (np.arange(rows, dtype=np.int32) % 5 == 0) * 1
    assert jax.jit(metrics.ece)(probabilities, labels) == pytest.approx(0.1, abs=1e-5)
    assert jax.jit(metrics.accuracy)(probabilities, labels) == pytest.approx(0.8, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(metrics.__all__) - {"PROBABILITY_FLOOR", "ReliabilityBins"}))
def test_a_tpu_gets_no_scatter_and_the_same_result(name, monkeypatch):
    metric = getattr(metrics, name)
    rows = (PROBABILITIES[:, 1], np.int32(LABELS == 1)) if "binary" in metric.__module__ else (PROBABILITIES, LABELS)
    assert "stablehlo.scatter" not in jax.jit(metric).trace(*rows).lower(lowering_platforms=("tpu",)).as_text()
    expected = jax.jit(metric)(*rows)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, tpu, default: tpu(*arguments))
    found = jax.jit(lambda *rows: metric(*rows))(*rows)  # A new function, so that it is traced again.
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)

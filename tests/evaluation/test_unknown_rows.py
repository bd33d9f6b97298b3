import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from adats_jax.metrics.ranking import auroc, false_positive_rate
from tests.classifiers import fitted, outputs

CLEAN, TEST = outputs(), outputs(1)


def reference_scores(scores, is_known, weights=None):
    false_rates, true_rates, _ = roc_curve(is_known, scores, sample_weight=weights, drop_intermediate=False)
    return roc_auc_score(is_known, scores, sample_weight=weights), false_rates[np.argmax(true_rates >= 0.95 - 1e-9)]


@pytest.mark.parametrize("seed", range(6))
def test_the_ranking_scores_are_scikit_learns_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    is_known, weights = rng.random(300) < 0.7, rng.exponential(size=300) if seed % 2 else np.ones(300)
    rows = np.round(rng.normal(size=300) + is_known, seed // 2), is_known, weights
    assert (auroc(*rows), false_positive_rate(*rows, 0.95)) == pytest.approx(reference_scores(*rows), abs=1e-5)


@pytest.mark.slow
def test_the_command_scores_unknown_rows_and_writes_each_figure_and_table(adats, tmp_path):
    unknown = outputs(2, rows=400)
    unknown = unknown._replace(logits=unknown.logits / 2, features=unknown.features + np.float32(2))
    np.savez(tmp_path / "unknown.npz", logits=unknown.logits, features=unknown.features)
    files = tmp_path / "calibration.npz", tmp_path / "100%_of_$test.npz"
    for path, rows in zip(files, (CLEAN, TEST), strict=True):
        np.savez(path, **rows._asdict())
    options = "--methods", "adats", "--ood", tmp_path / "unknown.npz", "--figures", tmp_path / "paper", "--json"
    status, output, _ = adats("compare", *files, *options)
    found = {row["method"]: (row["auroc"], row["fpr_at_95"]) for row in json.loads(output)["ood"]}
    assert status == 0
    assert found["novelty"][0] > 0.9
    assert set(found) == {"none", "temperature", "adats", "novelty"}
    for method in ("temperature", "adats"):
        confidence = [fitted(method).predict_proba(one.logits, one.features).max(axis=1) for one in (TEST, unknown)]
        expected = reference_scores(np.concatenate(confidence), np.arange(1400) < 1000)
        assert found[method] == pytest.approx(expected, abs=3e-3)
    figures, tables = (list(tmp_path.glob(f"paper/*.{suffix}")) for suffix in ("pdf", "tex"))
    assert len(figures) > 3
    assert all(path.read_bytes().startswith(b"%PDF") for path in figures)
    text = "".join(path.read_text() for path in tables)
    assert text.count(r"\begin{tabular}") == len(tables) > 2
    assert "AUROC" in text
    assert r"\label{tab:ood}" in text
    assert r"100\%\_of\_\$test" in text
    assert "100%_of" not in text

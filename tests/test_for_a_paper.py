"""Others' predictions, rows of no known class, and figures as files or on the user's axes."""

import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy.special import softmax
from sklearn.metrics import roc_auc_score, roc_curve

import adats_jax
from adats_jax.metrics.ranking import auroc, false_positive_rate
from tests.classifiers import fitted, outputs

CLEAN, TEST = outputs(), outputs(1)
THEIRS = softmax(TEST.logits / 2.5, axis=1)


def test_given_predictions_are_scored_on_the_same_rows_and_never_recommended():
    labels = np.where(np.arange(1000) < 100, -100, TEST.labels)
    given = {"theirs": THEIRS, "oracle": 0.9 * np.eye(4)[TEST.labels] + 0.025}
    comparison = adats_jax.compare(CLEAN._asdict(), TEST._asdict() | {"labels": labels}, methods=[], predictions=given)
    rows = {row["method"]: row for row in comparison.rows}
    assert rows["theirs"]["nll"] == pytest.approx(adats_jax.evaluate(THEIRS, labels)["nll"], rel=1e-5)
    assert rows["oracle"]["nll_change_interval"][1] < -0.5 and comparison.recommended == "temperature"
    assert (rows["oracle"]["coverage"], rows["oracle"]["share_kept"], rows["oracle"]["decided_by"]) == (1, 1, "oracle")
    assert not any("same order" in caution for caution in comparison.cautions)


def test_predictions_out_of_order_get_a_caution():
    given = {"rows": THEIRS[::-1], "classes": THEIRS[:, ::-1]}
    cautions = adats_jax.compare(CLEAN._asdict(), TEST._asdict(), methods=[], predictions=given).cautions
    assert sum("in the same order?" in caution for caution in cautions) == 2


@pytest.mark.parametrize(
    ("tests", "given", "message"),
    [
        ([TEST], {"theirs": THEIRS[1:]}, r"predictions\['theirs'\].*999"),
        ([TEST], {"theirs": TEST.logits}, r"predictions\['theirs'\]"),
        ([TEST], {"temperature": THEIRS}, "a name that no method has"),
        ([TEST], THEIRS, "must be a mapping"),
        ([], {"theirs": THEIRS}, "there is none"),
    ],
)
def test_predictions_that_do_not_fit_are_refused(tests, given, message):
    with pytest.raises(adats_jax.InputError, match=message):
        adats_jax.compare(CLEAN._asdict(), *(one._asdict() for one in tests), methods=[], predictions=given)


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
    assert status == 0 and found["novelty"][0] > 0.9 and set(found) == {"none", "temperature", "adats", "novelty"}
    for method in ("temperature", "adats"):
        confidence = [fitted(method).predict_proba(one.logits, one.features).max(axis=1) for one in (TEST, unknown)]
        expected = reference_scores(np.concatenate(confidence), np.arange(1400) < 1000)
        assert found[method] == pytest.approx(expected, abs=3e-3)
    figures, tables = (list(tmp_path.glob(f"paper/*.{suffix}")) for suffix in ("pdf", "tex"))
    assert len(figures) > 3 and all(path.read_bytes().startswith(b"%PDF") for path in figures)
    text = "".join(path.read_text() for path in tables)
    assert text.count(r"\begin{tabular}") == len(tables) > 2 and "AUROC" in text and r"\label{tab:ood}" in text
    assert r"100\%\_of\_\$test" in text and "100%_of" not in text


def test_a_reliability_diagram_on_the_users_axes_shows_each_bin():
    axes = Figure().add_subplot(xlabel="mine")
    probabilities = [[0.65, 0.35]] * 20 + [[0.05, 0.95]] * 40
    labels = [0] * 5 + [1] * 15 + [1] * 30 + [0] * 10
    assert adats_jax.plot_reliability(probabilities, labels, axes, label="ours") is axes
    adats_jax.plot_reliability(probabilities, labels, axes, label="weighted", sample_weight=[3] * 5 + [1] * 55)
    (ours, weighted), names = axes.get_legend_handles_labels()
    np.testing.assert_allclose(ours.get_xydata(), [[0.65, 0.25], [0.95, 0.75]], atol=1e-6)
    assert weighted.get_ydata()[0] == pytest.approx(0.5) and ours.get_color() != weighted.get_color()
    assert names == ["ours", "weighted"] and axes.get_xlabel() == "mine"

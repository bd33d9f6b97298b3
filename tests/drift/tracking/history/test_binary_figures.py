"""Recall, precision, AUROC and observed over expected."""

import numpy as np
import pytest
from sklearn.metrics import precision_score, recall_score, roc_auc_score

from adats_jax import Tracker
from tests.drift.tracking.streams import frozen_on_rare_positives, rare_positives

FIGURES = ("recall", "precision", "auroc", "observed_to_expected")


def serve(tracker, step, rows=5000, seed=0):
    """Observe a period. Gives its ids, labels, flags and true figures."""
    logits, features, labels = rare_positives(np.random.default_rng([seed, step]), rows)
    said = tracker.calibrator.predict_proba(logits, features)[:, 1]
    flagged = tracker.calibrator.flag(logits, features)
    ids = rows * step + np.arange(rows)
    tracker.observe(logits, features, ids=ids, period=step)
    truth = recall_score(labels, flagged), precision_score(labels, flagged), roc_auc_score(labels, said)
    return ids, labels, flagged, dict(zip(FIGURES, [*truth, labels.sum() / said.sum()], strict=True))


@pytest.mark.slow
def test_with_every_label_they_are_scikit_learns_and_the_report_leads_with_them(tmp_path, adats):
    tracker = Tracker(frozen_on_rare_positives(), path=tmp_path)
    for step in range(2):
        ids, labels, _, truth = serve(tracker, step)
        assert [tracker.history()[-1][name] for name in FIGURES] == [None] * 4
        tracker.label(ids, labels)
        record = tracker.history()[-1]
        for name in FIGURES:
            assert record[name] == pytest.approx(truth[name], abs=1e-3)
            assert record[f"{name}_interval"] == pytest.approx((truth[name],) * 2, abs=1e-3)
    output = " ".join(adats("track", tmp_path, "--report", tmp_path / "a.html")[1].split())
    assert f"recall was {truth['recall']:.1%};" in output
    assert "accuracy" not in output.lower()
    page = (tmp_path / "a.html").read_text()
    assert page.index("Recall and precision") < page.index("Accuracy and confidence")


def test_labels_of_the_flagged_rows_alone_give_the_precision_and_no_recall():
    tracker = Tracker(frozen_on_rare_positives())
    ids, labels, flagged, truth = serve(tracker, 0)
    tracker.label(ids[flagged], labels[flagged])
    (record,) = tracker.history()
    assert record["precision"] == pytest.approx(truth["precision"], abs=0.02)
    assert [record["recall"], record["auroc"], record["observed_to_expected"]] == [None] * 3


@pytest.mark.draws
@pytest.mark.parametrize("how", ["at random", "asked for"])
def test_the_intervals_hold(how):
    held, widths = [], []
    for seed in range(60):
        tracker = Tracker(frozen_on_rare_positives())
        ids, labels, _, truth = serve(tracker, 0, seed=seed)
        known = ids[:1000] if how == "at random" else tracker.to_label(1000)
        tracker.label(known, labels[known])
        (record,) = tracker.history()
        if record["waiting"] is None:
            lows, highs = np.transpose([record[f"{name}_interval"] for name in FIGURES])
            held.append((lows <= list(truth.values())) & (highs >= list(truth.values())))
            widths.append(highs - lows)
    assert len(held) >= 57
    assert np.mean(held, axis=0).min() >= 0.9
    assert (np.mean(widths, axis=0) < [0.4, 0.15, 0.25, 0.8]).all()

import numpy as np
import pytest
from scipy.special import softmax

import adats_jax
from adats_jax.comparison.scored_sets import _misplaced, shared_rows
from adats_jax.evaluation.predictions import Prediction
from adats_jax.inputs.record import ClassifierOutputs
from tests.classifiers import outputs

CLEAN, TEST = outputs(), outputs(1)
THEIRS = softmax(TEST.logits / 2.5, axis=1)


def test_test_rows_that_are_calibration_rows_get_a_warning():
    mixed = {name: np.r_[TEST._asdict()[name][:900], part[:100]] for name, part in CLEAN._asdict().items()}
    with pytest.warns(adats_jax.CalibrationWarning, match="100 of the 1,000 rows"):
        adats_jax.compare(CLEAN._asdict(), mixed, methods=[])


def test_given_predictions_are_scored_on_the_same_rows_and_never_recommended():
    labels = np.where(np.arange(1000) < 100, -100, TEST.labels)
    given = {"theirs": THEIRS, "oracle": 0.9 * np.eye(4)[TEST.labels] + 0.025}
    comparison = adats_jax.compare(CLEAN._asdict(), TEST._asdict() | {"labels": labels}, methods=[], predictions=given)
    rows = {row["method"]: row for row in comparison.rows}
    assert rows["theirs"]["nll"] == pytest.approx(adats_jax.evaluate(THEIRS, labels)["nll"], rel=1e-5)
    assert rows["oracle"]["nll_change_interval"][1] < -0.5
    assert comparison.recommended == "temperature"
    assert (rows["oracle"]["coverage"], rows["oracle"]["share_kept"], rows["oracle"]["decided_by"]) == (1, 1, "oracle")
    assert not any("same order" in caution for caution in comparison.cautions)


def test_predictions_with_rows_out_of_order_get_a_caution_and_with_classes_a_refusal():
    def compare(theirs):
        return adats_jax.compare(CLEAN._asdict(), TEST._asdict(), methods=[], predictions={"theirs": theirs})

    assert sum("in the same order?" in caution for caution in compare(THEIRS[::-1]).cautions) == 1
    with pytest.raises(adats_jax.InputError, match="theirs.*classes in different orders"):
        compare(THEIRS[:, ::-1])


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


def test_overlap_is_told_from_repeats_and_from_a_stray_row():
    rows, other = ClassifierOutputs(*outputs()), ClassifierOutputs(*outputs(1, rows=3000))
    repeating = rows.take(np.r_[:700, :300])
    assert shared_rows(repeating, repeating) == 1000
    assert shared_rows(repeating, rows.take(slice(700))) == 700
    assert shared_rows(other.take(slice(1002)), other.take(slice(1000, None))) == 0


def test_a_trees_repeated_scores_are_no_overlap():
    rng = np.random.default_rng(0)
    leaves = np.float32(rng.normal(size=(300, 2)))
    for _ in range(20):
        first, second = (ClassifierOutputs(leaves[rng.integers(300, size=200)], np.zeros(200, int)) for _ in range(2))
        assert shared_rows(first, second) == 0


def test_overlap_is_found_after_a_csv_has_rounded_the_rows():
    rounded = CLEAN._replace(features=np.char.mod("%.6g", CLEAN.features).astype(np.float32))
    assert shared_rows(ClassifierOutputs(*CLEAN), ClassifierOutputs(*rounded)) > 900


def test_overlap_is_found_among_many_lone_scores():
    logits = np.float32(np.random.default_rng(0).normal(size=(100_000, 1)) * [0, 1])
    rows = ClassifierOutputs(logits, np.zeros(len(logits), int))
    assert shared_rows(rows.take(slice(50_000)), rows.take(slice(47_500, None))) == pytest.approx(3500, abs=1000)


def test_predictions_of_a_rare_class_may_be_a_little_less_accurate():
    labels = np.int32(np.arange(1000) < 20)
    flagged = np.arange(1000) < 60  # It finds every positive, and raises 40 false alarms.
    theirs = Prediction(np.eye(2)[1 * flagged], np.ones(1000))
    assert not _misplaced({"theirs": theirs}, ClassifierOutputs(np.tile(np.float32([1, 0]), (1000, 1)), labels))

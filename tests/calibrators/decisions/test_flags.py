"""`decide` and `flag`."""

import functools
import json

import jax
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import safetensors.numpy
from scipy import stats

import adats_jax
from tests.classifiers import ROOT, fitted, outputs
from tests.populations import KINDS, down_sampled, draws, few_inputs, inputs, population, two_classes

TEST = outputs(1, rows=3000)
ROWS = TEST.logits, TEST.features
REVIEW = np.column_stack([1 - np.eye(4), np.full(4, 0.2)])
(BINARY,) = draws(two_classes, 500, 1)


@functools.cache
def binary():
    return adats_jax.fit(**BINARY, method="temperature", class_names=["ok", "fraud"], positive="fraud")


@functools.cache
def one_label():
    return adats_jax.fit(BINARY["logits"][:, None], BINARY["labels"][:, None], method="temperature", multilabel=True)


def test_decide_cuts_where_the_expected_costs_cross():
    said = binary().predict_proba(BINARY["logits"])[:, 1]
    np.testing.assert_array_equal(binary().decide(BINARY["logits"], costs=[[0, 1], [20, 0]]), said > 1 / 21)
    with_review = binary().decide(BINARY["logits"], costs=[[0, 1, 0.2], [4, 0, 0.2]])
    np.testing.assert_array_equal(with_review, np.select([said < 0.05, said > 0.8], [0, 1], 2))
    named = pd.DataFrame({"pass": [20, 0], "block": [0, 1]}, index=["fraud", "ok"])
    np.testing.assert_array_equal(binary().decide(BINARY["logits"], costs=named), said > 1 / 21)


@pytest.mark.parametrize("index", [[True, False], [1, 0], ["yes", "no"]])
def test_an_index_of_costs_or_shares_is_read_as_labels_are(index):
    unnamed, costs = adats_jax.fit(**BINARY, method="temperature"), pd.DataFrame([[20, 0], [0, 1]], index)
    for calibrator, logits in ((unnamed, BINARY["logits"]), (one_label(), BINARY["logits"][:, None])):
        expected = calibrator.decide(logits, costs=[[0, 1], [20, 0]])
        np.testing.assert_array_equal(calibrator.decide(logits, costs=costs), expected)
        with pytest.raises(adats_jax.InputError, match="rows of costs are fraud, ok, but 0, 1"):
            calibrator.decide(logits, costs=costs.set_axis(["fraud", "ok"]))
    shares = adats_jax.fit(**BINARY, method="temperature", class_shares=pd.Series([0.1, 0.9], index))
    assert shares.summary == adats_jax.fit(**BINARY, method="temperature", class_shares=[0.9, 0.1]).summary


def test_under_jit_an_infinite_cost_rules_an_action_out_and_a_target_is_one_number():
    decide = jax.jit(lambda costs: binary().decide(np.array([-200.0, 0, 200]), costs=costs))
    assert decide(np.array([[0, np.inf], [1, 0]])).tolist() == [0, 0, 1]
    for flag in (binary().flag, jax.jit(binary().flag)):
        with pytest.raises(adats_jax.InputError, match="must be a fraction"):
            flag(BINARY["logits"], recall=jax.numpy.array([0.8, 0.7]))


@pytest.mark.filterwarnings("error::adats_jax.CalibrationWarning")
def test_a_file_that_remembers_no_positive_class_flags_the_second_and_warns_if_that_is_common(tmp_path):
    (rows,) = draws(down_sampled, 2000, 1)
    logits = np.column_stack([rows["logits"], 0 * rows["logits"]])
    calibrator = adats_jax.fit(logits, 1 - rows["labels"], class_names=["fraud", "ok"], method="temperature")
    calibrator.save(path := tmp_path / "old.adats")
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["adats"]) | {"version": 5, "positive": None}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, {"adats": json.dumps(header)})
    adats_jax.load(path).save(path)
    old = adats_jax.load(path)
    with pytest.warns(adats_jax.CalibrationWarning, match="the second class, 'ok', which is 98%"):
        old.flag(logits, recall=0.8)
    assert old.flag(logits, recall=0.8, positive="fraud")[rows["labels"] == 1].mean() > 0.8


@pytest.mark.parametrize(("store_features", "slack"), [(True, 0), (False, 5)])
def test_recall_and_share_stop_at_the_rank_of_an_exact_binomial_test(store_features, slack):
    """Thresholds that are means of five rows may stop up to five rows away, on the safe side."""
    calibrator = adats_jax.fit(**BINARY, method="temperature", store_features=store_features)
    order = np.argsort(-BINARY["logits"])
    hits, kept = np.cumsum(BINARY["labels"][order]), np.arange(1, 501)
    for_recall = kept[stats.binom.sf(hits - 1, hits[-1], 0.9) <= 0.025].min()
    for_share = kept[stats.binom.cdf(kept, 500, 0.2) <= 0.025].max()
    assert 0 <= calibrator.flag(BINARY["logits"], recall=0.9).sum() - for_recall <= slack
    assert 0 <= for_share - calibrator.flag(BINARY["logits"], share=0.2).sum() <= slack


def test_flag_keeps_right_answers_where_accept_keeps_surely_wrong_ones_too():
    new = population(two_classes, 50_000)
    flagged, accepted = binary().flag(new["logits"], precision=0.8), binary().accept(new["logits"], accuracy=0.8)
    assert 0.8 <= new["labels"][flagged].mean() < 0.95
    assert new["labels"][accepted].mean() < 0.5
    for positive in (0, "ok"):
        assert 0.8 <= 1 - new["labels"][binary().flag(new["logits"], precision=0.8, positive=positive)].mean() < 0.9


@pytest.mark.parametrize(
    ("target", "flagged"), [({"precision": 0.999}, False), ({"recall": 0.999}, True), ({"share": 0.001}, False)]
)
def test_flag_says_when_the_rows_cannot_support_a_target(target, flagged):
    with pytest.warns(adats_jax.CalibrationWarning, match="cannot promise.*The best that they can promise") as caught:
        assert (binary().flag(BINARY["logits"], **target) == flagged).all()
    (name,), best = target, float(str(caught[0].message).split("promise is ")[1].split(";")[0])
    assert 0 < binary().flag(BINARY["logits"], **{name: best}).mean() < 1


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("flag", {"positive": 1}, "exactly one of"),
        ("flag", {"recall": 0.9, "share": 0.1, "positive": 1}, "exactly one of"),
        ("flag", {"recall": 90, "positive": 1}, "must be a fraction"),
        ("flag", {"recall": 0.9}, "say which to flag"),
        ("flag", {"recall": 0.9, "positive": 4}, "the classes are 0 to 3"),
        ("decide", {"costs": REVIEW.T}, "a row for each of the 4 true classes"),
        ("decide", {"costs": np.where(REVIEW == 1, np.inf, 0)}, "must be finite"),
    ],
)
def test_bad_targets_say_why(call, options, message):
    with pytest.raises(adats_jax.InputError, match=message):
        getattr(fitted("temperature"), call)(*ROWS, **options)


def test_an_older_file_decides_and_asks_for_a_refit_to_flag():
    old = adats_jax.load(ROOT / "tests/fixtures/calibrators-3/temperature.adats")
    np.testing.assert_array_equal(old.decide(TEST.logits, costs=1 - np.eye(4)), TEST.logits.argmax(axis=1))
    with pytest.raises(adats_jax.InputError, match="fit it again"):
        old.flag(TEST.logits, recall=0.9, positive=0)


@pytest.mark.parametrize("method", ["auto", "adats-paper"])
@pytest.mark.slow
def test_jit_and_onnx_decide_and_flag_alike(method, tmp_path):
    calibrator = fitted(method)
    expected = calibrator.decide(*ROWS, costs=REVIEW), calibrator.flag(*ROWS, recall=0.8, positive=2)
    np.testing.assert_array_equal(expected[0], (calibrator.predict_proba(*ROWS) @ REVIEW).argmin(axis=1))
    assert 0.8 <= expected[1][TEST.labels == 2].mean() < 0.9

    def both(one, costs, recall):
        return one.decide(*ROWS, costs=costs), one.flag(*ROWS, recall=recall, positive=2)

    calibrator.export_onnx(tmp_path / "model.onnx", costs=REVIEW, recall=0.8, positive=2)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    served = session.run(["action", "flagged"], {"logits": TEST.logits, "features": TEST.features})
    for answers in (jax.jit(both)(calibrator, REVIEW, 0.8), served):
        np.testing.assert_array_equal(answers, expected)


def test_an_adapted_calibrator_says_that_its_flags_promise_nothing():
    adapted = fitted("temperature").adapt(TEST.logits[TEST.labels < 2])
    with pytest.warns(adats_jax.CalibrationWarning, match="voids the promise of recall"):
        adapted.flag(TEST.logits, recall=0.9, positive=0)


def test_sure_rows_of_a_forest_get_no_larger_sets_than_unsure_ones(tmp_path):
    def forest(seed):
        """Half the rows are unanimous. One label in 30 is random, so some have no vote."""
        rng = np.random.default_rng(seed)
        labels = rng.integers(5, size=4000)
        votes = rng.multinomial(10, 0.05 + 0.75 * np.eye(5)[labels]) / 10
        votes[::2] = np.eye(5)[labels[::2]]
        return votes, np.where(rng.random(4000) < 1 / 30, rng.integers(5, size=4000), labels)

    (votes, labels), (new, truth) = forest(0), forest(1)
    calibrator = adats_jax.fit(probabilities=votes, labels=labels, method="temperature")
    sets, is_sure = calibrator.predict_set(probabilities=new, coverage=0.99), new.max(axis=1) == 1
    assert sets[is_sure].sum(axis=1).max() <= min(4, sets[~is_sure].sum(axis=1).min())
    assert sets[range(4000), truth].mean() == pytest.approx(0.99, abs=0.005)
    calibrator.export_onnx(tmp_path / "model.onnx", coverage=0.99)
    with np.errstate(divide="ignore"):
        logits = {"logits": np.log(new, dtype=np.float32)}
    np.testing.assert_array_equal(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, logits)[2], sets)


# The class to flag, and a precision that takes a threshold well above the lowest.
TARGETS = {
    "rare_classes": (4, 0.4),
    "weights": (2, 0.3),
    "copies": (2, 0.5),
    "groups": (1, 0.7),
    "down_sampled": (1, 0.06),
}


@pytest.mark.draws
@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize(
    ("kind", "method"),
    [*((kind, "temperature") for kind in KINDS.values()), (down_sampled, "auto"), (two_classes, "isotonic")],
)
def test_flags_keep_their_promise_for_nine_calibration_sets_in_ten(kind, method):
    new, (positive, precision), results = population(kind, 50_000), TARGETS.get(kind.__name__, (1, 0.8)), []
    weights, is_positive = new.get("sample_weight", np.ones(50_000)), new["labels"] == positive
    for rows in draws(kind, 3000, 40):
        flag = functools.partial(adats_jax.fit(**rows, method=method).flag, **inputs(new), positive=positive)
        precise, complete, cheap = (
            weights * flag(**one) for one in ({"precision": precision}, {"recall": 0.8}, {"share": 0.2})
        )
        recall, share = complete @ is_positive / (weights @ is_positive), cheap.sum() / weights.sum()
        results.append(
            [
                precise @ is_positive >= precision * precise.sum(),
                recall >= 0.8,
                share <= 0.2,
                precise.any(),
                recall,
                share,
            ]
        )
    *kept, has_flags, recall, share = np.mean(results, axis=0)
    assert min(kept) >= 0.9 - 2 * np.sqrt(0.9 * 0.1 / 40), kept
    assert has_flags > 0.7
    assert recall < 0.95
    assert share > 0.13


def test_flags_recall_what_they_promise_in_nine_fits_of_ten():
    new = population(two_classes, 20_000)
    fits = (adats_jax.fit(**rows, method="temperature") for rows in draws(two_classes, 1000, 20))
    recalls = np.array([one.flag(**inputs(new), recall=0.8, positive=1)[new["labels"] == 1].mean() for one in fits])
    assert np.mean(recalls >= 0.8) >= 0.9 - 2 * np.sqrt(0.9 * 0.1 / 20)
    assert recalls.mean() < 0.87


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize(("kind", "method"), [(few_inputs, "auto"), (two_classes, "isotonic")])
def test_a_budget_holds_though_the_final_model_ties_rows_that_the_folds_kept_apart(kind, method):
    new = inputs(population(kind, 20_000))
    budgets = np.linspace(0.05, 0.5, 10)
    fits = (adats_jax.fit(**rows, method=method) for rows in draws(kind, 1000, 8))
    assert np.mean([one.flag(**new, share=budget).mean() <= budget for one in fits for budget in budgets]) >= 0.9


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
def test_among_many_classes_a_recall_flags_few_more_rows_than_it_needs():
    def rows(seed):
        rng = np.random.default_rng(seed)
        logits = np.float32(2.5 * rng.normal(size=(8000, 300)) + 2.5 * (np.arange(300) < 10))
        return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)

    calibrator, (logits, _) = adats_jax.fit(*rows(0), method="temperature"), rows(1)
    assert np.mean([calibrator.flag(logits, recall=0.8, positive=one).mean() for one in range(10)]) < 0.164

"""Wherever labels meet scores, a reading that the rows refute is refused, and a weak classifier is not."""

import itertools
import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import adats_jax
from adats_jax.inputs.checks import check_labelled
from adats_jax.sklearn import AdaTSClassifier
from tests.classifiers import SHARED, fitted, multilabel, needs_shared, outputs
from tests.files.five_rows import LABELS, PREDICTED, SAID, assert_known_scores, save

CLEAN = outputs()
NEW = outputs(1)
OF_0, OF_1 = SAID.T
RANKED = np.argsort(-SAID, axis=1)


def track(labels, **options):
    tracker = adats_jax.Tracker(fitted("temperature"))
    tracker.observe(NEW.logits, ids=range(1000), period=1)
    try:
        tracker.label(range(1000), labels, **options)
    except adats_jax.InputError:
        assert tracker.history()[0]["labelled"] == 0
        raise


DOORS = {
    "fit": lambda labels, **options: adats_jax.fit(NEW.logits, labels, method="temperature", **options),
    "fit_seeds": lambda labels, **options: adats_jax.fit_seeds(
        NEW.logits, labels, seeds=[0], method="temperature", **options
    ),
    "evaluate": lambda labels, **options: adats_jax.evaluate(softmax(NEW.logits, axis=1), labels, **options),
    "compare": lambda labels, **options: adats_jax.compare(
        CLEAN._asdict(), NEW._asdict() | {"labels": labels}, methods=[], **options
    ),
    "monitor": lambda labels, **options: fitted("temperature").monitor(NEW.logits, labels=labels, **options),
    "adapt": lambda labels, **options: fitted("temperature").adapt(NEW.logits, labels=labels, **options),
    "tracker": track,
}
WRONG_LABELS = {
    "different orders": np.array([0, 2, 1, 3])[NEW.labels],
    "own predictions": NEW.logits.argmax(axis=1),
}


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize(
    ("door", "cause"),  # In a tracker, labels that are the predictions wait for their corrections.
    [case for case in itertools.product(DOORS, WRONG_LABELS) if case != ("tracker", "own predictions")],
)
def test_every_door_refuses_unless_the_labels_are_trusted(door, cause):
    with pytest.raises(adats_jax.InputError, match=f"{cause}.*trust_labels=True"):
        DOORS[door](WRONG_LABELS[cause])
    DOORS[door](WRONG_LABELS[cause], trust_labels=True)


@pytest.mark.parametrize(
    "command",
    [
        "fit a.npz -o out.adats --method temperature",
        "evaluate a.npz",
        "evaluate a.npz --calibrator model.adats",
        "compare a.npz --methods temperature --save out.adats",
        "monitor model.adats a.npz --labels labels",
        "adapt model.adats a.npz --labels labels -o out.adats",
        "track tracked --start model.adats --rows a.npz --outcomes a.npz",
    ],
)
def test_every_command_refuses_writes_nothing_and_names_a_flag_that_reads_it(command, adats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted("temperature").save("model.adats")
    np.savez("a.npz", logits=NEW.logits, labels=WRONG_LABELS["different orders"], id=np.arange(1000))
    status, _, errors = adats(*command.split())
    assert status == 2
    assert "(--label-names 0,2,1,3)" in errors
    assert not (tmp_path / "out.adats").exists()
    assert adats(*command.split(), "--label-names", "0,2,1,3")[0] == 0


KNOWN_ANSWERS = {
    "positive first": ({"prob_positive": OF_1, "prob_negative": OF_0, "label": LABELS}, ""),
    "fraud first": ({"prob_fraud": OF_1, "prob_ok": OF_0, "label": LABELS}, ""),
    "fraud first, as truth values": ({"prob_fraud": OF_1, "prob_ok": OF_0, "label": LABELS > 0}, ""),
    "ranked scores": (
        {"target": LABELS, "index_0": RANKED[:, 0], "index_1": RANKED[:, 1]}
        | {"prob_0": SAID.max(axis=1), "prob_1": SAID.min(axis=1)},
        "",
    ),
    "a prediction named like a label": ({"churn": LABELS, "Probability": OF_1, "Class": PREDICTED}, ""),
    "a prediction called label": ({"is_spam": LABELS > 0, "p0": OF_0, "p1": OF_1, "label": PREDICTED}, ""),
}
REMEDY = re.compile(r"--(?:label-names|class-names|labels) [\w,]+|--probabilities \w+ --predicted \w+ --prob\S+ \w+")


@pytest.mark.parametrize("copies", [1, 300])
@pytest.mark.parametrize("case", KNOWN_ANSWERS)
def test_a_misleading_table_is_refused_and_its_remedy_gives_the_known_figures(case, copies, adats, tmp_path):
    columns, flags = KNOWN_ANSWERS[case]
    path = save({name: np.tile(values, copies) for name, values in columns.items()}, tmp_path / "a.csv")
    status, _, errors = adats("evaluate", path, *flags.split())
    assert status == 2
    assert_known_scores(adats("evaluate", path, "--json", *flags.split(), *shlex.split(REMEDY.search(errors)[0])))


@pytest.mark.parametrize("names", [("prob_negative", "prob_positive"), ("prob_ok", "prob_fraud")])
def test_labels_count_named_columns_in_their_order(names, adats, tmp_path):
    path = save({names[0]: OF_0, names[1]: OF_1, "label": LABELS}, tmp_path / "a.csv")
    assert_known_scores(adats("evaluate", path, "--json"))


def test_class_names_state_how_the_labels_count():
    assert adats_jax.evaluate(SAID, LABELS, class_names=["positive", "negative"])["accuracy"] == pytest.approx(0.8)
    frame = pd.DataFrame({"prob_fraud": OF_1, "prob_ok": OF_0})
    assert adats_jax.evaluate(frame, LABELS, class_names=["ok", "fraud"])["accuracy"] == pytest.approx(0.8)


def test_a_calibrator_remembers_which_class_each_number_sampling_weights(adats, tmp_path):
    path = save(KNOWN_ANSWERS["fraud first"][0], tmp_path / "a.csv")
    model = tmp_path / "model.adats"
    assert adats("fit", path, "-o", model, "--method", "temperature", "--label-names", "ok,fraud")[0] == 0
    assert json.loads(adats("evaluate", path, "--calibrator", model, "--json")[1])["accuracy"] == pytest.approx(0.8)
    assert "a label is 1" in adats("evaluate", path, "--label-names", "ok")[2]


def test_a_column_of_class_0_is_refused_with_a_calibrator_and_without(adats, tmp_path):
    adats_jax.fit(probabilities=SAID, labels=LABELS, method="temperature").save(tmp_path / "model.adats")
    path = save({"y": np.tile(LABELS, 40), "probability": np.tile(OF_0, 40)}, tmp_path / "a.csv")
    for flags in ([], ["--calibrator", tmp_path / "model.adats"]):
        assert "(--probability-of 0)" in adats("evaluate", path, *flags)[2]
        assert json.loads(adats("evaluate", path, *flags, "--probability-of", 0, "--json")[1])["auroc"] == 1


def test_classes_that_are_spelt_in_two_ways_are_read_in_the_order_of_a_list(adats, tmp_path):
    said = softmax(NEW.logits[:, :3], axis=1)[NEW.labels < 3]
    labels = NEW.labels[NEW.labels < 3]
    columns = dict(zip(["model_away", "model_draw", "model_home"], said.T[::-1], strict=True))
    path = save(columns | {"label": np.array(["H", "D", "A"])[labels]}, tmp_path / "a.csv")
    assert "list the columns" in adats("evaluate", path, "--probabilities", "model", "--class-names", "H,D,A")[2]
    flags = "--probabilities", "model_home,model_draw,model_away", "--class-names", "H,D,A"
    assert adats("fit", path, *flags, "--method", "temperature", "-o", tmp_path / "model.adats")[0] == 0
    for reading in (flags, ("--calibrator", tmp_path / "model.adats")):
        accuracy = json.loads(adats("evaluate", path, *reading, "--json")[1])["accuracy"]
        assert accuracy == pytest.approx(np.mean(said.argmax(axis=1) == labels))


@pytest.mark.parametrize("rows", [30, 1500])
def test_indices_beside_numbered_folders_are_refused(rows):
    rng = np.random.default_rng(0)
    labels = rng.integers(12, size=rows)
    logits = 2 * np.eye(12)[labels] + rng.normal(size=(rows, 12))
    folders = sorted(map(str, range(12)))
    with pytest.raises(adats_jax.InputError, match=r"class_names=\['0', '1', '2', '3'"):
        adats_jax.fit(logits, labels, class_names=folders)
    scores = adats_jax.evaluate(softmax(logits, axis=1), np.array(folders, int)[labels], class_names=folders)
    assert scores["accuracy"] == pytest.approx(np.mean(logits.argmax(axis=1) == labels))


@pytest.mark.slow
def test_an_order_that_is_wrong_shows_among_a_thousand_classes():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(20_000) % 1000)
    logits = rng.standard_normal((20_000, 1000), np.float32)
    logits[range(20_000), labels] += 4
    assert not is_refused(logits=logits, labels=labels)
    assert is_refused(logits=logits, labels=np.argsort(np.arange(1000).astype(str))[labels])


def test_the_top_class_alone_is_checked_too(adats, tmp_path):
    top = {"predicted": NEW.logits.argmax(axis=1), "confidence": softmax(NEW.logits, axis=1).max(axis=1)}
    path = save(top | {"y": WRONG_LABELS["different orders"]}, tmp_path / "a.csv")
    assert "(--label-names 0,2,1,3)" in adats("evaluate", path)[2]
    scores = json.loads(adats("evaluate", path, "--label-names", "0,2,1,3", "--json")[1])
    assert scores["accuracy"] == pytest.approx(np.mean(top["predicted"] == NEW.labels))


def test_predictions_at_another_threshold_are_refused_too():
    said = np.random.default_rng(0).random(1000)
    with pytest.raises(adats_jax.InputError, match="own predictions"):
        adats_jax.evaluate(said, said > 0.2)


def test_the_columns_of_a_multi_label_task_are_checked():
    logits, labels, _ = multilabel()
    with pytest.raises(adats_jax.InputError, match="different orders"):
        adats_jax.fit(logits, labels[:, [0, 1, 3, 2]], multilabel=True)


def test_a_frozen_classifier_with_other_labels_is_refused():
    frozen = FrozenEstimator(LogisticRegression().fit(CLEAN.features, CLEAN.labels))
    with pytest.raises(adats_jax.InputError, match="different orders"):
        AdaTSClassifier(frozen).fit(NEW.features, WRONG_LABELS["different orders"])


def test_a_tracker_gathers_its_evidence_from_a_few_labels_a_day():
    tracker = adats_jax.Tracker(fitted("temperature"))
    labels = (NEW.labels + 1) % 4
    tracker.observe(NEW.logits, ids=range(1000), period=np.arange(1000) // 40)
    with pytest.raises(adats_jax.InputError, match="different orders"):
        for ids in np.split(np.arange(1000), 25):
            tracker.label(ids, labels[ids])
    tracker.label(ids, NEW.labels[ids])


def test_ranked_scores_get_no_other_order_of_the_labels_as_a_remedy():
    said = softmax(NEW.logits * np.where(NEW.labels == 3, 5, 0.3)[:, None], axis=1)
    with pytest.raises(adats_jax.InputError, match="seem to be ranks"):
        adats_jax.evaluate(-np.sort(-said), NEW.labels)


def test_a_column_keeps_the_class_that_it_had_in_the_fit(adats, tmp_path):
    both = pd.DataFrame({"prob_bad": OF_1, "prob_good": OF_0})
    in_python = adats_jax.fit(probabilities=both["prob_bad"], labels=LABELS, method="temperature")
    path = save({"prob_bad": OF_1, "label": LABELS}, tmp_path / "a.csv")
    assert adats("fit", path, "-o", tmp_path / "m.adats", "--method", "temperature")[0] == 0
    expected = in_python.predict_proba(probabilities=SAID)
    for calibrator in (in_python, adats_jax.load(tmp_path / "m.adats")):
        np.testing.assert_allclose(calibrator.predict_proba(probabilities=both.iloc[:, ::-1]), expected, atol=1e-5)
        for later in (both, both[["prob_good"]]):
            with pytest.raises(adats_jax.InputError, match="fitted on prob_bad"):
                calibrator.predict_proba(probabilities=later)
    command = "apply", tmp_path / "m.adats", path, "-o", tmp_path / "out.npy"
    for later, flags in ((both, []), (both[["prob_good"]], ["--probability-of", 0])):
        save(later, path)
        assert adats(*command, *flags)[0] == 0
        np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)
    assert "fitted on prob_bad" in adats(*command)[2]


def test_corrections_alone_are_all_mistakes_and_no_mismatch():
    tracker = adats_jax.Tracker(fitted("temperature"))
    tracker.observe(NEW.logits, ids=range(1000), period=1)
    predicted = NEW.logits.argmax(axis=1)
    is_late = (predicted != NEW.labels) & (predicted + NEW.labels == 1)
    tracker.label(range(1000), np.where(is_late, predicted, NEW.labels))
    tracker.label(np.flatnonzero(is_late), NEW.labels[is_late])
    assert tracker.history()[0]["accuracy"] == pytest.approx(np.mean(predicted == NEW.labels))


def is_refused(**rows):
    try:
        check_labelled(**rows)
    except adats_jax.InputError:
        return True
    return False


@pytest.mark.parametrize("classes", [2, 3, 30])
def test_a_useless_weak_biased_or_perfect_classifier_is_never_stopped(classes):
    rng = np.random.default_rng(classes)
    for _ in range(150):
        rows = rng.choice([5, 20, 100, 1000])
        labels = rng.choice(classes, rows, p=rng.dirichlet(np.ones(classes)))
        skill = rng.choice([0, 0.3, 2, 12])
        bias = rng.choice([0, 3]) * rng.normal(size=classes) * (skill < 12)
        logits = rng.choice([0.01, 1, 30]) * (skill * np.eye(classes)[labels] + rng.normal(size=(rows, classes)) + bias)
        assert not is_refused(logits=logits, labels=labels)


def shared_sets():
    """Every classifier's labelled rows, in all their splits, periods and corruptions."""
    for path in sorted(SHARED.glob("*/*/*.npz")):
        arrays = dict(np.load(path))
        if "labels" not in arrays:
            continue
        role = "logits" if "logits" in arrays else "probabilities"
        scores = arrays[role].reshape(-1, *arrays[role].shape[-2:])
        is_multilabel = path.parts[-3] == "multilabel"
        labels = arrays["labels"][None] if is_multilabel else np.broadcast_to(arrays["labels"], scores.shape[:2])
        for own_scores, own_labels in zip(scores, labels, strict=True):
            yield role, own_scores, own_labels
        for period in np.unique(arrays.get("period", [])):
            yield role, arrays[role][arrays["period"] == period], arrays["labels"][arrays["period"] == period]
    for path in sorted(SHARED.glob("*/*.npz")):
        arrays = dict(np.load(path))
        split = int(arrays.pop("calibration_rows"))
        labels = arrays.pop("labels")
        arrays.pop("features", None)
        for said in arrays.values():
            yield "probabilities", said[:split], labels[:split]
            yield "probabilities", said[split:], labels[split:]


@needs_shared
@pytest.mark.slow
def test_no_real_classifier_is_stopped_whole_or_in_part():
    count = 0
    for role, scores, labels in shared_sets():
        count += 1
        for rows in (10, 30, 100, 200, None):
            assert not is_refused(**{role: scores[:rows]}, labels=labels[:rows], multilabel=labels.ndim == 2)
    assert count > 500


@needs_shared
@pytest.mark.slow
def test_no_published_predictions_are_stopped(adats):
    for path in (SHARED / "predictions").glob("*.csv"):
        assert adats("evaluate", path)[0] == 0

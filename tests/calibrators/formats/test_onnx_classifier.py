"""`export_onnx(classifier=...)`: one model, from the classifier's inputs to the calibrator's answers."""

import functools

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from onnx import numpy_helper, parser

import adats_jax
from tests.classifiers import MEANS, fit, fitted, outputs

CLEAN, TEST = outputs(), outputs(1, rows=200)
SEEN = np.float32(MEANS * (np.arange(12) < 6))
# With these, a linear layer on the features gives the logits of `outputs`.
WEIGHTS = {"W": 2.5 * SEEN.T, "b": -1.25 * (SEEN**2).sum(axis=1), "two": np.float32(2), "first": np.eye(13, 12)}
LAST_LAYER = "product = MatMul(hidden, W) \n logits = Add(product, b)"
# A network whose input has one more column than its features.
NETWORK = "(float[N, 13] x) => ({outputs}) {{ hidden = MatMul(x, first) \n" + LAST_LAYER + "\n {more} }}"
WIDER = np.pad(TEST.features, ((0, 0), (0, 1)))


def written(folder, graph, opset=17):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> classifier {graph}')
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(WEIGHTS[one]), one) for one in used & {*WEIGHTS})
    onnx.save(model, folder / "classifier.onnx")
    return folder / "classifier.onnx"


def joined(calibrator, classifier, inputs, **options):
    path = classifier.with_name("joined.onnx")
    calibrator.export_onnx(path, classifier=classifier, **options)
    session = onnxruntime.InferenceSession(path)
    assert {one.name for one in session.get_inputs()} == set(inputs)
    return dict(zip((one.name for one in session.get_outputs()), session.run(None, inputs), strict=True))


@pytest.mark.parametrize(
    ("outputs", "more", "opset"),
    [
        ("float[N, 4] logits", "", 11),
        ("float[N, 4] logits", "", 21),
        ("float[N, 4] probabilities", "probabilities = Softmax(logits)", 17),
        ("float[N, 4] y", "p = Softmax(logits) \n y = Log(p)", 17),
        ("int64[N, 1] label, float[N, 4] p, float[N, 4] logits", "p = Softmax(logits) \n label = ArgMax(p)", 17),
    ],
)
def test_a_network_gives_the_input_of_its_last_layer(outputs, more, opset, tmp_path):
    classifier = written(tmp_path, NETWORK.format(outputs=outputs, more=more), opset)
    results = joined(fitted("auto"), classifier, {"x": WIDER}, coverage=0.9)
    assert list(results) == ["probabilities", "temperature", "prediction_set"]
    rows = TEST.logits, TEST.features
    np.testing.assert_allclose(results["probabilities"], fitted("auto").predict_proba(*rows), atol=2e-5)
    np.testing.assert_array_equal(results["prediction_set"], fitted("auto").predict_set(*rows, coverage=0.9))


def test_the_command_joins_them_too(adats, tmp_path):
    classifier = written(tmp_path, NETWORK.format(outputs="float[N, 4] logits", more=""))
    fitted("auto").save(tmp_path / "model.adats")
    status, *_ = adats("export", tmp_path / "model.adats", "-o", tmp_path / "out.onnx", "--classifier", classifier)
    assert status == 0
    served, _ = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"x": WIDER})
    np.testing.assert_allclose(served, fitted("auto").predict_proba(TEST.logits, TEST.features), atol=2e-5)


def test_where_two_tensors_may_be_the_features_it_asks(tmp_path):
    classifier = written(
        tmp_path, f"(float[N, 12] x) => (float[N, 4] logits) {{ hidden = Mul(x, two) \n {LAST_LAYER} }}"
    )
    with pytest.raises(adats_jax.InputError, match=r"own 'inputs', or a tensor that it makes of them \(hidden\)"):
        joined(fitted("auto"), classifier, {})
    results = joined(fitted("auto"), classifier, {"x": TEST.features / 2}, features_from="hidden")
    expected = fitted("auto").predict_proba(TEST.logits, TEST.features)
    np.testing.assert_allclose(results["probabilities"], expected, atol=2e-5)
    assert joined(fitted("temperature"), classifier, {"x": TEST.features})["probabilities"].shape == (200, 4)


def test_features_of_another_layer_are_not_taken_for_the_last_layers(tmp_path, monkeypatch):
    monkeypatch.setattr("adats_jax.numerics.projection._NARROWEST_EMBEDDING", 8)
    calibrator = fit(CLEAN.logits, CLEAN.labels, np.abs(CLEAN.features) + np.eye(4, 12)[CLEAN.labels])
    classifier = written(tmp_path, NETWORK.format(outputs="float[N, 4] logits", more=""))
    with pytest.raises(adats_jax.InputError, match="nor that of its last layer can be the fit's 12 features"):
        joined(calibrator, classifier, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "outputs are logits, aux_logits, and it is not clear"),
        ({"scores_from": "nowhere"}, "no tensor 'nowhere'"),
        ({"scores_from": "hidden"}, r"'hidden' has shape \('\?', 12\), but the scores must be \(batch, 4\)"),
        ({"scores_from": "logits", "features_from": "x"}, r"the features must be \(batch, 12\)"),
    ],
)
def test_a_tensor_that_is_unclear_or_wrong_is_refused(options, message, tmp_path):
    graph = NETWORK.format(outputs="float[N, 4] logits, float[N, 4] aux_logits", more="aux_logits = Neg(logits)")
    with pytest.raises(adats_jax.InputError, match=message):
        joined(fitted("auto"), written(tmp_path, graph), {}, **options)
    assert not (tmp_path / "joined.onnx").exists()


def test_the_classifiers_file_is_checked_and_never_overwritten(tmp_path):
    classifier = written(tmp_path, NETWORK.format(outputs="float[N, 4] logits", more=""))
    content = classifier.read_bytes()
    with pytest.raises(adats_jax.InputError, match="would overwrite the input"):
        fitted("auto").export_onnx(classifier, classifier=classifier)
    assert classifier.read_bytes() == content
    for broken in (b"", b"logit,label\n0.3,1\n", content[:-40]):
        classifier.write_bytes(broken)
        with pytest.raises(adats_jax.InputError, match="is not an ONNX model"):
            joined(fitted("auto"), classifier, {})


# From here on, the classifiers are real ones, written by their own converters.
TRAIN = outputs(2)
NAMES = np.array(["dog", "cat", "ant", "bee"])


def converted(folder, model, example, **options):
    from skl2onnx import to_onnx

    onnx.save(to_onnx(model, example, options=options or None), folder / "classifier.onnx")
    return folder / "classifier.onnx"


@pytest.mark.external
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
@pytest.mark.parametrize("scores", ["probabilities", "logits"])
def test_boosted_trees(library, classes, scores, tmp_path):
    import lightgbm
    import onnxmltools
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType

    kind = functools.partial(lightgbm.LGBMClassifier, verbose=-1) if library == "lightgbm" else xgboost.XGBClassifier
    model = kind(n_estimators=30, n_jobs=1).fit(TRAIN.features[:300], TRAIN.labels[:300] % classes)
    convert = getattr(onnxmltools, f"convert_{library}")
    onnx.save(convert(model, initial_types=[("input", FloatTensorType([None, 12]))]), tmp_path / "classifier.onnx")

    def rows(features):
        raw = {"raw_score" if library == "lightgbm" else "output_margin": True}
        said = model.predict(features, **raw) if scores == "logits" else model.predict_proba(features)
        return {scores: said, "features": features}

    calibrator = adats_jax.fit(**rows(CLEAN.features), labels=CLEAN.labels % classes)
    assert calibrator.uses_features
    results = joined(calibrator, tmp_path / "classifier.onnx", {"input": TEST.features}, recall=0.8, positive=1)
    np.testing.assert_allclose(results["probabilities"], calibrator.predict_proba(**rows(TEST.features)), atol=2e-4)
    np.testing.assert_array_equal(results["flagged"], calibrator.flag(**rows(TEST.features), recall=0.8, positive=1))


# Each with what is refused: a method of scoring, and perhaps a number of classes.
SCIKIT_LEARN = {
    "LogisticRegression": ({}, []),
    "GradientBoostingClassifier": ({"n_estimators": 5}, []),
    "RandomForestClassifier": ({"n_estimators": 5}, []),
    "MLPClassifier": ({"max_iter": 30}, []),
    "GaussianNB": ({}, []),
    "KNeighborsClassifier": ({}, []),
    "LinearSVC": ({}, []),
    "RidgeClassifier": ({}, []),
    "SGDClassifier": ({"alpha": 0.1}, []),
    "SGDClassifier with log loss": ({"alpha": 0.1, "loss": "log_loss"}, [("decision_function", 4)]),
    "AdaBoostClassifier": ({"n_estimators": 5}, [("decision_function", 2), ("decision_function", 4)]),
    "SVC": ({}, [("decision_function", 2)]),
}


@pytest.mark.external
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("name", SCIKIT_LEARN)
def test_scikit_learn_with_its_classes_in_another_order(name, classes, tmp_path):
    from sklearn.utils import all_estimators

    options, refused = SCIKIT_LEARN[name]
    model = dict(all_estimators())[name.split()[0]](**options)
    model.set_params(**{"random_state": 0} if "random_state" in model.get_params() else {})
    model.fit(TRAIN.features[:300], NAMES[TRAIN.labels[:300] % classes])
    classifier = converted(tmp_path, model, TEST.features[:1])

    def rows(method, features):
        said = getattr(model, method)(features)
        return {"probabilities" if method == "predict_proba" else "logits": said[:, ::-1] if said.ndim > 1 else -said}

    for method in filter(functools.partial(hasattr, model), ["predict_proba", "decision_function"]):
        given = {"labels": NAMES[CLEAN.labels % classes], "class_names": model.classes_[::-1]}
        calibrator = adats_jax.fit(**rows(method, CLEAN.features), **given, method="temperature")
        if (method, classes) in refused:
            with pytest.raises(adats_jax.InputError, match="not the plain softmax|disagree on the sign"):
                joined(calibrator, classifier, {})
            continue
        served = joined(calibrator, classifier, {"X": TEST.features})["probabilities"]
        np.testing.assert_allclose(served, calibrator.predict_proba(**rows(method, TEST.features)), atol=1e-3)


@pytest.mark.external
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("by_name", [False, True])
def test_a_scaler_before_the_classifier_makes_it_ask(by_name, tmp_path):
    from sklearn.compose import make_column_transformer
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def raw(rows):
        values = 50 * rows.features + 100
        return pd.DataFrame(values, columns=list("abcdefghijkl")) if by_name else values

    scaler = make_column_transformer((StandardScaler(), list(range(12)))) if by_name else StandardScaler()
    model = make_pipeline(scaler, MLPClassifier(3, max_iter=60, random_state=0)).fit(raw(TRAIN), TRAIN.labels)
    calibrator = adats_jax.fit(None, CLEAN.labels, raw(CLEAN), probabilities=model.predict_proba(raw(CLEAN)))
    classifier = converted(tmp_path, model, raw(TEST)[:1])
    with pytest.raises(adats_jax.InputError, match="own 'inputs', or a tensor that it makes of them"):
        joined(calibrator, classifier, {})
    inputs = {name: raw(TEST)[[name]].to_numpy() for name in raw(TEST)} if by_name else {"X": raw(TEST)}
    served = joined(calibrator, classifier, inputs, features_from="inputs")["probabilities"]
    expected = calibrator.predict_proba(probabilities=model.predict_proba(raw(TEST)), features=raw(TEST))
    np.testing.assert_allclose(served, expected, atol=1e-4)


@pytest.mark.external
@pytest.mark.parametrize("trees", [10, 20, 30, 50, 500])
def test_a_forests_unanimous_votes_survive_its_rounding(trees, tmp_path):
    from sklearn.ensemble import RandomForestClassifier

    model = RandomForestClassifier(trees, max_features=None, random_state=0)
    model.fit(TRAIN.features[:100], TRAIN.features[:100, 0] + TRAIN.features[:100, 1] / 4 > 0)
    labels = CLEAN.features[:, 0] + CLEAN.features[:, 1] / 4 > 0
    calibrator = adats_jax.fit(probabilities=model.predict_proba(CLEAN.features), labels=labels, method="temperature")
    votes = model.predict_proba(TEST.features)
    assert (votes == 0).any(axis=0).all()
    served = joined(calibrator, converted(tmp_path, model, TEST.features[:1]), {"X": TEST.features})["probabilities"]
    np.testing.assert_allclose(served, calibrator.predict_proba(probabilities=votes), rtol=0.01)


def table(rows):
    cities = np.where(rows.features[:, 7] > 0.5, "Lima", NAMES[rows.labels])
    return pd.DataFrame({"home town": cities, "temperature": rows.features[:, 6], "income": rows.features[:, 0]})


@pytest.mark.external
def test_a_pipeline_shares_its_columns_with_the_calibrator(tmp_path):
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import GradientBoostingClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    encoder = make_column_transformer((OneHotEncoder(), [0]), (StandardScaler(), [1, 2]))
    model = make_pipeline(encoder, GradientBoostingClassifier(n_estimators=2)).fit(table(TRAIN), TRAIN.labels)
    calibrator = adats_jax.fit(None, CLEAN.labels, table(CLEAN), probabilities=model.predict_proba(table(CLEAN)))
    frame = table(TEST)
    inputs = {name.replace(" ", "_"): frame[[name]].to_numpy() for name in frame}
    results = joined(calibrator, converted(tmp_path, model, frame[:1]), inputs)
    expected = calibrator.predict_proba(probabilities=model.predict_proba(frame), features=frame)
    assert calibrator.uses_features
    np.testing.assert_allclose(results["probabilities"], expected, atol=1e-4)


@pytest.mark.external
def test_a_category_that_the_classifier_takes_as_a_code_becomes_an_input_of_text(tmp_path):
    import lightgbm
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    def coded(rows):
        frame = table(rows)
        return np.float32(frame.assign(**{"home town": pd.Categorical(frame["home town"]).codes}))

    model = lightgbm.LGBMClassifier(n_estimators=2, verbose=-1, n_jobs=1).fit(coded(TRAIN), TRAIN.labels)
    types = [("input", FloatTensorType([None, 3]))]
    onnx.save(onnxmltools.convert_lightgbm(model, initial_types=types), tmp_path / "classifier.onnx")
    calibrator = adats_jax.fit(None, CLEAN.labels, table(CLEAN), probabilities=model.predict_proba(coded(CLEAN)))
    inputs = {"input": coded(TEST), "home town": table(TEST)[["home town"]].to_numpy()}
    with pytest.warns(adats_jax.CalibrationWarning, match="each is a new input: home town"):
        results = joined(calibrator, tmp_path / "classifier.onnx", inputs)
    expected = calibrator.predict_proba(probabilities=model.predict_proba(coded(TEST)), features=table(TEST))
    np.testing.assert_allclose(results["probabilities"], expected, atol=1e-4)

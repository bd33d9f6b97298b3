"""The layouts of other tools, as their own docs or source give them."""

import dataclasses
import shlex
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from scipy.special import softmax

import adats_jax
from adats_jax.files.loading import Reader
from adats_jax.files.tables.literals import parse_literal
from tests.files.five_rows import LABELS, NAMES, PREDICTED, SAID, assert_known_scores, save

ROWS = SAID.tolist()


def dense(values):
    return {"type": 1, "size": None, "indices": None, "values": values}


def sparse(values):
    return {"type": 0, "size": len(values), "indices": [1, 0], "values": values[::-1]}


def by_class(prefix):
    return {f"{prefix}{name}": column for name, column in zip(NAMES, SAID.T, strict=True)}


TABLES = {
    "tidymodels": ({".pred_class": NAMES[PREDICTED], **by_class(".pred_"), "Class": NAMES[LABELS]}, ""),
    "tidymodels by a prefix": (
        {".pred_class": NAMES[PREDICTED], **by_class(".pred_"), "y": NAMES[LABELS]},
        "--probabilities .pred",
    ),
    "tidymodels by a list": (by_class(".pred_") | {"y": NAMES[LABELS]}, "--probabilities .pred_poor,.pred_good"),
    "tidymodels of 0 and 1": ({".pred_0": SAID[:, 0], ".pred_1": SAID[:, 1], "y": LABELS}, "--probabilities .pred_1"),
    "mlr3": ({"truth": NAMES[LABELS], "response": NAMES[PREDICTED], **by_class("prob.")}, ""),
    "PyCaret": ({"y": NAMES[LABELS], "prediction_label": NAMES[PREDICTED], **by_class("prediction_score_")}, ""),
    "Spark, dense": ({"label": LABELS * 1.0, "prediction": PREDICTED * 1.0, "probability": list(map(dense, ROWS))}, ""),
    "Spark, mixed": ({"label": LABELS, "probability": [*map(dense, ROWS[:2]), *map(sparse, ROWS[2:])]}, ""),
    "Spark's str": ({"label": LABELS, "probability": [f"(2,[0,1],[{a},{b}])" for a, b in ROWS]}, ""),
    "Spark's repr": (
        {
            "label": LABELS,
            "probability": [f"DenseVector({ROWS[0]})"]
            + [f"SparseVector(2, {dict(enumerate(row))})" for row in ROWS[1:]],
        },
        "",
    ),
    "BigQuery ML": (
        {
            "state": NAMES[LABELS],
            "predicted_state": NAMES[PREDICTED],
            "predicted_state_probs": [[{"label": "poor", "prob": b}, {"label": "good", "prob": a}] for a, b in ROWS],
        },
        "--labels state",
    ),
    "BigQuery ML of numbers": (
        {
            "label": LABELS,
            "predicted_label_probs": [[{"label": 1, "prob": b}, {"label": 0, "prob": a}] for a, b in ROWS],
        },
        "",
    ),
    "BigQuery's JSON, all in quotes": (
        {
            "label": LABELS.astype(str),
            "predicted_label_probs": [
                [{"label": "1", "prob": str(b)}, {"label": "0", "prob": str(a)}] for a, b in ROWS
            ],
        },
        "",
    ),
    "datasets' lists in a record": (
        {"label": NAMES[LABELS], "scores": [{"label": ["poor", "good"], "score": row[::-1]} for row in ROWS]},
        "",
    ),
    "NumPy's scalars": ({"label": LABELS, "probs": [str(list(row)) for row in np.float32(SAID)]}, ""),
    "NumPy's scalars by name": (
        {"label": NAMES[LABELS], "probs": [str(dict(zip(NAMES, row, strict=True))) for row in SAID]},
        "",
    ),
    "NumPy's str": ({"label": LABELS, "probs": list(map(str, SAID))}, ""),
    "Keras, with one output": ({"label": LABELS, "probs": SAID[:, :1].tolist()}, "--probability-of 0"),
    "Keras, with one-hot labels": ({"labels": np.eye(2, dtype=int)[LABELS].tolist(), "probs": ROWS}, ""),
    "a longer name": (
        {"y": LABELS, "Risk": SAID[:, 1], "Risk band": NAMES[PREDICTED]},
        "--probabilities risk",
    ),
    "NumPy's repr": ({"label": LABELS, "probs": list(map(repr, np.float32(SAID)))}, ""),
    "PyTorch's repr": ({"label": LABELS, "probs": [f"tensor({row}, device='cuda:0')" for row in ROWS]}, ""),
    "a tuple": ({"label": LABELS, "probs": [str(tuple(row)) for row in ROWS]}, ""),
}


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("tool", TABLES)
def test_a_tools_table_gives_the_known_scores(tool, suffix, adats, tmp_path):
    columns, flags = TABLES[tool]
    assert_known_scores(adats("evaluate", save(columns, tmp_path / f"a.{suffix}"), "--json", *shlex.split(flags)))


@pytest.mark.parametrize("tool", ["Spark, mixed", "BigQuery ML of numbers", "datasets' lists in a record"])
def test_so_does_every_other_source(tool, tmp_path):
    frame = pd.DataFrame(TABLES[tool][0])
    arrays_in_cells = pd.read_parquet(save(frame, tmp_path / "a.parquet"))
    sources = frame, pa.table(frame), frame.to_dict("records"), arrays_in_cells
    for source in (*sources, save(arrays_in_cells, tmp_path / "a.csv")):
        np.testing.assert_allclose(softmax(Reader().outputs(source).logits, axis=1), SAID, atol=1e-6)


def test_sparks_features_are_vectors_too_and_a_bad_one_is_named(tmp_path):
    features = [{"type": 0, "size": 4, "indices": [row][: row % 4], "values": [2.0][: row % 4]} for row in range(5)]
    columns = {"label": LABELS, "probability": list(map(dense, ROWS)), "features": features}
    read = Reader().outputs(save(columns, tmp_path / "a.parquet"))
    np.testing.assert_array_equal(read.features, np.eye(5, 4) * [0, 2, 2, 2])
    for change in ({"indices": [4]}, {"indices": [-1]}, {"size": 10**9}):
        columns["features"] = [features[0], features[1] | change, *features[2:]]
        with pytest.raises(adats_jax.InputError, match="row 1: the cell in column features"):
            Reader().outputs(save(columns, tmp_path / "a.parquet"))


@dataclasses.dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


def tokens(listed, key="logprob"):
    return [{"token": token, key: float(np.log(mass))} for token, mass in listed.items()]


def step(listed):
    return tokens(listed)[0] | {"bytes": [65], "top_logprobs": tokens(listed)}


def vllm(listed):
    return {70 + rank: Logprob(float(np.log(mass)), rank, token) for rank, (token, mass) in enumerate(listed.items())}


def gemini(listed, top, key):
    return {"chosenCandidates": tokens(listed, key)[:1], top: [{"candidates": tokens(listed, key)}]}


ANSWER = {"A": 0.6, "B": 0.39, "C": 0.01}
END = {"</s>": 0.9, " ": 0.05, "B": 0.05}
ANSWERS = {
    "Ollama": ("logprobs", [step(ANSWER)]),
    "Ollama, with more tokens": ("logprobs", [step(ANSWER), step(END)]),
    "after a mark": ("logprobs", [step({"**": 0.9, "C": 0.1}), step(ANSWER), step(END)]),
    "OpenAI": ("logprobs", {"content": [step(ANSWER)], "refusal": None}),
    "OpenAI, whole": ("choices", [{"message": {"content": "A"}, "logprobs": {"content": [step(ANSWER)]}}]),
    "OpenAI's completions": (
        "logprobs",
        {"tokens": ["A"], "top_logprobs": [{k: np.log(v).item() for k, v in ANSWER.items()}]},
    ),
    "OpenAI's batches": (
        "response",
        {"status_code": 200, "body": {"choices": [{"logprobs": {"content": [step(ANSWER)]}}]}},
    ),
    "Gemini": ("logprobsResult", gemini(ANSWER, "topCandidates", "logProbability")),
    "Gemini's SDK": (
        "candidates",
        [{"content": {"role": "model"}, "logprobs_result": gemini(ANSWER, "top_candidates", "log_probability")}],
    ),
    "Gemini's list": ("top_logprobs", tokens(ANSWER, "logProbability")),
    "vLLM": ("logprobs", [vllm(ANSWER), vllm(END)]),
    "vLLM, one token": ("logprobs", vllm(ANSWER)),
}


@pytest.mark.parametrize("tool", ANSWERS)
def test_a_language_models_answer_gives_its_alternatives(tool, tmp_path):
    name, answer = ANSWERS[tool]
    frame = pd.DataFrame({name: [answer] * 3, "label": list("ABC")})
    sources = [frame, frame.to_dict("records"), *(save(frame, tmp_path / one) for one in ("a.csv", "a.jsonl"))]
    sources += [] if "vLLM" in tool else [save(frame, tmp_path / "a.parquet")]
    results = [Reader().outputs(source).logits for source in sources]
    for logits in (adats_jax.from_top_logprobs([answer], list("ABC"))["logits"], *results):
        np.testing.assert_allclose(softmax(logits[0]), list(ANSWER.values()), atol=1e-6)


def test_an_answer_that_no_label_has_is_not_dropped_from_the_options():
    with pytest.raises(adats_jax.InputError, match="answers A, which no label is; .* --class-names"):
        Reader().outputs([{"logprobs": [step(ANSWER)], "label": label} for label in "BC"])


def test_free_text_labels_are_not_taken_for_the_options():
    with pytest.raises(adats_jax.InputError, match="give the options as --class-names"):
        Reader().open([{"logprobs": [step(ANSWER)], "label": f"answer {row}"} for row in range(1001)])


def test_maps_of_records_and_a_clients_objects(tmp_path):
    entries = [(key, dataclasses.asdict(value)) for key, value in vllm(ANSWER).items()]
    kind = pa.map_(pa.int32(), pa.array([entries[0][1]]).type)
    table = pa.table({"logprobs": pa.array([[entries]] * 3, pa.list_(kind)), "label": list("ABC")})
    objects = [types.SimpleNamespace(**one) for one in tokens(ANSWER)]
    content = [types.SimpleNamespace(token="A", logprob=-0.5, top_logprobs=objects)]
    for logits in (Reader().outputs(table).logits, adats_jax.from_top_logprobs([content], list("ABC"))["logits"]):
        np.testing.assert_allclose(softmax(logits[0]), list(ANSWER.values()), atol=1e-6)


@pytest.mark.parametrize("placeholder", [-9999, -9999.0, -np.inf])
def test_a_listed_placeholder_is_very_unlikely(placeholder):
    logits = adats_jax.from_top_logprobs([{"A": -0.7, "B": -1.6, "C": placeholder}], list("ABC"))["logits"]
    assert np.isfinite(logits).all()
    assert softmax(logits[0])[2] < 1e-9


def nested(depth):
    return [step(ANSWER)] if not depth else {"content": nested(depth - 1)}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([step(END), step(ANSWER), step(ANSWER)], "in token 1 or in token 2"),
        ([step(ANSWER) | {"top_logprobs": []}], "asked for its top log-probabilities"),
        ({"content": None, "refusal": [step(ANSWER)]}, "lists no token"),
        ({7: Logprob(-0.1, 1, None)}, "lacks a token"),
        (nested(20), "past the limit of 16 levels"),
    ],
)
def test_an_answer_that_cannot_be_read_says_why(answer, message):
    with pytest.raises(adats_jax.InputError, match=message):
        adats_jax.from_top_logprobs([answer], list("ABC"))


def test_a_cell_is_never_run_and_a_formula_is_no_number():
    for cell in ("[exp(0.5), 1]", "[__import__('os').getcwd()]", "[0.1 0.2 ... 0.3]", "[1 + 2]"):
        assert parse_literal(cell) == cell
    assert parse_literal("[' ' 'a' \"it's\"]") == [" ", "a", "it's"]


@pytest.mark.parametrize("rows", ["0.91,0.09\n0.17,0.83\n", "3;1\n2;5\n", "0.3\n0.2\n", "cat,0.9,0.1\ndog,0.2,0.8\n"])
@pytest.mark.parametrize("flags", [[], ["--probabilities", "*"]])
def test_bare_numbers_are_told_that_they_have_no_header(rows, flags, adats, tmp_path):
    adats_jax.fit(probabilities=SAID, labels=LABELS, method="temperature").save(tmp_path / "m.adats")
    (tmp_path / "a.csv").write_text(rows)
    status, _, errors = adats("apply", tmp_path / "m.adats", tmp_path / "a.csv", "-o", tmp_path / "out.csv", *flags)
    assert status == 2
    assert "no header" in errors


LOGITS = np.log(np.tile([0.5, 0.3, 0.2], (5, 1)))
MULTILABEL = {"logits": LOGITS, "multilabel": True}
MATRIX = np.eye(5, 3, dtype=int)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probabilities": [[0.9, 0.3, 0.1]] * 5, "labels": LABELS}, r"to 1.3 \(are they one-vs-rest"),
        ({"probabilities": [[0.4, 0.3, 0.1]] * 5, "labels": LABELS}, "class missing.*one-vs-rest"),
        ({"logits": (LOGITS, np.ones((5, 7, 8))), "labels": LABELS}, "tuple of several outputs.*Trainer.predict"),
        ({"logits": (LOGITS, (np.ones((5, 7, 8)),) * 2), "labels": LABELS}, "tuple of several outputs"),
        ({"logits": (LOGITS, LOGITS), "labels": LABELS}, "tuple of several outputs"),
        ({"probabilities": [SAID] * 3, "labels": MATRIX}, "MultiOutputClassifier"),
        ({"probabilities": [SAID] * 3, "labels": MATRIX, "multilabel": True}, "MultiOutputClassifier"),
        ({"probabilities": [SAID, SAID, np.ones((5, 1))], "labels": MATRIX}, "MultiOutputClassifier"),
        (MULTILABEL | {"labels": [[0, 2], [1], [], [0], [2]]}, "MultiLabelBinarizer"),
        (MULTILABEL | {"labels": [[0, 2]] * 5}, "MultiLabelBinarizer"),
        (MULTILABEL | {"labels": pd.Series([["a"], ["a", "b"], [], ["c"], ["a"]])}, "MultiLabelBinarizer"),
        (MULTILABEL | {"labels": [{0, 2}] * 5}, "MultiLabelBinarizer"),
        ({"logits": LOGITS, "labels": [[0, 2], [1], [1], [0], [2]]}, "MultiLabelBinarizer"),
    ],
)
def test_other_shapes_get_a_message_that_names_the_cause(arguments, message):
    with pytest.raises(adats_jax.InputError, match=message):
        adats_jax.fit(**arguments, method="temperature")


@pytest.mark.parametrize("flags", [[], ["--multilabel"]])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_so_do_lists_of_labels_in_a_file(suffix, flags, adats, tmp_path):
    columns = {"logits": LOGITS.tolist(), "labels": [[0, 2], [1], [], [0], [2]]}
    assert "MultiLabelBinarizer" in adats("evaluate", save(columns, tmp_path / f"a.{suffix}"), *flags)[2]


def test_a_pipeline_that_gave_only_the_top_class_is_told_to_give_all(adats, tmp_path):
    columns = {"label": NAMES[LABELS], "scores": [[{"label": "good", "score": 0.9}]] * 5}
    assert "top_k=None" in adats("evaluate", save(columns, tmp_path / "a.jsonl"))[2]

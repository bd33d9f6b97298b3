"""Folders of Parquet parts, columns with other names and types, and calibrators kept in other stores."""

import io
import json
import tempfile
import urllib.parse

import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit

import adats_jax
from adats_jax.files.loading import Reader
from adats_jax.files.roles import Names
from tests.classifiers import fitted, outputs

RNG = np.random.default_rng(0)
TRUTH = RNG.normal(size=240)
TABLE = pd.DataFrame({"prob": expit(2 * TRUTH), "label": 1 * (RNG.random(240) < expit(TRUTH))})


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_is_the_table(data, reader=None):
    read = (reader or Reader()).outputs(data)
    np.testing.assert_allclose(np.diff(read.logits)[:, 0], 2 * TRUTH, atol=1e-4)
    np.testing.assert_array_equal(read.labels, TABLE["label"])
    return read


def test_a_folder_as_spark_writes_it_is_one_table_in_the_order_of_its_parts(tmp_path):
    for part in range(12):
        (folder := tmp_path / "lake" / f"day=2026-03-0{1 + part // 6}").mkdir(parents=True, exist_ok=True)
        rows = TABLE[20 * part : 20 * part + 20]
        rows[rows.columns[:: (-1) ** part]].to_parquet(
            folder / f"part-{part}.{'parquet.gzip' if part % 2 else 'parquet'}"
        )
        (folder / f".part-{part}.snappy.parquet.crc").write_bytes(b"crc")
    TABLE[:0].to_parquet(folder / "part-99.parquet")
    (tmp_path / "lake/_SUCCESS").touch()
    (tmp_path / "lake/_temporary").mkdir()
    TABLE.to_parquet("lake/_temporary/part-0.parquet")
    read = assert_is_the_table("lake", Reader(Names(by="day")))
    assert read.segment_names == ("2026-03-01", "2026-03-02")
    assert read.segments.tolist() == [0] * 120 + [1] * 120
    TABLE[["label"]].to_parquet(folder / "part-100.parquet")
    with pytest.raises(adats_jax.InputError, match="row 240: the cell in column prob is empty"):
        Reader().outputs("lake")
    (tmp_path / "lake/_delta_log").mkdir()
    with pytest.raises(adats_jax.InputError, match="a Delta table"):
        Reader().outputs("lake")


def test_linked_partitions_and_escaped_keys_are_read_as_arrow_reads_them(tmp_path):
    for folder, rows in (("lake/my%20key=a%2Fb", TABLE[:100]), ("elsewhere", TABLE[100:])):
        (tmp_path / folder).mkdir(parents=True)
        rows.to_parquet(f"{folder}/part.parquet")
    (link := tmp_path / "lake/my%20key=c").symlink_to("../elsewhere")
    (tmp_path / "lake/README.md").write_text("Scores")
    read = assert_is_the_table("lake", Reader(Names(by="my key")))
    assert read.segment_names == ("a/b", "c")
    assert read.segments.tolist() == [0] * 100 + [1] * 140
    for target, message in (("../gone", "a link to nothing"), ("my%20key=a%2Fb", "count twice")):
        link.unlink()
        link.symlink_to(target)
        with pytest.raises(adats_jax.InputError, match=message):
            Reader().outputs("lake")
    link.unlink()
    (tmp_path / "lake/my%20key=a%2Fb/000001_0").write_bytes(b"")
    with pytest.raises(adats_jax.InputError, match="000001_0.*not valid Parquet"):
        Reader().outputs("lake")


def test_a_folder_that_polars_split_by_label_is_applied_but_never_written_into(adats):
    pl.from_pandas(TABLE).write_parquet("lake", partition_by="label")
    assert adats("fit", "lake", "-o", "m.adats", "--method", "temperature")[0] == 0
    expected = adats_jax.fit(probabilities=TABLE["prob"], labels=TABLE["label"], method="temperature")
    assert adats_jax.load("m.adats").summary.temperature == pytest.approx(expected.summary.temperature, rel=1e-4)
    assert adats("apply", "m.adats", "lake", "-o", "out.csv", "--keep", "label")[0] == 0
    assert pd.read_csv("out.csv")["label"].tolist() == sorted(TABLE["label"])
    assert adats("apply", "m.adats", "lake", "-o", "lake/out.parquet")[0] == 2


def test_a_calibrator_remembers_its_columns_and_a_flag_overrules_them(adats):
    own = TABLE.set_axis(["risk", "outcome"], axis=1).assign(prob=0.5, risk_band="low", other=1 - TABLE["prob"])
    own.to_csv("a.csv")
    adats("fit", "a.csv", "-o", "m.adats", "--probabilities", "risk", "--labels", "outcome", "--method", "temperature")
    expected = adats_jax.load("m.adats").predict_proba(probabilities=TABLE["prob"])[:, 1]
    TABLE.to_csv("usual.csv")
    for flags, wanted in (
        (["a.csv"], expected),
        (["usual.csv"], expected),
        (["a.csv", "--probabilities=other"], 1 - expected),
    ):
        assert adats("apply", "m.adats", *flags, "-o", "out.csv")[0] == 0
        np.testing.assert_allclose(pd.read_csv("out.csv")["prob_1"], wanted, atol=1e-5)
    assert json.loads(adats("monitor", "m.adats", "a.csv", "--json")[1])[0]["kind"] == "none"
    assert "lacks" not in adats("evaluate", "a.csv", "--calibrator", "m.adats")[2]
    cautions = " ".join(adats("evaluate", "usual.csv", "--calibrator", "m.adats")[2].split())
    assert "risk, so the probabilities are read from prob" in cautions
    assert "outcome, so the labels" in cautions
    assert "Probabilities were read from: risk" in adats("show", "m.adats")[1]


@pytest.mark.parametrize("name", ["y_pred_proba", "predicted_probability", "y_pred_proba_1", "Pred Prob"])
def test_common_names_are_recognised(name):
    assert_is_the_table(TABLE.rename(columns={"prob": name}).assign(y_pred=0))


def test_common_names_may_name_the_classes():
    pets = {"y_pred_proba_cat": 1 - TABLE["prob"], "y_pred_proba_dog": TABLE["prob"]}
    frame = pd.DataFrame(pets | {"y_true": TABLE["label"].map({0: "cat", 1: "dog"})})
    assert assert_is_the_table(frame).class_names == ("cat", "dog")


def test_compare_monitors_a_later_file_that_lacks_the_named_labels(adats):
    TABLE.rename(columns={"label": "outcome"}).to_csv("a.csv")
    TABLE[["prob"]].to_csv("b.csv")
    status, output, _ = adats("compare", "a.csv", "b.csv", "--labels", "outcome", "--methods", "temperature", "--json")
    assert status == 0
    assert json.loads(output)["drift"][0]["kind"] == "none"
    assert "no 'outcom' for the labels" in adats("compare", "a.csv", "b.csv", "--labels", "outcom")[2]


def test_an_unused_column_may_hold_anything(tmp_path):
    odd = [1, "two", None, [3, "four"], {"five": 5}, 10**30, True, 0.5] * 30
    rows = [row | {"note": note} for row, note in zip(TABLE.to_dict("records"), odd, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_is_the_table("a.jsonl")
    assert_is_the_table(TABLE.assign(note=odd))


def test_bands_are_categories_and_a_struct_is_named():
    frame = TABLE.assign(band=pd.cut(TRUTH, [-9, 0, 9]), place=[{"x": 1}] * 240)
    frame.drop(columns="band").to_parquet("a.parquet")
    assert Reader(Names(features="band")).calibration_set(frame).schema.categories == (("(-9, 0]", "(0, 9]"),)
    calibrator = adats_jax.fit(2 * TRUTH, TABLE["label"], frame[["band"]], method="temperature")
    assert calibrator.novelty(2 * TRUTH, frame[["band"]]).shape == (240,)
    for data in (frame, "a.parquet"):
        with pytest.raises(adats_jax.InputError, match="column place"):
            Reader(Names(features="place")).outputs(data)
    with pytest.raises(adats_jax.InputError, match="column place"):
        adats_jax.fit(2 * TRUTH, TABLE["label"], frame[["place"]])


def test_a_calibrator_goes_through_a_file_object_and_an_orbax_checkpoint(tmp_path):
    buffer, (logits, _, features) = io.BytesIO(), outputs(1)
    fitted("adats").save(buffer)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {"calibrator": np.frombuffer(buffer.getvalue(), np.uint8)})
        checkpointer.wait_until_finished()
        restored = adats_jax.load(io.BytesIO(checkpointer.restore(tmp_path / "step")["calibrator"]))
    expected = fitted("adats").predict_proba(logits, features)
    np.testing.assert_array_equal(restored.predict_proba(logits, features), expected)
    with tempfile.NamedTemporaryFile("w") as text, pytest.raises(adats_jax.InputError, match="binary"):
        fitted("adats").save(text)
    with pytest.raises(adats_jax.InputError, match="not a calibrator"):
        adats_jax.load(buffer)


def test_a_stray_quote_does_not_swallow_rows(tmp_path):
    texts = ["fine"] * 100 + ['"Great film'] + ["fine"] * 9 + ['truly great"'] + ['"Good" enough'] * 129
    lines = [f"{text}\t{row.prob}\t{row.label}\n" for text, row in zip(texts, TABLE.itertuples(), strict=True)]
    (tmp_path / "raw.tsv").write_text("text\tprob\tlabel\n" + "".join(lines))
    with pytest.raises(adats_jax.InputError, match="a quote in line 102 joins it with the next 10 rows"):
        Reader().outputs("raw.tsv")
    TABLE.assign(text=[f"{text}\nmore\tand\tmore" for text in texts]).to_csv("quoted.tsv", sep="\t", index=False)
    assert_is_the_table("quoted.tsv")


def test_a_segment_may_be_spelt_loosely():
    towns = ["Köln"] * 100 + ["ko\u0308ln", "KÖLN."] + ["Oslo"] * 138
    assert Reader(Names(by="town")).outputs(TABLE.assign(town=towns)).segment_names == ("Köln", "Oslo")


@pytest.mark.parametrize(("key", "values"), [("zip", ["01234", "98765"]), ("_day", [3, 12]), ("a b", ["x/y", "-0"])])
def test_a_partition_key_keeps_its_spelling(key, values, adats, tmp_path):
    for value in values:
        folder = tmp_path / "parts" / f"{urllib.parse.quote(key)}={urllib.parse.quote(str(value), safe='')}"
        (folder / "_temporary").mkdir(parents=True)
        for path in (folder / "part-0.parquet", folder / "_temporary" / "part-0.parquet"):
            pd.DataFrame({"prob": [0.25]}).to_parquet(path)
    adats_jax.fit(probabilities=[0.2, 0.7, 0.6], labels=[0, 1, 0], method="temperature").save(tmp_path / "m.adats")
    assert (
        adats("apply", tmp_path / "m.adats", tmp_path / "parts", "-o", tmp_path / "out.parquet", "--keep", key)[0] == 0
    )
    assert sorted(pd.read_parquet(tmp_path / "out.parquet")[key]) == sorted(values)

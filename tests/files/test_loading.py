import gzip
import io
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from adats_jax import InputError
from adats_jax.files.cache import write_cache, write_npy_header
from adats_jax.files.loading import Reader
from adats_jax.files.roles import Names
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.schema import Schema
from tests.classifiers import outputs

LOGITS, LABELS, FEATURES = outputs(rows=30)
ARRAYS = {"logits": LOGITS, "labels": LABELS, "features": FEATURES}
FRAME = pd.concat(
    [
        pd.DataFrame({"label": LABELS}),
        pd.DataFrame(LOGITS).add_prefix("logit_"),
        pd.DataFrame(FEATURES).add_prefix("feature_"),
    ],
    axis=1,
)
VECTORS = pd.DataFrame({"label": LABELS, "logits": list(LOGITS), "embedding": list(FEATURES)})
CSV = FRAME.to_csv(index=False)
HEADER, FIRST, *REST = CSV.splitlines(keepends=True)


def assert_clean(path, reader=None):
    read = (reader or Reader()).outputs(path)
    np.testing.assert_allclose(read.logits - read.logits[:, :1], LOGITS - LOGITS[:, :1], atol=1e-5)
    np.testing.assert_array_equal(read.labels, LABELS)
    np.testing.assert_allclose(read.features, FEATURES, atol=1e-6)


def saved(save, *arguments, **options):
    buffer = io.BytesIO()
    save(buffer, *arguments, **options)
    return buffer.getvalue()


def npz_claiming(shape):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("logits.npy", saved(write_npy_header, shape, np.float32))
        archive.writestr("labels.npy", saved(np.save, LABELS))
    return buffer.getvalue()


ORDINARY = {
    "plain.npz": saved(np.savez, **ARRAYS),
    "other names.npz": saved(np.savez_compressed, Logits=LOGITS, y=LABELS, embeddings=FEATURES, ids=np.array([{}])),
    "column-major.npz": saved(np.savez, **{name: np.asfortranarray(array) for name, array in ARRAYS.items()}),
    "big-endian.npz": saved(np.savez, **(ARRAYS | {"logits": LOGITS.astype(">f4")})),
    "plain.safetensors": safetensors.numpy.save({"logits": LOGITS, "targets": LABELS, "features": FEATURES}),
    "plain.csv": CSV,
    "index.csv": FRAME.to_csv(),
    "tabs.tsv": FRAME.to_csv(sep="\t"),
    "german.csv": FRAME.to_csv(sep=";", decimal=","),
    "quoted commas.csv": FRAME.to_csv(decimal=",", index=False),
    "mark.csv": CSV.encode("utf-8-sig"),
    "excel unicode.txt": FRAME.to_csv(sep="\t", lineterminator="\r\n").encode("utf-16"),
    "no mark.txt": FRAME.to_csv(sep="\t").encode("utf-16-le"),
    "late accent.csv": FRAME.assign(text=["x" * 10**4] * 29 + ["café"]).to_csv().strip().encode("cp1252"),
    "windows title.csv": ("Résultats; logits\n" + CSV).encode("cp1252"),
    "title.csv": "Logits,,\nrun 3, label, 2024\n\n" + CSV,
    "sep.csv": "sep=;\n" + FRAME.to_csv(sep=";"),
    "blank rows.csv": HEADER + "\n" + FIRST + "," * 16 + "\n" + "".join(REST) + "\n\n",
    "joined.csv": HEADER + FIRST + HEADER + "".join(REST),
    "case.csv": FRAME.rename(columns=lambda name: f" {name.upper().replace('_', ' ')} ").to_csv(),
    "shuffled columns.csv": FRAME[sorted(FRAME.columns, reverse=True)].to_csv(),
    "old mac.csv": CSV.replace("\n", "\r"),
    "minus.csv": CSV.replace(",-", ",−"),
    "savetxt.csv": saved(np.savetxt, FRAME.to_numpy(), delimiter=",", header=HEADER.strip()),
    "ragged.csv": HEADER + FIRST.replace("\n", ",,\n") + "# a note\n" + "".join(REST),
    "trailing commas.csv": HEADER + (FIRST + "".join(REST)).replace("\n", ",\n"),
    "spaced quotes.csv": HEADER.replace("\n", ",text\n") + (FIRST + "".join(REST)).replace("\n", ', "a, b"\n'),
    "japanese notes.csv": FRAME.assign(text="、あ").to_csv().encode("shift_jis"),
    "quoted names.csv": FRAME.assign(**{"a note,\nin two lines": "x"}).to_csv(quoting=1),
    "long cell.csv": FRAME.assign(text='"a",\n' * 30_000).to_csv(),
    "plain.parquet": saved(FRAME.to_parquet),
    "plain.feather": saved(FRAME.to_feather),
    "plain.jsonl": FRAME.to_json(orient="records", lines=True, double_precision=15),
    "vectors.parquet": saved(VECTORS.to_parquet),
    "vectors.jsonl": VECTORS.to_json(orient="records", lines=True, double_precision=15).encode("utf-8-sig"),
    "vectors.csv": VECTORS.map(lambda cell: np.asarray(cell).tolist()).to_csv(),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
}
UNUSABLE = {
    "cut.npz": (ORDINARY["plain.npz"][:-40], "truncated"),
    "cut.safetensors": (ORDINARY["plain.safetensors"][:-40], "truncated"),
    "cut header.safetensors": (ORDINARY["plain.safetensors"][:40], "truncated"),
    "cut.csv": (CSV[:-40], "line 31 .* cut short"),
    "cut.csv.gz": (ORDINARY["zipped.csv.gz"][:-40], "truncated"),
    "hollow.npz": (npz_claiming((1000, 4)), "truncated"),
    "huge.npz": (npz_claiming((10**10, 1000)), "past the limit of 16 GiB"),
    "wide.npz": (npz_claiming((1, 10**7)), "columns, past the limit"),
    "data.pkl": (pickle.dumps(ARRAYS), r"is a pickle.*\n.*numpy.savez"),
    "disguised.npz": (pickle.dumps(ARRAYS), "is a pickle"),
    "objects.npz": (saved(np.savez, logits=LOGITS, labels=LABELS.astype(object)), "Python objects"),
    "unnamed.npz": (saved(np.savez, LOGITS, LABELS), r"arr_0 \(30, 4\), arr_1 \(30,\)"),
    "two labels.npz": (saved(np.savez, **ARRAYS, y=LABELS), "labels and y .* --labels"),
    "one.npy": (saved(np.save, LOGITS), "holds one array"),
    "empty.csv": ("", "empty"),
    "header only.csv": (HEADER, "no rows"),
    "no labels.csv": (FRAME.drop(columns="label").to_csv(), "no labels .* logit_0, logit_1"),
    "gap.csv": (FRAME.drop(columns="logit_2").to_csv(), "'2', which is not among the classes: 0, 1, 3"),
    "cut.parquet": (ORDINARY["plain.parquet"][:-40], "Parquet, or is truncated"),
    "cut.jsonl": (ORDINARY["plain.jsonl"][:-40], "JSON Lines, or is truncated"),
    "hole.parquet": (saved(FRAME.replace(LOGITS[4, 1], np.nan).to_parquet), "row 4: .* logit_1 is empty"),
    "fenced.jsonl": ("```json\n" + ORDINARY["plain.jsonl"], "JSON Lines, with something else on its first line"),
    "array.json": (FRAME.to_json(orient="records"), "JSON array"),
    "data.h5": (b"\x89HDF\r\n\x1a\n" + bytes(50), "HDF5"),
    "doubt.csv": ("label,prob_1,prob_2,prob_3\n1,.8,.1,.1\n2,.1,.8,.1\n", "could count the columns from 0"),
    "lone header.csv": ("label,prediction,prob\n", "no rows"),
    "no header.csv": (FRAME.to_csv(header=False, index=False), "no header"),
    "two encodings.csv": (("é" + FRAME.assign(text="x" * 10**4).to_csv()).encode() + b"\xe9,", "save it as UTF-8"),
    "hole.csv": (FRAME.replace(LOGITS[4, 1], np.nan).to_csv(), "line 6: the cell in column logit_1 is empty"),
    "word.csv": (CSV.replace(str(LOGITS[4, 1]), "n/a"), "line 6: .* 'n/a', which is not a number"),
    "two marks.csv": (CSV.replace(str(LOGITS[4, 1]), '"1,234"'), "line 6: .* ambiguous"),
    "bare commas.csv": (CSV.replace(".", ","), "decimal commas"),
}


def write(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_reads_as_the_clean_one(name, tmp_path):
    assert_clean(write(tmp_path, name, ORDINARY[name]))


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_file_says_why(name, tmp_path):
    content, message = UNUSABLE[name]
    with pytest.raises(InputError, match=message) as error:
        Reader().outputs(write(tmp_path, name, content))
    assert name in str(error.value)


@pytest.mark.parametrize(
    "name", ["plain.npz", "column-major.npz", "plain.safetensors", "german.csv", "long cell.csv", "plain.jsonl"]
)
def test_chunks_join_up_to_the_whole(name, tmp_path, monkeypatch):
    monkeypatch.setattr("adats_jax.files.array_source._CHUNK_VALUES", 100)
    monkeypatch.setattr("adats_jax.files.table_source._PIECE_BYTES", 1000)
    chunks = list(Reader().open(write(tmp_path, name, ORDINARY[name])).pieces(["logits", "features"]))
    assert len(chunks) > 3
    np.testing.assert_allclose(
        np.concatenate([getattr(chunk["features"], "numbers", chunk["features"]) for chunk in chunks]),
        FEATURES,
        atol=1e-6,
    )


def test_a_feature_cache_and_a_folder_of_arrays(tmp_path):
    rows = ClassifierOutputs(LOGITS, LABELS, FEATURES)
    # A cache's labels are indices, even when its classes are named by other numbers.
    write_cache(tmp_path, [rows.take(slice(20)), rows.take(slice(20, None))], 30, ["3", "10", "1", "0"])
    assert_clean(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 9'))
    with pytest.raises(InputError, match="newer"):
        Reader().outputs(tmp_path)
    manifest.unlink()
    assert_clean(tmp_path)


def test_bfloat16_in_files(tmp_path):
    arrays = ARRAYS | {"logits": LOGITS.astype(ml_dtypes.bfloat16)}
    for name, content in (("a.npz", saved(np.savez, **arrays)), ("a.safetensors", safetensors.numpy.save(arrays))):
        np.testing.assert_array_equal(
            Reader().outputs(write(tmp_path, name, content)).logits, arrays["logits"].astype("f4")
        )


def test_flags_name_anything_else(tmp_path):
    assert_clean(
        write(tmp_path, "a.npz", saved(np.savez, s=LOGITS, gold=LABELS, h=FEATURES)),
        Reader(Names("s", None, "gold", "h")),
    )
    path = write(
        tmp_path, "a.csv", CSV.replace("logit_", "out").replace("label", "Gold Answer").replace("feature_", "h.")
    )
    for logits in ("out", "out*", "out0,out1,out2,out3"):
        assert_clean(path, Reader(Names(logits, None, "gold answer", "h")))
    with pytest.raises(InputError, match="no 'hidden' for the features"):
        Reader(Names("out", None, "gold answer", "hidden")).outputs(path)


def test_a_list_of_numbered_columns_gives_the_order_of_the_classes():
    frame = pd.DataFrame(LOGITS, columns=["V4", "V3", "V2", "V1"]).assign(label=LABELS)
    read = Reader(Names(logits="V4,V3,V2,V1"), class_names=tuple("abcd")).outputs(frame)
    np.testing.assert_array_equal(read.logits, LOGITS)


def test_named_columns_give_the_classes_and_are_put_in_the_wanted_order(tmp_path):
    names = ("cat", "dog", "Sea lion", "bee")
    frame = FRAME.rename(columns={f"logit_{index}": f"logit_{name}" for index, name in enumerate(names)})
    frame["label"] = [names[label].upper() for label in LABELS]
    assert_clean(write(tmp_path, "a.csv", frame.to_csv()))
    assert_clean(write(tmp_path, "b.csv", frame[frame.columns[::-1]].to_csv()), Reader(class_names=names))
    with pytest.raises(InputError, match="but a, b, c, d were expected"):
        Reader(class_names=tuple("abcd")).outputs(tmp_path / "a.csv")


def test_an_accent_matches_however_it_is_encoded(tmp_path, adats):
    whole, apart = "caf\u00e9", "cafe\u0301"
    path = write(tmp_path, "a.csv", f"label,logit_tea,logit_{whole}\n{apart},0,1\ntea,2,0\n")
    assert Reader().outputs(path).labels.tolist() == [1, 0]
    assert Reader(class_names=(apart, "tea")).outputs(path).logits.argmax(axis=1).tolist() == [0, 1]
    path = write(tmp_path, "b.csv", f"true_label,pred_label,confidence\n{apart},{whole},0.9\ntea,{whole},0.6\n")
    assert json.loads(adats("evaluate", path, "--json")[1])["accuracy"] == 0.5


@pytest.mark.parametrize("shift", [-2, -1, 0])
def test_an_accent_at_the_end_of_the_sample_is_still_utf_8(shift, tmp_path):
    start = "label,logit,note\nTea,1,"
    text = start + "x" * (2**14 + shift - len(start) - 2) + "\nKöln,2,x\n"
    assert Reader(class_names=("Tea", "Köln")).outputs(write(tmp_path, "a.csv", text)).labels.tolist() == [0, 1]


def test_intervals_and_inches_are_plain_names(tmp_path):
    frame = pd.DataFrame({"label": ["[0, 5]", '7"'] * 5, "logit": 2.0, "feat_age": ["(40, 80]"] * 5 + ["[10-20)"] * 5})
    rows = Reader(class_names=("[0, 5]", '7"')).calibration_set(write(tmp_path, "a.csv", frame.to_csv()))
    assert rows.clean.labels.tolist() == [0, 1] * 5
    assert rows.schema.categories == (("(40, 80]", "[10-20)"),)


def test_a_line_is_named_after_cells_of_several_lines_and_many_rows(tmp_path):
    text = 'label,logit,note\n0,1,"a\nb"\n\n' + "0,1,c\n" * 120_000 + "1,n/a,d\n"
    with pytest.raises(InputError, match="line 120005: .* logit"):
        Reader().outputs(write(tmp_path, "a.csv", text))


@pytest.mark.parametrize(
    ("text", "class_names"),
    [
        ("label,prob_3,prob_2,prob_1\n3,.8,.1,.1", ("3", "2", "1")),
        ("label,prob_3,prob_2,prob_1\n3,.8,.1,.1", None),
        ("label,prob_1,prob_2,prob_3\n0,.8,.1,.1\n2,.1,.1,.8", None),
        ("label,prob_-1,prob_0\n-1,.9,.1", None),
        ("label,prob_-1,prob_0,prob_1\n1,.1,.1,.8\n-1,.8,.1,.1", None),
        ("label,prob_0,prob_1,prob_other\nother,.1,.1,.8\n1,.1,.8,.1", None),
        ("label,prob_other,prob_0,prob_1\n0,.1,.8,.1", None),
        ("label,prob_0\n0,.9\n1,.2", None),
        ("label,prob_1\n0,.1\n1,.8", None),
        ("label,prob_cat\ncat,.9\ndog,.2", ("cat", "dog")),
        ("label,prob_True,prob_False\nTRUE,.9,.1\n0,.2,.8", None),
    ],
)
def test_the_names_of_columns_say_which_class_each_is(text, class_names, tmp_path):
    read = Reader(class_names=class_names).outputs(write(tmp_path, "a.csv", text))
    np.testing.assert_array_equal(read.logits.argmax(axis=1), read.labels)


WORDS = st.text("abcxyzé", min_size=1, max_size=4)
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "feather": lambda frame, path: frame.to_feather(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, double_precision=15),
}


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    classes=st.lists(WORDS | st.integers(-3, 12).map(str), min_size=4, max_size=4, unique=True),
    features=st.lists(WORDS | st.integers(0, 30).map(str), min_size=12, max_size=12, unique=True),
    order=st.permutations(range(17)),
    kind=st.sampled_from(sorted(WRITERS)),
)
def test_a_table_with_any_names_in_any_order_gives_the_arrays(tmp_path_factory, classes, features, order, kind):
    names = tuple(f"feat_{name}" for name in features)
    frame = FRAME.set_axis(["label", *(f"logit_{name}" for name in classes), *names], axis=1)
    path = tmp_path_factory.getbasetemp() / f"random.{kind}"
    WRITERS[kind](frame.assign(label=np.array(classes)[LABELS]).iloc[:, order], path)
    assert_clean(path, Reader().knowing(Schema(4, 12, tuple(classes), names, (None,) * 12)))
    alone = Reader().outputs(path)
    np.testing.assert_allclose(alone.logits[range(30), alone.labels], LOGITS[range(30), LABELS], atol=1e-5)


def test_a_category_may_be_spelt_loosely_and_a_dirty_number_is_no_category(tmp_path):
    frame = FRAME.assign(
        feat_town=["Oslo"] * 13 + ["OSLO ", "oslo."] + ["Köln"] * 15, feature_0=FRAME.feature_0.astype(str)
    )
    path = write(tmp_path, "a.jsonl", frame.to_json(orient="records", lines=True))
    assert list(filter(None, Reader().calibration_set(path).schema.categories)) == [("Köln", "Oslo")]
    frame["feature_0"] = [f"{abs(value)}{'-' * (value < 0)}" for value in FEATURES[:, 0].tolist()]
    with pytest.raises(InputError, match="column feature_0 is .*, which is not a number"):
        Reader().outputs(write(tmp_path, "a.csv", frame.to_csv()))

"""Memory follows a file's size, input past a limit is refused, and any bytes give a result or an `InputError`.

benchmarks/files.py times the same files.
"""

import contextlib
import csv
import gzip
import json
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adats_jax
from adats_jax.files.loading import Reader
from adats_jax.files.roles import Names
from benchmarks.files import PAST_A_LIMIT, long_cell, new_keys
from tests.files.test_loading import ORDINARY

POOLS = []  # Arrow's buffers may outlive a test, and still point to their pool.


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def within_mebibytes(limit):
    """Of NumPy's and Python's memory, and of Arrow's."""
    old = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(old))
    POOLS.append(pool)
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < limit * 2**20
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(old)


@pytest.fixture
def calibrator():
    adats_jax.fit([2.0, 1.0, -1.0, -2.0], [1, 0, 1, 0], method="temperature").save("m.adats")
    return "m.adats"


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_a_carriage_return_stays_in_its_cell(name, delimiter, calibrator, adats):
    notes = ["a\r=1+1", "b\n=2", 'c,\t"d"', "\r=3"]
    pd.DataFrame({"logit": 1.0, "no\rte": notes}).to_parquet("a.parquet")
    assert adats("apply", calibrator, "a.parquet", "-o", name, "--keep", "no\rte")[0] == 0
    with open(name, encoding="utf-8-sig", newline="") as file:
        assert [row[0] for row in csv.reader(file, delimiter=delimiter)] == ["no\rte", *notes[:3], "'\r=3"]


def test_one_long_cell_takes_only_its_own_length(calibrator, adats, tmp_path):
    path = long_cell(tmp_path)
    with within_mebibytes(100):
        read = Reader(Names(groups="note", by="town")).outputs(path)
        with pytest.raises(adats_jax.InputError, match="xxx") as error:
            Reader(Names(labels="town"), class_names=("Oslo", "Rome")).outputs(path)
        status, _, errors = adats("apply", calibrator, path, "-o", "out.npz", "--keep", "note")
    assert read.groups.max() == 49_999
    assert len(str(error.value)) < 500
    assert status == 2
    assert ".parquet" in errors
    assert adats("apply", calibrator, path, "-o", "out.parquet", "--keep", "note")[0] == 0
    assert pd.read_parquet("out.parquet")["note"].str.len().max() == 20_000


def test_a_new_key_in_every_row_is_never_made_a_column(calibrator, adats, tmp_path):
    path = new_keys(tmp_path)
    with within_mebibytes(50):
        assert len(Reader().outputs(path)) == 8000
        assert adats("apply", calibrator, path, "-o", "out.csv", "--keep", "meta")[0] == 0
    assert json.loads(pd.read_csv("out.csv")["meta"][17]) == {"k17": 1}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused(name, adats, tmp_path):
    write, message = PAST_A_LIMIT[name]
    path = write(tmp_path)
    with within_mebibytes(300):
        status, _, errors = adats("evaluate", path)
    assert status == 2
    assert message in " ".join(errors.split())
    assert len(errors) < 1000


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


TABLES = [
    *(
        b"".join(as_bytes(content).splitlines(True)[:6])[:4000]
        for name, content in ORDINARY.items()
        if name.endswith(("csv", "tsv", "txt", "jsonl"))
    ),
    b"label,prob,feat_a\n0,.2,x\n1,.7,y\n",
    b'{"target":"a","labels":["b","a"],"scores":[0.9,0.1]}\n{"target":"b","labels":["a","b"],"scores":[0.6,0.4]}\n',
    b'{"label":"A","top_logprobs":{"A":-0.2,"B":-2}}\n{"label":"B","top_logprobs":[{"token":"B","logprob":-1}]}\n',
    b'{"target":"a","labels":["b","a"],"scores":[]}\n',
    b'{"label":0,"logits":[1,2],"features":[1]}\n{"label":1,"logits":[0.5,2],"features":[2]}\n',
    b"target,labels,scores\na,\"['b', 'a']\",\"[0.9, 0.1]\"\nb,['a' 'b'],[0.6 0.4]\n",
]
TOKENS = [
    *b'" , ; \\ [ ] { } : - . e % # null true NaN 1e999 "" [] {} \\ud800 label logit_0 scores'.split(),
    b"\n",
    b"\r",
    b"\0",
]
EDITS = st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(TOKENS) | st.binary(max_size=3))


def edited(content, edits):
    for where, length, insert in edits:
        at = int(where * len(content))
        content = content[:at] + insert + content[at + length :]
    return content


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.builds(edited, st.sampled_from(TABLES), st.lists(EDITS, max_size=4)) | st.binary(), st.booleans())
def test_any_bytes_give_a_result_or_an_input_error(tmp_path_factory, content, is_zipped):
    (path := tmp_path_factory.getbasetemp() / "table").write_bytes(gzip.compress(content) if is_zipped else content)
    with contextlib.suppress(adats_jax.InputError):
        read = Reader().outputs(path)
        assert len(read.labels) == len(read.logits) > 0
        assert not np.isnan(read.logits).any()


def test_a_small_file_may_pad_its_text_by_any_factor(calibrator, adats):
    pd.DataFrame({"logit": -2.0, "note": ["a long remark " * 20] + [""] * 99}).to_csv("a.csv")
    status, _, errors = adats("apply", calibrator, "a.csv", "-o", "out.npz", "--keep", "note")
    assert status == 0, errors

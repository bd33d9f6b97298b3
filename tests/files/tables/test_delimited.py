"""Each rule that finds a CSV's header, or reads a cell of one, on a file that needs it."""

import gzip

import numpy as np
import pytest

from adats_jax import InputError
from adats_jax.files.loading import Reader
from adats_jax.files.roles import Names

HEADER = "logit_0,logit_1\n"
ROWS = "0.5,1.5\n2.5,-1\n"
LOGITS = [[0.5, 1.5], [2.5, -1]]


@pytest.fixture
def read(tmp_path):
    def read(content, role="logits", **names):
        (tmp_path / "a.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return Reader(Names(**names)).open(tmp_path / "a.csv").read([role])[role]

    return read


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("Logits of the ResNet, run 3, March, by Ann\n" + HEADER + ROWS, id="a wordy title"),
        pytest.param("Logits,\n" + HEADER + ROWS, id="a title in a spreadsheet's cell"),
        pytest.param("# " + HEADER + ROWS, id="savetxt"),
        pytest.param("logit_0,logit_1,\n" + ROWS, id="a comma after the header"),
        pytest.param(f"\ufeff{HEADER}0.5,1.5\n\ufeff{HEADER}2.5,-1\n\x1a", id="files that were joined"),
        pytest.param(f"{HEADER}0.5,1.5\nlogit_0, Logit 1\n2.5,-1\n", id="joined from another tool"),
    ],
)
def test_the_header_is_found(read, text):
    assert read(text).tolist() == LOGITS


def test_a_row_of_numbers_is_kept_though_it_equals_the_header(read):
    assert read("0,1\n0.5,1.5\n0,1\n2.5,-1\n", logits="0,1").tolist() == [LOGITS[0], [0, 1], LOGITS[1]]


def test_names_that_clash_are_still_the_header(read):
    with pytest.raises(InputError, match="label and y could each be the labels"):
        read("Logits\nlabel,y,logit\n0,0,1.5\n")


def test_a_binary_file_is_not_taken_for_text(read):
    with pytest.raises(InputError, match="no format that adats reads"):
        read(np.random.default_rng(0).integers(2, size=1000, dtype=np.uint8).tobytes())


def test_a_small_file_may_unpack_by_any_factor(read):
    assert len(read(gzip.compress((HEADER + 20_000 * ROWS).encode()))) == 40_000


@pytest.mark.parametrize(
    ("cell", "value"),
    [("'-0.5", -0.5), ("(0.5)", -0.5), ('"1,234.5"', 1234.5), ("1 234.5", 1234.5), ("12.5%", 0.125), ("TRUE", 1)],
)
def test_a_spreadsheets_number_is_read(read, cell, value):
    assert read(f"logit,feature_0\n0.5,{cell}\n", "features").numbers.tolist() == [[value]]


@pytest.mark.parametrize("cell", ["", "NA", "?", "None"])
def test_a_missing_feature_leaves_its_column_one_of_numbers(read, cell):
    features = read(f"logit,feature_0\n0.5,{cell}\n0.5,2\n", "features")
    np.testing.assert_array_equal(features.numbers, [[np.nan], [2]])


def test_a_few_numbers_and_a_word_are_categories(read):
    assert list(read("logit,feature_children\n1,0\n1,1\n1,2\n1,3 or more\n", "features").text) == [0]


def test_a_comma_that_may_part_thousands_sets_no_decimal_mark(read):
    with pytest.raises(InputError, match="line 2: .* ambiguous"):
        read('logit,feature_income\n1,"1,234"\n1,950\n', "features")


def test_a_point_far_below_decimal_commas_is_no_decimal_point(read, monkeypatch):
    monkeypatch.setattr("adats_jax.files.table_source._PIECE_BYTES", 20)
    with pytest.raises(InputError, match="line 23: .* ambiguous"):
        read("logit;feature_income\n1;0,5\n" + 20 * "1;950\n" + "1;1.234\n", "features")


def test_a_label_loses_its_quotes_after_a_space(read):
    assert read('logit, label\n0.5, "cat"\n', "labels").tolist() == ["cat"]


@pytest.mark.parametrize("note", ['# run 2, "large', "\t# run 2"])
def test_a_note_hides_no_row(read, note):
    assert read(f"label,{HEADER}a,0.5,1.5\n{note}\nb,2.5,-1\n").tolist() == LOGITS


def test_a_note_whose_quote_would_hide_rows_is_refused(read):
    with pytest.raises(InputError, match="a quote in the note in line 3"):
        read(f'label,{HEADER}a,0.5,1.5\n# run 2,"large\nb,2.5,-1\n')


def test_a_quote_after_a_space_opens_no_cell(read):
    assert read('logit_0,logit_1,note\n0.5,1.5, "big\n2.5,-1,x\n# end\n').tolist() == LOGITS


def test_a_lone_column_from_savetxt_is_found_below_a_title(read):
    assert read("Scores of run 3\n# logit\n0.5\n1.5\n").ravel().tolist() == [0.5, 1.5]

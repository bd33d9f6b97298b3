import csv
import io

import numpy as np
import pytest
from scipy import stats

from adats_jax.evaluation.curves import chance_band
from adats_jax.report.rendering import as_csv, as_latex, as_markdown, as_text
from adats_jax.report.table import Number, Table


def test_names_stay_text_in_every_format():
    rows = [["=1+1", Number(-1.5, 1, 0.25)], ["a|b_ & 5% \\input{x} <b>\x1b[2J", None]]
    table = Table("t", "Title", "Guide", ["Name", "Score"], rows, text_columns=1)
    assert list(csv.reader(io.StringIO(as_csv(table))))[:2] == [
        ["Name", "Score", "Score sd"],
        ["'=1+1", "-1.5", "0.25"],
    ]
    assert r"a\textbar{}b\_ \& 5\% \textbackslash{}input\{x\} \textless{}b" in as_latex(table)
    assert r"| a\|b\_ \& 5% \\input{x} \<b\>" in as_markdown(table)
    assert "\x1b" not in as_text(table)
    assert all(as_latex(table).count(rule) == 1 for rule in ("toprule", "midrule", "bottomrule"))


def test_the_band_of_a_reliability_diagram_is_what_chance_fills():
    expected = np.array(stats.binom(400, 0.8).interval(0.95)) / 400
    assert chance_band(np.array([0.8]), np.array([400])).ravel() == pytest.approx(expected, abs=0.003)

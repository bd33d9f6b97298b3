import functools

import pytest
from scipy.special import softmax

from adats_jax.main import main
from tests.classifiers import ROOT
from tests.experiment.runs import flags, rows_of


@pytest.mark.slow
def test_a_model_and_a_method_from_outside_the_package_reach_a_report(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    quick = flags(train__epochs=2, data__test_rows=500, evaluate__corrupted="none")
    command = ["--config=examples/own_research/config.py", f"--workdir={tmp_path}", *quick]
    assert main(command) == 0
    rows = {row["method"].split(":")[-1]: row for row in rows_of(tmp_path)}
    assert (rows["none"]["backbone"], rows["none"]["loss"]) == ("SmallNet", "focal")
    assert rows["none"]["accuracy"] > 0.2
    assert rows["fit_by_norm"]["nll"] < rows["none"]["nll"]
    assert all(text in (tmp_path / "report.html").read_text() for text in ("fit_by_norm", "vector", "Class-wise ECE"))

    # As if a file that the method imports had changed: its own file stays the same.
    from examples.own_research import methods

    unchanged = functools.wraps(methods.fit_by_norm)(lambda *_: lambda logits, _: softmax(logits, axis=1))
    monkeypatch.setattr(methods, "fit_by_norm", unchanged)
    assert main([*command, "--stages=evaluate"]) == 0
    again = {row["method"].split(":")[-1]: row for row in rows_of(tmp_path)}
    assert again["fit_by_norm"]["nll"] == pytest.approx(rows["none"]["nll"], rel=1e-4)

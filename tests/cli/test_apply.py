"""From a table with rare positives to a decision."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit

import adats_jax

BAD = "<i>isles"


def table(seed, rows=6000):
    rng = np.random.default_rng(seed)
    truth, region = rng.normal(-4, 1.3, rows), rng.choice(["north", "south", "", BAD], rows, p=[0.4, 0.4, 0.12, 0.08])
    label = rng.random(rows) < expit(truth + 1.5 * (region == BAD))
    return pd.DataFrame({"id": range(rows), "probability": expit(truth + 3), "label": 1 * label, "region": region})


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table(0).to_csv("seen.csv", index=False)
    table(1).to_csv("new.csv", index=False)


def test_fit_apply_and_export_take_shares_costs_and_targets(adats, tmp_path):
    assert "auto, fitted on" in adats("fit", "seen.csv", "-o", "m.adats", "--class-shares", ".9,.1")[1]
    calibrator, new = adats_jax.load("m.adats"), {"probabilities": table(1)["probability"]}
    expected = calibrator.decide(**new, costs=[[0, 1, 0.3], [20, 0, 1]]), calibrator.flag(**new, recall=0.9)
    assert calibrator.predict_proba(**new)[:, 1].mean() > 0.08
    assert set(expected[0]) == {0, 1, 2}
    (tmp_path / "costs.json").write_text("[[0, 1, 0.3], [20, 0, 1]]", encoding="utf-8-sig")
    for costs in ("0,1,.3; 20,0,1", "[[0,1,0.3],[20,0,1]]", "costs.json"):
        assert adats("apply", "m.adats", "new.csv", "-o", "out.csv", "--costs", costs, "--recall", 0.9)[0] == 0
        np.testing.assert_array_equal(pd.read_csv("out.csv")[["action", "flagged"]].T, expected)
    assert adats("export", "m.adats", "-o", "m.onnx", "--costs", "costs.json", "--share", 0.1)[0] == 0
    assert [one.name for one in onnxruntime.InferenceSession("m.onnx").get_outputs()][2:] == ["action", "flagged"]
    for flags, message in (
        (["--costs", "0,1;a"], "--costs is"),
        (["--costs", "[[0, 1], [20, 0],]"], "not valid JSON"),
        (["--positive", 1], "exactly one of"),
    ):
        status, _, errors = adats("apply", "m.adats", "new.csv", "-o", "out.csv", *flags)
        assert status == 2
        assert message in errors
    assert "has no 'town' for the segments" in adats("evaluate", "new.csv", "--by", "town")[2]
    assert "has no 'town' for the segments" in adats("compare", "seen.csv", "new.csv", "--by", "town")[2]


@pytest.mark.slow
def test_the_report_names_a_bad_segment_and_its_column_as_a_feature_mends_it(adats, tmp_path):
    flags = "--by", "region", "--costs", "0,1;20,0", "--methods", "adats,auto", "--report", "r.html", "--json"
    result = json.loads(adats("compare", "seen.csv", "new.csv", *flags)[1])
    assert result["segments"][BAD]["is_off"]
    assert f"In {BAD}, class 1 has a rate" in result["verdict"]
    assert "as a feature" in result["verdict"]
    page = (tmp_path / "r.html").read_text()
    assert "&lt;i&gt;isles" in page
    assert BAD not in page
    assert "(missing)" in page
    assert page.index("Probability against observed rate") < page.index("<table") < page.index('id="tradeoff"')
    new, (plain, *_, fused) = table(1), result["rows"]
    assert plain["cost"] == pytest.approx(
        np.where(new["probability"] > 1 / 21, 1 - new["label"], 20 * new["label"]).mean()
    )
    assert fused["cost"] < 0.7 * plain["cost"]
    adats("fit", "seen.csv", "-o", "m.adats", "--method", "auto", "--features", "region")
    assert "Of 4 segments, none is off" in adats("evaluate", "new.csv", "--calibrator", "m.adats", "--by", "region")[1]


@pytest.mark.slow
def test_a_trackers_history_has_segments(adats):
    adats("fit", "seen.csv", "-o", "m.adats", "--method", "auto")
    new = table(1).assign(day=np.arange(6000) // 2000)
    new.to_parquet("new.parquet")
    steps = "--start", "m.adats", "--rows", "new.parquet", "--period", "day", "--by", "region", "--outcomes", "new.csv"
    last = json.loads(adats("track", "t", *steps, "--json")[1])[-1]["segments"]
    own = new[(new["day"] == 2) & (new["region"] == "north")]
    assert last["north"]["rows"] == len(own)
    assert last[BAD]["is_off"]
    assert not last["(missing)"]["is_off"]
    assert last["north"]["accuracy"] == pytest.approx(np.mean((own["probability"] > 0.5) == own["label"]))
    assert f"In {BAD}, class 1 has a rate" in " ".join(adats("track", "t")[1].split())


@pytest.mark.slow
def test_a_multilabel_table_gets_a_column_for_each_label_and_is_monitored(adats):
    seen = table(0, 1000)
    wide = pd.DataFrame(
        {
            f"{role}_{name}": seen[column][::step].to_numpy()
            for name, step in (("joy", 1), ("fear", -1))
            for role, column in (("prob", "probability"), ("label", "label"))
        }
    )
    wide.loc[::3, "label_joy"] = -100
    wide.to_csv("wide.csv", index=False)
    assert adats("fit", "wide.csv", "-o", "m.adats", "--multilabel", "--method", "auto")[0] == 0
    assert adats("apply", "m.adats", "wide.csv", "-o", "out.csv", "--share", 0.1, "--coverage", 0.8)[0] == 0
    assert list(pd.read_csv("out.csv"))[2:] == ["in_set_joy", "in_set_fear", "flagged_joy", "flagged_fear"]
    assert json.loads(adats("monitor", "m.adats", "wide.csv", "--labels", "label", "--json")[1])[0]["kind"] == "none"
    assert "1,666 cells with a label; 334 have none" in adats("evaluate", "wide.csv", "--multilabel")[1]

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import adats_jax
from tests.drift.tracking.streams import period

NAMES = ["cat", "<b>dog", "$owl$"]
LOGITS, _, LABELS = period(np.random.default_rng(3), 300, bias=2)
IDS = [f"=row, {row}" for row in range(300)]
ROWS = pd.DataFrame(LOGITS + np.float32([3, 0, 0])).add_prefix("logit_")
ROWS = ROWS.assign(key=IDS, at=pd.Timestamp("2026-03-01") + pd.to_timedelta(np.arange(300) // 150, "D"))
OUTCOMES = pd.DataFrame({"key": IDS, "outcome": np.array(NAMES)[LABELS], "chance": 0.5})[::2]


@pytest.fixture(autouse=True)
def started(tmp_path, monkeypatch, adats):
    monkeypatch.chdir(tmp_path)
    logits, _, labels = period(np.random.default_rng(0), 1000)
    adats_jax.fit(logits, labels, method="temperature", class_names=NAMES).save("model.adats")
    ROWS.to_parquet("rows.parquet")
    assert adats("track", "t", "--start", "model.adats", "--coverage", 0.8)[0] == 0


def track(adats, *arguments):
    return adats("track", "t", "--id", "key", "--labels", "outcome", *arguments)


def counts(adats):
    return [(one["period"], one["rows"], one["labelled"]) for one in json.loads(track(adats, "--json")[1])]


@pytest.mark.parametrize(
    "save",
    [
        lambda table: table.to_csv("late", index=False),
        lambda table: table.to_csv("late", sep=";", decimal=",", encoding="utf-16"),
        lambda table: Path("late").write_text("Outcomes, by row, as of March, final\n\n" + table.to_csv(index=False)),
        lambda table: table.to_json("late", orient="records", lines=True),
        lambda table: table.to_parquet("late"),
    ],
)
def test_a_nightly_job_gives_what_the_library_does_however_often_it_runs(adats, save):
    save(pd.concat([OUTCOMES, pd.DataFrame({"key": [IDS[1]]})]))
    job = "--rows", "rows.parquet", "--period", "at", "--outcomes", "late", "--propensity", "chance"
    assert track(adats, *job)[:2] == (0, "Recorded 300 new rows.\nRecorded 150 new or corrected labels.\n")
    assert track(adats, *job)[:2] == (0, "Recorded 0 new rows.\nRecorded 0 new or corrected labels.\n")
    tracker = adats_jax.Tracker(adats_jax.load("model.adats"), 0.8)
    tracker.observe(ROWS.iloc[:, :3], ids=ROWS.key, period=ROWS["at"])
    tracker.label(OUTCOMES.key, OUTCOMES.outcome, OUTCOMES.chance)
    assert track(adats, "--json")[1] == json.dumps(tracker.history(), default=str) + "\n"
    np.testing.assert_array_equal(
        *(one.predict_proba(LOGITS) for one in (tracker.calibrator, adats_jax.load("t/current.adats")))
    )


def test_rows_go_to_a_reviewer_and_come_back(adats):
    track(adats, "--rows", "rows.parquet", "--period", "2026-03-01", "--ask", 20, "-o", "review.csv")
    review = pd.read_csv("review.csv")
    assert list(review) == ["key", "outcome"]
    assert review.key.str.startswith("'=").all()
    review.assign(outcome=["cat"] * 15 + [""] * 5).to_csv("review.csv", index=False)
    assert "15 labels that would be lost" in track(adats, "--ask", 20, "-o", "review.csv")[2]
    assert track(adats, "--outcomes", "review.csv")[0] == 0
    assert counts(adats) == [("2026-03-01", 300, 15)]
    Path("none.csv").write_text("key,outcome\n")
    assert track(adats, "--outcomes", "none.csv")[:2] == (0, "Recorded 0 new or corrected labels.\n")


def test_the_report_shows_the_history_at_any_stage(adats):
    OUTCOMES[:50].to_csv("late.csv")
    assert track(adats, "--report", "h.html", "--fail-on-drift")[:2] == (0, "No rows have been observed yet.\n")
    assert "only a guess" in track(adats, "--rows", "rows.parquet", "--period", "at", "--fail-on-drift")[1]
    status, output, _ = track(adats, "--outcomes", "late.csv", "--report", "h.html", "--fail-on-drift")
    page = Path("h.html").read_text()
    assert status == 3
    assert "1 of 2 periods have labels" in output
    assert "2026-03-02" in track(adats)[1]
    assert page.count("<img") == 5
    assert "<b>dog" not in page
    assert page.index("<img") < page.index("<table")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rows rows.parquet --id name", "has no 'name' for the ids"),
        ("--rows rows.parquet --period day", "has no 'day' for the periods"),
        ("--rows rows.parquet --period 01/03/2026", "a date such as 2026-03-01"),
        ("--rows rows.parquet --ask 5", "--ask needs -o"),
        ("--rows rows.parquet --report t/tracker.sqlite", "would overwrite"),
        ("--coverage 0.9", "--coverage needs --start"),
        ("--start model.adats --coverage 0.9", "a coverage of 0.8"),
        ("--outcomes late.csv", "late.csv: 150 of 150 ids are unknown"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(adats, arguments, message):
    OUTCOMES.to_csv("late.csv")
    status, _, errors = track(adats, *arguments.split())
    assert status == 2
    assert message in errors
    assert counts(adats) == []


def test_a_period_with_a_mistaken_later_date_hides_no_drift_and_can_be_removed(adats):
    ROWS.assign(logit_0=LOGITS[:, 0], key=range(300)).to_parquet("calm.parquet")
    assert track(adats, "--rows", "calm.parquet", "--period", "2026-05-03", "--fail-on-drift")[0] == 0
    assert track(adats, "--rows", "rows.parquet", "--period", "2026-03-05", "--fail-on-drift")[0] == 3
    assert track(adats, "--remove", "2026-05-03")[:2] == (0, "Removed 300 rows.\n")
    assert counts(adats) == [("2026-03-05", 300, 0)]


def test_groups_widen_the_intervals(adats):
    ROWS.assign(user=np.arange(300) // 10).to_parquet("rows.parquet")
    OUTCOMES.assign(outcome=np.array(NAMES)[LOGITS.argmax(axis=1)][::2]).to_csv("late.csv")
    widths = []
    for folder, groups in (("alone", []), ("grouped", ["--groups", "user"])):
        job = "--start", "model.adats", "--rows", "rows.parquet", "--id", "key", "--outcomes", "late.csv", "--json"
        (record,) = json.loads(adats("track", folder, *job, "--labels", "outcome", *groups)[1])
        widths.append(np.ptp(record["coverage_interval"]))
    assert widths[1] > 1.2 * widths[0]


@pytest.mark.parametrize("ids", [["=1+1", "'=1+1"], [b"\xfe" * 16, b"\xff" * 16], np.uint64([2**64 - 1, 2**64 - 2])])
@pytest.mark.parametrize("review", ["review.parquet", "review.csv"])
def test_like_ids_in_parquet_stay_apart_through_a_review(adats, ids, review):
    ROWS[:2].assign(key=ids).to_parquet("rows.parquet")
    assert "2 new rows" in track(adats, "--rows", "rows.parquet", "--ask", 2, "-o", review)[1]
    if review.endswith("csv"):
        Path(review).write_text(Path(review).read_text().replace(",\n", ",cat\n"))
    else:
        pd.read_parquet(review).assign(outcome="cat").to_parquet(review)
    _, output, errors = track(adats, "--outcomes", review)
    is_ambiguous = review.endswith("csv") and isinstance(ids[0], str)
    assert "may be either" in errors if is_ambiguous else "2 new or corrected" in output

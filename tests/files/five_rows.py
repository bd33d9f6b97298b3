"""Five rows whose scores are known by hand, and ways to save them."""

import json

import numpy as np
import pandas as pd
import pytest

SAID = np.array([[0.91, 0.09], [0.17, 0.83], [0.71, 0.29], [0.37, 0.63], [0.97, 0.03]])
LABELS = np.array([0, 1, 1, 1, 0])
PREDICTED = SAID.argmax(axis=1)
CONFIDENCE = SAID.max(axis=1)
NAMES = np.array(["good", "poor"])


def save(columns, path):
    frame = pd.DataFrame(columns)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True, double_precision=15)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".npz":
        np.savez(path, **columns)
    else:
        frame.to_csv(path, index=False)
    return path


def assert_known_scores(result):
    status, output, errors = result
    assert status == 0, errors
    scores = json.loads(output)
    assert (scores["accuracy"], scores["ece"]) == pytest.approx((0.8, 0.274), abs=1e-6)
    assert scores["nll"] == pytest.approx(-np.log(SAID[range(5), LABELS]).mean(), abs=1e-6)

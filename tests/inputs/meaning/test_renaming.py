"""However classes and columns are named and ordered, every entry point gives the same figures or refuses."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import adats_jax
from adats_jax.files.loading import Reader

ROWS = 400
NAMES = {
    2: [("ok", "fraud"), ("no", "yes"), ("negative", "positive"), ("0", "1"), ("1", "2"), ("False", "True")],
    3: [("cat", "dog", "bird"), ("0", "1", "2"), ("1", "2", "10"), ("H", "D", "A")],
}


class Table:
    """One classifier's outputs under random names. The labels may count the classes in an order of their own."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        classes = rng.choice([2, 3])
        truth = rng.choice(classes, ROWS, p=[0.8, 0.2] if classes == 2 and rng.random() < 0.5 else None)
        said = softmax(2 * np.eye(classes)[truth] + rng.normal(size=(ROWS, classes)), axis=1)
        self.accuracy = np.mean(said.argmax(axis=1) == truth)
        self.nll = -np.log(said[range(ROWS), truth]).mean()
        self.temperature = adats_jax.fit(probabilities=said, labels=truth, method="temperature").summary.temperature

        names = rng.permutation(NAMES[classes][rng.integers(len(NAMES[classes]))])
        pattern = rng.choice(["prob_{}", "probability_{}", ".pred_{}"])
        self.named = pd.DataFrame(said, columns=[pattern.format(name) for name in names])
        self.named_labels = names[truth]
        kept = 1 if classes == 2 and rng.random() < 0.4 else classes
        self.scores = self.named.iloc[:, rng.permutation(classes)[:kept]]
        if kept == 1 and rng.random() < 0.5:
            self.scores = self.scores.set_axis(["probability"], axis=1)
        counted = rng.permutation(classes)[truth]
        forms = [names[truth], names[truth], counted, counted == 1 if classes == 2 else counted]
        self.labels = forms[rng.integers(len(forms))]
        frame = self.scores.assign(label=self.labels, id=np.arange(ROWS))
        self.frame = frame.iloc[:, rng.permutation(frame.shape[1])]
        self.calibrator = adats_jax.fit(probabilities=self.named, labels=self.named_labels, method="temperature")


def tracked_accuracy(table):
    tracker = adats_jax.Tracker(table.calibrator)
    tracker.observe(probabilities=table.scores, ids=range(ROWS), period=1)
    tracker.label(range(ROWS), table.labels)
    return tracker.history()[0]["accuracy"]


def python_calls(table):
    """For each entry point: a call, and the figure that it should give."""
    rows = {"probabilities": table.scores, "labels": table.labels}
    return {
        "evaluate": (lambda: adats_jax.evaluate(**rows)["nll"], table.nll),
        "fit": (lambda: adats_jax.fit(**rows, method="temperature").summary.temperature, table.temperature),
        "reader": (
            lambda: np.mean((one := Reader().outputs(table.frame)).logits.argmax(1) == one.labels),
            table.accuracy,
        ),
        "compare": (lambda: adats_jax.compare(table.frame, table.frame, methods=[]).rows[0]["nll"], table.nll),
        "monitor": (lambda: table.calibrator.monitor(**rows).accuracy, table.accuracy),
        "tracker": (lambda: tracked_accuracy(table), table.accuracy),
    }


def commands(table, adats, folder):
    table.frame.to_csv(path := folder / "a.csv", index=False)
    table.calibrator.save(model := folder / "model.adats")

    def run(*arguments):
        status, output, errors = adats(*arguments)
        if status:
            assert status == 2
            raise adats_jax.InputError(errors)
        return json.loads(output) if "--json" in arguments else adats_jax.load(arguments[-1]).summary.temperature

    steps = "--start", model, "--rows", path, "--outcomes", path
    return {
        "adats evaluate": (lambda: run("evaluate", path, "--json")["nll"], table.nll),
        "--calibrator": (lambda: run("evaluate", path, "--calibrator", model, "--json")["accuracy"], table.accuracy),
        "adats fit": (lambda: run("fit", path, "--method", "temperature", "-o", folder / "b.adats"), table.temperature),
        "adats compare": (
            lambda: run("compare", path, "--methods", "temperature", "--json")["rows"][0]["nll"],
            table.nll,
        ),
        "adats monitor": (
            lambda: run("monitor", model, path, "--labels", "label", "--json")[0]["accuracy"],
            table.accuracy,
        ),
        "adats track": (lambda: run("track", folder / "tracked", *steps, "--json")[0]["accuracy"], table.accuracy),
    }


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.slow)])
def test_renamed_and_reordered_rows_give_the_same_figures_or_a_refusal(seeds, adats, tmp_path):
    answered = set()
    for seed in seeds:
        table = Table(seed)
        (folder := tmp_path / str(seed)).mkdir()
        for name, (call, expected) in (python_calls(table) | commands(table, adats, folder)).items():
            try:
                found = call()
            except adats_jax.InputError:
                is_all_named = table.scores.shape[1] > 1 and np.array_equal(table.labels, table.named_labels)
                assert not is_all_named, (seed, name)
                continue
            assert found == pytest.approx(expected, rel=2e-3), (seed, name)
            answered.add(name)
    assert len(answered) == 12

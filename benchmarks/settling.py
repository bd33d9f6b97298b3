"""What each test of settling adds, when labels are not final.

python -m benchmarks.settling FOLDER ...

A FOLDER is as for benchmarks.tracking, and its streams of two classes are used. Their rows are shuffled, so nothing
drifts, and whatever the tracker loses against the frozen calibrator is the labels' fault.
"""

import argparse
import collections
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import adats_jax as adats
from adats_jax.drift.tracking.learning import replay, settling, suspicion
from benchmarks.measuring import inputs, print_table, read_sets, take
from benchmarks.tracking import Stream, prepare

_PERIODS = 30
_DELAY = 10  # Periods until the last label of a row has come.
_AT_ONCE = 0.3
_TESTS = ("by_scores", "by_default", "by_age")


class Trouble(NamedTuple):
    first: np.ndarray  # The label that each row gets at once, or -1.
    delays: np.ndarray  # After how many periods it gets its true one.


def _troubles(labels: np.ndarray, predicted: np.ndarray) -> dict[str, Trouble]:
    rng = np.random.default_rng(0)
    late = np.full(len(labels), _DELAY)
    is_prompt = rng.random(len(labels)) < _AT_ONCE
    trickling = rng.integers(1, _DELAY + 1, len(labels))
    return {
        "positives come late": Trouble(np.where(labels == 0, 0, -1), late),
        "30% of positives come at once, and the rest late": Trouble(
            np.where(is_prompt | (labels == 0), labels, -1), late
        ),
        "all are 0 at first": Trouble(0 * labels, late),
        "all are the predictions at first": Trouble(predicted, late),
        "all are 0, and 30% are corrected at once": Trouble(labels * is_prompt, trickling),
        "all are the predictions, and 30% are checked at once": Trouble(np.where(is_prompt, labels, predicted), late),
    }


@contextlib.contextmanager
def _without(tests: tuple[str, ...]) -> Iterator[None]:
    def suspect(*arguments: Any) -> Any:
        no_evidence: Any = dict.fromkeys(set(tests) - {"by_age"}, -1e9)
        return suspicion.suspect(*arguments)._replace(**no_evidence)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(replay, "suspect", suspect))
        if "by_age" in tests:
            patches.enter_context(mock.patch.object(settling, "_settling_age", return_value=(0, 0)))
        yield


def _nll_against_frozen(stream: Stream, trouble: Trouble, settles_after: int | None) -> float:
    tracker = adats.Tracker(stream.frozen, settles_after=settles_after)
    labels = stream.rows["labels"].astype(int)
    due = collections.defaultdict(list)
    losses = []
    for step, now in enumerate(stream.periods[:_PERIODS]):
        rows = inputs(take(stream.rows, now))
        said = [
            one.predict_proba(**rows)[np.arange(len(now)), labels[now]] for one in (tracker.calibrator, stream.frozen)
        ]
        losses.append(-np.log(said).sum(axis=1))
        tracker.observe(**rows, ids=now, period=step)
        for row in now:
            due[step + trouble.delays[row]].append(row)
        final = np.array(due[step], int)
        given = np.r_[trouble.first[now], labels[final]]
        tracker.label(np.r_[now, final], given, ignore_label=-1, trust_labels=True)
    served, frozen = np.sum(losses, axis=0)
    return served / frozen


def ablate(name: str, stream: Stream) -> None:
    variants: dict[str, tuple[tuple[str, ...], int | None]] = {
        "all three": ((), None),
        **{f"without {test.replace('_', ' ')}": ((test,), None) for test in _TESTS},
        "none": (_TESTS, None),
        "`settles_after`": ((), _DELAY),
    }
    rows = []
    for case, trouble in _troubles(stream.rows["labels"].astype(int), stream.baseline.argmax(axis=1)).items():
        rows.append([case])
        for left_out, settles_after in variants.values():
            with _without(left_out):
                rows[-1].append(f"{_nll_against_frozen(stream, trouble, settles_after):.2f}")
    print_table(f"{name}, shuffled: NLL against the frozen calibrator", ["labels", *variants], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    for folder in parser.parse_args().folders:
        for name, splits in read_sets(folder).items():
            if "stream" in splits and splits["stream"]["labels"].max() == 1:
                ablate(name, prepare(splits, "auto", shuffle=True))


if __name__ == "__main__":
    main()

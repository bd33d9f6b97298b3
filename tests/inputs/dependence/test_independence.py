import dataclasses

import numpy as np
import pytest

from adats_jax.calibrators.calibration_set import check_calibration_set
from adats_jax.inputs.dependence.independence import independent_units
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.statistics.effective_size import effective_size
from tests import populations
from tests.classifiers import fit, fitted, outputs

CLEAN = ClassifierOutputs(*outputs())
with_and_without_labels = pytest.mark.parametrize("labelled", [True, False])


def size(rows, labelled=True):
    rows = check_calibration_set(**rows).clean if isinstance(rows, dict) else rows
    rows = rows if labelled else dataclasses.replace(rows, labels=np.full(len(rows), -1))
    return effective_size(rows.row_weights, independent_units(rows))


@with_and_without_labels
@pytest.mark.parametrize("features", [CLEAN.features, None], ids=["features", "logits alone"])
def test_copies_count_once(features, labelled):
    rows = dataclasses.replace(CLEAN, features=features)
    assert size(rows.take(np.tile(np.arange(1000), 7)), labelled) == 1000
    assert size(rows.take(np.r_[:1000, :500, :500]), labelled) == pytest.approx(2000**2 / (500 * 9 + 500))


@with_and_without_labels
def test_a_few_rows_copied_many_times_count_once(labelled):
    assert size(CLEAN.take(np.repeat(np.arange(30), 30)), labelled) == 30


def test_the_summary_says_how_repeats_and_large_groups_were_counted():
    right = np.flatnonzero(CLEAN.logits.argmax(axis=1) == CLEAN.labels)[0]
    rows = CLEAN.take(np.r_[:1000, np.full(250, right)])
    assert "20% of the rows are repeats" in str(fit(rows.logits, rows.labels, rows.features, "temperature").summary)
    grouped = fit(CLEAN.logits, CLEAN.labels, method="temperature", groups=np.maximum(np.arange(1000), 199))
    assert "worth only 25 independent" in str(grouped.summary)
    assert not fitted("temperature").summary.notes


def test_copies_of_one_binary_logit_are_told_by_their_labels():
    rows = populations.two_classes(np.random.default_rng(0), 300)
    assert size({name: np.repeat(values, 6) for name, values in rows.items()}) == 300


@with_and_without_labels
@pytest.mark.parametrize("kind", [populations.few_inputs, populations.ties])
def test_rows_that_are_equal_by_chance_are_independent(kind, labelled):
    assert all(size(rows, labelled) == 2000 for rows in populations.draws(kind, 2000, 10))


@with_and_without_labels
def test_one_common_input_is_no_group_of_copies(labelled):
    right = np.flatnonzero(CLEAN.logits.argmax(axis=1) == CLEAN.labels)[0]
    assert size(CLEAN.take(np.r_[:1000, np.full(400, right)]), labelled) == 1400


@with_and_without_labels
def test_groups_are_copies_only_if_they_are_equal_throughout(labelled):
    assert size(populations.repeated_sentences(0), labelled) == 100


def test_rows_that_differ_in_one_of_many_columns_are_not_equal():
    logits = np.zeros((200, 1000), np.float32)
    logits[:, 1] = np.arange(200)
    assert size(ClassifierOutputs(logits, np.full(200, 5))) == 200

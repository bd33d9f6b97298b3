"""Rows that give each other's labels away must share a fold, or a fit claims a gain that is not there."""

import re

import numpy as np
import pytest

from adats_jax.calibrators.calibration_set import check_calibration_set
from adats_jax.calibrators.cross_validation.folds import assign_folds, fold_blocks
from adats_jax.inputs.dependence.independence import independent_units
from adats_jax.inputs.record import ClassifierOutputs
from tests.classifiers import fit, noise_only, outputs

CLEAN, TEST = outputs(), outputs(1, rows=3000)
both = pytest.mark.parametrize("method", ["adats", "auto"])


def jittered():
    rng = np.random.default_rng(1)
    logits, labels, features = (np.repeat(array[:, None], 3, axis=1) for array in noise_only(1000))
    return logits + 0.01 * rng.normal(size=logits.shape), labels, features + 0.01 * rng.normal(size=features.shape)


def scattered(arrays):
    """Out of order, so that only the folds' care keeps related rows together."""
    order = np.random.default_rng(0).permutation(len(arrays[0]))
    return [array[order] for array in arrays]


def claimed_gain(logits, labels, features, method="auto", **options):
    """With single rows stored, which makes a row easiest to remember."""
    return fit(logits, labels, features, method, store_features=True, **options).summary.gain


@both
def test_repeated_rows_claim_no_gain(method):
    rows = scattered([np.repeat(array, 8, axis=0) for array in noise_only(250)])
    assert claimed_gain(*rows, method) < 0.005


@both
def test_groups_claim_no_gain_whether_named_or_a_leading_axis(method):
    logits, labels, features = jittered()
    patients = np.repeat([f"patient {index}" for index in range(1000)], 3)
    *flat, patients = scattered([logits.reshape(-1, 4), labels.ravel(), features.reshape(-1, 64), patients])
    assert claimed_gain(*flat, method, groups=patients) < 0.005
    assert claimed_gain(logits, labels, features, method) < 0.005
    assert claimed_gain(*flat, method) > 0.2  # What it would claim without them.


def test_an_augmented_copy_never_sees_the_label_of_its_row():
    logits, labels, features = noise_only(1000)
    copies = {"augmented_logits": logits + 0.01, "augmented_features": features + 0.01}
    summary = fit(logits, labels, features, "auto", store_features=True, **copies).summary
    on_copies = re.search(r"On the augmented rows it gains (\S*)%", str(summary))[1]
    assert summary.gain < 0.005
    assert float(on_copies) < 0.5


def test_identical_rows_and_groups_share_a_fold():
    rows = ClassifierOutputs(*CLEAN, groups=np.arange(1000) // 2).take(np.r_[:1000, 0, 5])
    rows.groups[-2:] = 600, 601
    groups = fold_blocks(rows, independent_units(rows)).codes
    folds = assign_folds(rows, groups, 5)
    assert groups.max() == 499
    assert (folds[:1000:2] == folds[1:1000:2]).all()
    assert (folds[-2:] == folds[[0, 5]]).all()
    assert np.ptp(np.bincount(folds)) <= 4


def test_equal_rows_share_a_fold_even_if_their_labels_differ():
    logits, labels, features = (np.repeat(array, 6, axis=0) for array in noise_only(250))
    labels[::6] = (labels[::6] + 1) % 4  # As when one of six labels is mistaken.
    assert claimed_gain(*scattered([logits, labels, features])) < 0.02


def test_overlapping_windows_do_not_chain_into_one_block():
    windows = (4 * np.arange(240)[:, None] + np.arange(8)).ravel()
    rows = ClassifierOutputs(*(array[windows] for array in CLEAN), groups=np.arange(1920) // 8)
    blocks = fold_blocks(rows, independent_units(rows)).codes
    assert np.bincount(blocks).max() <= 8
    assert all(len(set(blocks[windows == row])) == 1 for row in range(964))


def folds_of(rows):
    outputs = check_calibration_set(**rows).clean
    return assign_folds(outputs, fold_blocks(outputs, independent_units(outputs)).codes, 5)


def test_each_input_of_a_few_yes_or_no_features_is_in_every_fold():
    rng = np.random.default_rng(0)
    features = rng.integers(2, size=(3000, 7))
    margins = (features - 0.5).sum(axis=1)
    folds = folds_of({"logits": margins, "labels": margins > rng.logistic(size=3000), "features": features})
    assert len(set(folds[(features == features[0]).all(axis=1)])) >= 4


def test_an_empty_record_that_recurs_is_in_every_fold():
    logits, labels, features = noise_only(1000)
    logits[::12], features[::12] = logits[0], 0
    assert len(set(folds_of({"logits": logits, "labels": labels, "features": features})[::12])) == 5

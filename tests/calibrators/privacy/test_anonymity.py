"""By default nothing that is stored or shown holds a single row, or names a rare category."""

import io
import json

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.numpy
from onnx import numpy_helper
from scipy import spatial
from scipy.special import expit

import adats_jax
from adats_jax.calibrators.privacy import anonymity
from adats_jax.calibrators.privacy.anonymity import choose_centres, run_means, without_rare_classes
from adats_jax.calibrators.privacy.owners import stated_owners
from adats_jax.numerics.small_cells import cut_into_cells
from tests.classifiers import fit, multilabel, outputs, shifted

CLEAN = outputs()


def stored_arrays(calibrator):
    calibrator.save(file := io.BytesIO())
    return list(safetensors.numpy.load(file.getvalue()).values())


def exported_arrays(calibrator, path):
    calibrator.export_onnx(path, novelty=True)
    return [numpy_helper.to_array(one) for one in onnx.load(path).graph.initializer]


def rows_read_back(arrays, calibrator, features):
    """How many rows some array holds, as they are or as components, along either of its axes."""
    state = calibrator.state
    components = state.reference.projection(np.float32(features))[0]
    is_found = np.zeros(len(features), bool)
    for matrix in (one for array in arrays if array.ndim == 2 for one in (array, array.T)):
        for rows in (features, np.asarray(components)):
            if (width := rows.shape[1]) <= matrix.shape[1]:
                is_found |= spatial.distance.cdist(rows, matrix[:, :width]).min(axis=1) < 1e-3
    return is_found.sum()


@pytest.mark.parametrize("method", ["auto", "temperature"])
def test_no_row_can_be_read_from_the_file_or_the_onnx_model(method, tmp_path):
    for store_features, expected in ((False, 0), (True, 1000)):
        calibrator = adats_jax.fit(*CLEAN, method=method, store_features=store_features)
        for arrays in (stored_arrays(calibrator), exported_arrays(calibrator, tmp_path / "model.onnx")):
            assert rows_read_back(arrays, calibrator, CLEAN.features) == expected


def with_copies():
    return [np.repeat(array[:200], 6, axis=0) for array in CLEAN], {}


def with_a_class_of_one_row():
    kept = (CLEAN.labels < 3) | (np.arange(1000) == np.argmax(CLEAN.labels == 3))
    return [array[kept] for array in CLEAN], {}


def with_twelve_rows():
    return [array[:12] for array in CLEAN], {}


def with_several_labels():
    return multilabel(), {"multilabel": True}


def with_five_groups():
    return CLEAN, {"groups": np.arange(1000) % 5}


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
@pytest.mark.parametrize(
    "case", [with_five_groups, with_copies, with_a_class_of_one_row, with_twelve_rows, with_several_labels]
)
def test_nor_from_that_of_awkward_rows(case):
    (logits, labels, features), options = case()
    calibrator = adats_jax.fit(logits, labels, features, **options)
    assert rows_read_back(stored_arrays(calibrator), calibrator, features) == 0


@pytest.mark.filterwarnings("ignore::adats_jax.CalibrationWarning")
def test_a_class_of_one_row_has_no_mean():
    (logits, labels, features), _ = with_a_class_of_one_row()
    assert not fit(logits, labels, features).state.scaler.gaussians.means[:, 3].any()
    assert fit(logits, labels, features, store_features=True).state.scaler.gaussians.means[:, 3].any()


def test_a_mean_of_six_rows_less_a_mean_of_five_is_no_row(monkeypatch):
    def rows_found():
        logits, labels, features = outputs(rows=4500)
        scaler = adats_jax.fit(logits, labels, features[:, :2]).state.scaler
        voters, centres = scaler.neighbourhood.landmarks.points.T, scaler.kernel_steps.centres.points.T
        nearest = spatial.KDTree(voters).query(centres, 3)[1]
        differences = 6 * centres[:, None] - 5 * voters[nearest]
        return (spatial.KDTree(scaler.projection(features[:, :2])[0]).query(differences)[0] < 1e-5).sum()

    assert rows_found() == 0
    monkeypatch.setattr(anonymity, "_BLUR", 0)
    assert rows_found() > 0


def test_a_heavy_row_does_not_become_the_mean_of_its_class():
    weights = np.ones(1000)
    weights[7] = 1e6
    plain, heavy = (fit(*CLEAN, "auto", sample_weight=one).state for one in (None, weights))
    for state in (plain, heavy):
        test, gaussians = state.reference.feature_test, state.scaler.gaussians
        row = state.scaler.projection(CLEAN.features[7:8])[0][0]
        of_reference = test.class_means[CLEAN.labels[7]]
        of_gaussians = np.linalg.solve(gaussians.whitening.T, gaussians.means[:, CLEAN.labels[7]])
        assert np.linalg.norm(of_gaussians - row) > 1
        assert min(np.linalg.norm(part - row) for part in (of_reference[1:], of_reference[:-1])) > 1


def test_the_detector_of_augmented_rows_holds_none_either():
    copy = shifted(CLEAN)
    for store_features in (False, True):
        augmented = {"augmented_logits": copy.logits, "augmented_features": copy.features}
        scaler = fit(*CLEAN, store_features=store_features, **augmented).state.scaler
        detector = scaler.perturbation.detector
        points = np.hstack(scaler.projection(CLEAN.features)) * detector.inverse_spreads
        nearest = spatial.distance.cdist(points, detector.landmarks.points.T).min()
        assert (nearest < 1e-3) == store_features


def test_no_threshold_is_the_score_of_a_row():
    def scores_found(calibrator):
        scores = calibrator.predict_proba(CLEAN.logits[:200]).ravel()
        scores = scores[(scores > 0.05) & (scores < 0.95)]  # Nearer to 0 or 1, some would be equal by chance.
        stored = np.concatenate([array.ravel() for array in stored_arrays(calibrator)])
        return (np.abs(scores[:, None] - stored).min(axis=1) < 2e-7).sum()

    rows = CLEAN.logits[:200], CLEAN.labels[:200]
    assert scores_found(adats_jax.fit(*rows, method="temperature")) <= 1
    assert scores_found(adats_jax.fit(*rows, method="temperature", store_features=True)) > 15


def customers():
    """Each of 300 addresses has three rows. One town has four rows, and another five."""
    rng = np.random.default_rng(0)
    margin = rng.normal(0, 2, 900)
    towns = ["Tinyton"] * 4 + ["Smallby"] * 5 + ["Bigham"] * 891
    table = pd.DataFrame({"email": [f"person{row % 300}@example.com" for row in range(900)], "town": towns})
    return margin, rng.random(900) < expit(margin), table


def test_a_category_of_under_five_rows_is_not_named(tmp_path):
    margin, labels, table = customers()
    calibrator = adats_jax.fit(margin, labels, table)
    calibrator.save(tmp_path / "model.adats")
    calibrator.export_onnx(tmp_path / "model.onnx")
    for name in ("model.adats", "model.onnx"):
        content = (tmp_path / name).read_bytes()
        assert b"Smallby" in content
        assert b"Tinyton" not in content
        assert b"example.com" not in content


@pytest.mark.filterwarnings("error::adats_jax.CalibrationWarning")
def test_a_rare_category_and_a_new_one_get_the_same_answer():
    margin, labels, table = customers()
    calibrator = adats_jax.fit(margin, labels, table)
    new = pd.DataFrame({"email": ["person0@example.com", "nobody@example.com"], "town": ["Tinyton", "Newville"]})
    first, second = calibrator.predict_proba([-2.0, -2.0], new)
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_copies_of_a_row_do_not_make_its_category_common():
    margin, labels, table = customers()
    copies = np.repeat(np.arange(900), 3)
    adats_jax.fit(margin[copies], labels[copies], table.iloc[copies]).save(file := io.BytesIO())
    assert b"Tinyton" not in file.getvalue()
    assert b"Smallby" in file.getvalue()


@pytest.mark.slow
def test_a_report_names_no_rare_category_or_segment(adats, tmp_path):
    margin, labels, table = customers()
    table.assign(logit=margin, label=labels).to_csv(tmp_path / "rows.csv", index=False)
    options = "--features", "email,town", "--by", "town", "--report", tmp_path / "report.html", "--json"
    status, output, _ = adats("compare", tmp_path / "rows.csv", *options)
    page = (tmp_path / "report.html").read_text()
    assert status == 0
    assert set(json.loads(output)["segments"]) == {"Smallby", "Bigham"}
    assert "Smallby" in page
    assert "Tinyton" not in page
    assert "example.com" not in page


def test_novelty_and_drift_read_the_features_without_single_rows():
    calibrator, new = adats_jax.fit(*CLEAN), outputs(1)
    assert calibrator.novelty(new.logits, new.features).mean() == pytest.approx(0.5, abs=0.04)
    assert calibrator.novelty(new.logits, new.features + 3).mean() > 0.9
    assert calibrator.monitor(new.logits, new.features).kind == "none"
    assert calibrator.monitor(new.logits, new.features + 0.5).kind == "inputs"


@pytest.mark.parametrize("rows", [5, 9, 10, 14, 101, 1000])
def test_every_cell_has_at_least_five_points_and_under_twice_that(rows):
    sizes = np.bincount(cut_into_cells(CLEAN.features[:rows], 5))
    assert sizes.min() >= 5
    assert sizes.max() < 10


def test_copies_count_once_in_a_mean():
    assert len(choose_centres(np.repeat(CLEAN.features[:4], 10, axis=0), 100, stated_owners(np.arange(40), 5))) == 0
    values = np.repeat(np.arange(11.0), 3)
    np.testing.assert_array_equal(run_means(values, values.astype(int), 5), [2, 7.5])


def test_a_few_rare_rows_hide_in_the_commonest_class_and_many_are_left_out():
    labels = np.repeat([0, 1, 2, 3], [10, 5, 3, 3])
    owners = stated_owners(np.arange(len(labels)), 5)
    np.testing.assert_array_equal(without_rare_classes(labels, 4, owners)[15:], -1)
    np.testing.assert_array_equal(without_rare_classes(labels[:18], 4, owners.take(np.arange(18)))[15:], 0)


def test_a_run_of_scores_has_five_units():
    units = np.array([0, 0, 0, 1, 2, 3, 4, 0, 1, 1, 2, 3, 4, 4])
    np.testing.assert_array_equal(run_means(np.arange(14.0), units, 5), [3, 10])
    assert not len(run_means(np.arange(14.0), units % 4, 5))


@pytest.mark.parametrize("who", ["has two rows", "has a light weight"])
def test_the_difference_of_two_stored_means_does_not_give_a_row(who):
    rng = np.random.default_rng(0)
    features = np.float32(rng.normal(size=(2000, 6)))
    features[1] = features[0]
    labels = rng.integers(2, size=2000)
    about = (
        {"groups": np.arange(2000).clip(1)} if who == "has two rows" else {"sample_weight": np.r_[0.5, np.ones(1999)]}
    )
    logit = np.tanh(features[:, 0]) + labels
    reference = adats_jax.fit(logit, labels, features, method="temperature", **about).state.reference
    attribution = reference.periods.attribution
    of_columns = attribution.columns.means + attribution.feature_test.means[:6] * attribution.columns.deviations
    test = reference.feature_test
    of_components = (test.offset + reference.class_shares @ test.class_means) @ np.linalg.inv(test.whitening)
    for difference in (of_columns - reference.projection.mean, of_components[:6] @ reference.projection.basis.T):
        cosine = difference @ features[0] / np.linalg.norm(difference) / np.linalg.norm(features[0])
        assert abs(cosine) < 0.9


def test_the_means_of_the_classes_do_not_give_a_row_of_another_weight():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=2000)
    features = np.float32(rng.normal(size=(2000, 12)) + labels[:, None])
    weights = np.r_[0.5, np.ones(1999)]
    scaler = adats_jax.fit(np.tanh(features[:, 0]), labels, features, sample_weight=weights).state.scaler
    means = np.asarray(scaler.gaussians.means.T, float) @ np.linalg.inv(scaler.gaussians.whitening)
    total = (np.bincount(labels, weights) + 0.5) @ means
    row = np.asarray(scaler.projection(features[:1])[0][0])
    assert abs(total @ row) / np.linalg.norm(total) / np.linalg.norm(row) < 0.9

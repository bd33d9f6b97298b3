"""The rule for arrays: NumPy's are worked on in NumPy, and JAX's on their device."""

import threading
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import adats_jax
from adats_jax.calibrators import scaling
from adats_jax.calibrators.serving import in_jax, inference
from adats_jax.calibrators.serving.prediction import answer
from adats_jax.runtime.sharding import by_rows, data_mesh
from tests.classifiers import CLASSES, ROOT, VARIANTS, fitted, outputs

TEST = outputs(1, rows=300)
ROWS = TEST.logits, TEST.features
QUESTIONS = {
    "predict_proba": ({}, np.float32),
    "temperature": ({}, np.float32),
    "novelty": ({}, np.float32),
    "predict_set": ({"coverage": 0.9, "per_class": True}, np.bool_),
    "accept": ({"accuracy": np.float64(0.8)}, np.bool_),
    "flag": ({"recall": 0.8, "positive": 1}, np.bool_),
    "decide": ({"costs": 1 - np.eye(CLASSES)}, np.int32),
}


@pytest.fixture
def no_jax(monkeypatch):
    """Every operation on a JAX array is traced or run by `bind`, unless it was compiled before."""
    jax.clear_caches()
    return lambda: monkeypatch.setattr(jax.extend.core.Primitive, "bind", lambda *_, **__: pytest.fail("it used JAX"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_calibrator_but_the_papers_uses_jax_for_numpy_rows(no_jax):
    methods = [one for one in VARIANTS if one != "adats-paper"] + ["vector", "dirichlet", "isotonic", "ets", "pts"]
    calibrators = list(map(fitted, methods))
    on_a_device = jax.device_put(fitted("auto"))
    no_jax()
    for calibrator in (*calibrators, on_a_device):
        for name, (options, dtype) in QUESTIONS.items():
            result = getattr(calibrator, name)(*ROWS, **options)
            assert (type(result), result.dtype) == (np.ndarray, dtype)
    for path in (ROOT / "tests/fixtures").glob("calibrators-[1-5]/adats*.adats"):
        if "paper" not in path.name:
            assert adats_jax.load(path).predict_proba(*ROWS).dtype == np.float32
    with pytest.raises(pytest.fail.Exception, match="it used JAX"):
        fitted("auto").predict_proba(jnp.asarray(TEST.logits), TEST.features)


@pytest.mark.parametrize("name", QUESTIONS)
def test_jax_arrays_get_the_same_answers_on_their_own_device(name):
    options, dtype = QUESTIONS[name]
    device = jax.devices()[2]
    result = getattr(fitted("adats+logits"), name)(jax.device_put(TEST.logits, device), **options)
    assert (result.devices(), result.dtype) == ({device}, dtype)
    np.testing.assert_allclose(result, getattr(fitted("adats+logits"), name)(TEST.logits, **options), atol=2e-3)


def test_sharded_rows_stay_sharded_and_many_rows_go_in_chunks(monkeypatch):
    sharding = by_rows(data_mesh(jax.devices()))
    expected = fitted("temperature").predict_proba(TEST.logits)
    result = fitted("temperature").predict_proba(jax.device_put(TEST.logits, sharding))
    assert result.sharding.is_equivalent_to(sharding, 2)
    np.testing.assert_allclose(result, expected, atol=1e-6)
    monkeypatch.setattr(in_jax, "_CHUNK_VALUES", 128 * in_jax._LEAST_WIDTH)
    np.testing.assert_allclose(fitted("temperature").predict_proba(jnp.asarray(TEST.logits)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("logits", [[0, -1, 2, 3], [0, np.nan, 1, 2]], "hold NaN or \\+inf, first in row 1"),
        ("logits", [[0, -1, 2, 3], [-np.inf] * 4], "-inf for every class"),
        ("logits", [[0.1, 0.2, 0.3, 0.4]] * 10, "look like probabilities"),
        ("probabilities", [[0.1, 0.2, 0.3, 0.4], [0.1, 0.2, 0.3, 0.1]], "do not sum to 1"),
        ("probabilities", [[0.1, 0.2, 0.3, 0.4], [-1, 1, 0.5, 0.5]], "outside 0 to 1"),
    ],
)
def test_faulty_jax_arrays_are_refused_as_numpy_ones_are(name, values, message):
    with pytest.raises(adats_jax.InputError, match=message):
        fitted("temperature").predict_proba(**{name: jnp.array(values, "float32")})


def test_a_probability_that_rounding_took_past_one_is_one_in_jax_too():
    calibrator = adats_jax.fit(TEST.logits[:, :2], np.int32(TEST.labels == 1), method="temperature")
    said = np.float32([1.0000001, 0, 0.3])
    expected = calibrator.predict_proba(probabilities=said)
    np.testing.assert_allclose(calibrator.predict_proba(probabilities=jnp.asarray(said)), expected, atol=1e-6)
    with pytest.raises(adats_jax.InputError, match="outside 0 to 1"):
        calibrator.predict_proba(probabilities=jnp.array([1.005, 0, 0.3]))


def test_sound_jax_arrays_never_leave_their_device(monkeypatch):
    with pytest.raises(adats_jax.InputError, match="features hold NaN or infinity, first in row 7"):
        fitted("adats").predict_proba(TEST.logits, jnp.asarray(TEST.features).at[7, 2].set(np.inf))
    monkeypatch.setattr(inference.Predictor, "_check_on_host", lambda *_: pytest.fail("the rows were copied"))
    assert isinstance(fitted("adats").predict_proba(TEST.logits, jnp.asarray(TEST.features)), jax.Array)


@pytest.mark.parametrize("variant", ["auto", "adats", "adats+augmented"])
def test_pruning_changes_no_answer(variant):
    whole = fitted(variant).state
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(one.scaler)) for one in (whole.for_serving, whole)]
    assert sizes[0] < sizes[1]
    expected = answer(whole.model, *ROWS, None, wanted=("probabilities",))["probabilities"]
    np.testing.assert_allclose(fitted(variant).predict_proba(*ROWS), expected, atol=1e-6)


def test_chunks_on_threads_give_the_same_rows_and_the_first_fault_and_leave_blas_as_it_was(monkeypatch):
    expected = fitted("auto").predict_proba(*ROWS)
    monkeypatch.setattr(inference, "_MOST_CHUNK_ROWS", 16)
    faulty = TEST.logits.copy()
    faulty[[100, 250]] = np.nan
    with threadpool_limits(2, user_api="blas"), warnings.catch_warnings(action="error"):
        before = threadpool_info(), threading.active_count()
        np.testing.assert_allclose(fitted("auto").predict_proba(*ROWS), expected, atol=1e-6)
        with pytest.raises(adats_jax.InputError, match="first in row 100"):
            fitted("auto").predict_proba(faulty, TEST.features)
        assert (threadpool_info(), threading.active_count()) == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["predict_proba", "novelty"])
def test_the_distances_of_many_rows_are_never_held_at_once(name):
    calibrator = fitted("adats+augmented")
    many = [np.tile(one, (100, 1)) for one in ROWS]
    tracemalloc.start()
    getattr(calibrator, name)(*many)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30_000 * 256 * 4  # One array of distances to the fewest landmarks that a calibrator has.


def test_no_rows_get_no_answers():
    assert fitted("auto").predict_proba(TEST.logits[:0], TEST.features[:0]).shape == (0, CLASSES)


@pytest.mark.slow
def test_the_papers_method_compiles_three_sizes_at_most():
    whole = fitted("adats-paper").predict_proba(*(np.tile(one, (4, 1)) for one in ROWS))
    before = scaling._jitted_scaling._cache_size()
    for rows in (0, 1, 2, 7, 30, 31, 200, 299):
        part = fitted("adats-paper").predict_proba(TEST.logits[:rows], TEST.features[:rows])
        np.testing.assert_allclose(part, whole[:rows], atol=1e-6)
    assert scaling._jitted_scaling._cache_size() - before <= 2

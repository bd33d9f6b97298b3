"""Running `prediction.answer` on JAX arrays, which stay on their device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from adats_jax.calibrators.serving.prediction import Model, answer
from adats_jax.inputs.arrays import is_traced
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.runtime.chunks import row_slices
from adats_jax.runtime.forking import refuse_if_forked

_CHUNK_VALUES = 2**26  # 256 MiB of float32.
_LEAST_WIDTH = 4096  # However few its classes, a row is compared with about this many stored points.
# On TPUs up to the v5e, a logarithm may be off by 5e-4 of itself (JAX's docs/accuracy.md), and exp widens that.
_TPU_ERROR = 0.01


def traced_logits(form: UncheckedRows, scores: Any) -> jax.Array:
    """The logits for `scores` that have the `form` of these rows. Their values are not checked."""
    rows = dataclasses.replace(form, scores=scores)
    scores = jnp.asarray(scores, jnp.float32)
    if rows.is_paired:  # Each score is for "yes", and needs one for "no" beside it.
        no = jnp.maximum(1 - scores, 0) if rows.are_probabilities else jnp.zeros_like(scores)
        scores = rows.paired(no, scores)
    return jnp.log(scores) if rows.are_probabilities else scores


def _look_sound(form: UncheckedRows, scores: Any, logits: jax.Array, features: jax.Array | None) -> jax.Array:
    """Whether the rows would surely pass the checks of NumPy rows. Only those that might not leave the device."""
    is_sound = jnp.isfinite(logits.max(axis=-1)).all()
    if features is not None:
        is_sound &= jnp.isfinite(features).all()
    if form.are_probabilities:
        return is_sound & (scores <= 1).all() & (jnp.abs(jnp.exp(logits).sum(axis=-1) - 1) < 0.01).all()
    return is_sound & (scores < 0).any()  # Logits with no negative one may be probabilities.


def _on_chunk(model: Model, arrays: tuple, form: UncheckedRows, wanted: tuple[str, ...], are_raw: bool) -> tuple:
    scores, features, keys = arrays
    logits = traced_logits(form, scores)
    features = None if features is None else jnp.asarray(features, jnp.float32)
    with jax.default_matmul_precision("highest"):  # Accelerators would multiply in bfloat16 or TF32.
        answers = answer(model, logits, features, keys, wanted=wanted, are_raw_logits=are_raw)
    return answers, _look_sound(form, scores, logits, features)


_jitted = jax.jit(_on_chunk, static_argnames=("form", "wanted", "are_raw"))


def answer_in_jax(
    model: Model, rows: UncheckedRows, keys: Any, wanted: tuple[str, ...], are_raw: bool
) -> tuple[dict[str, jax.Array], jax.Array]:
    """The `wanted` answers, and whether the rows look sound."""
    refuse_if_forked()
    if model.set_threshold is not None and jax.default_backend() == "tpu":
        # A threshold can be the very score of many tied rows, and they must reach it on any device.
        model = model._replace(set_threshold=model.set_threshold * (1 - _TPU_ERROR))
    arrays = rows.scores, rows.features, keys
    form = dataclasses.replace(rows, scores=None, features=None, leading=())
    # A user's function may be written in NumPy, so it is compiled only inside the user's own `jit`.
    function: Any = _on_chunk if model.scaler.is_own_function else _jitted

    size = max(1, _CHUNK_VALUES // max(_LEAST_WIDTH, rows.num_classes * model.softmaxes))
    if is_traced(*arrays) or len(rows) <= size:
        return function(model, arrays, form, wanted, are_raw)
    parts = (tuple(None if one is None else one[part] for one in arrays) for part in row_slices(len(rows), size))
    answers, look_sound = zip(*(function(model, part, form, wanted, are_raw) for part in parts), strict=True)
    return jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *answers), jnp.stack(look_sound).all()

"""The training losses, for each row."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from adats_jax.experiment.settings import TrainSettings


def row_losses(train: TrainSettings, logits: Array, labels: Array) -> Array:
    if train.loss == "cross_entropy" and not train.label_smoothing:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), train.label_smoothing)
    if train.loss == "brier":
        return jnp.square(jax.nn.softmax(logits) - targets).sum(axis=-1)
    logs = jax.nn.log_softmax(logits)
    if train.loss == "focal":  # Below a gamma of 1, the slope would be infinite at a probability of 1.
        targets *= jnp.maximum(-jnp.expm1(logs), 1e-12) ** train.focal_gamma
    return -(targets * logs).sum(axis=-1)

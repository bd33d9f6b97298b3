"""The optimiser and its learning rate."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from adats_jax.experiment.settings import TrainSettings


def learning_rate(train: TrainSettings, last_step: int) -> optax.Schedule:
    """The warm-up and the milestones are shares of the whole run."""
    warmup_steps = round(train.warmup * last_step)
    boundaries = jnp.asarray([round(milestone * last_step) for milestone in train.milestones], jnp.int32)
    cosine = optax.cosine_decay_schedule(1.0, max(1, last_step - warmup_steps))

    def rate(step: Any) -> Any:
        rise = jnp.minimum((step + 1) / (warmup_steps + 1), 1)
        if train.schedule == "cosine":
            fall = cosine(jnp.maximum(step - warmup_steps, 0))
        else:
            fall = 0.1 ** (step >= boundaries).sum().astype(jnp.float32)
        return train.learning_rate * rise * fall

    return rate


def _is_matrix(parameters: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, parameters)


def make_optimiser(train: TrainSettings, last_step: int) -> optax.GradientTransformation:
    rate = learning_rate(train, last_step)
    clipping = [optax.clip_by_global_norm(train.clip_norm)] if train.clip_norm else []
    if train.optimiser == "adamw":  # As is usual with it, biases and the scales of normalisation do not decay.
        adamw = optax.adamw(rate, train.momentum, weight_decay=train.weight_decay, mask=_is_matrix)
        return optax.chain(*clipping, adamw)
    # PyTorch's SGD: the decay joins the gradient after any clipping, and falls on every parameter.
    return optax.chain(*clipping, optax.add_decayed_weights(train.weight_decay), optax.sgd(rate, train.momentum))

"""The training augmentation, on the device: a random crop and a random flip."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt8

Images = UInt8[Array, "batch height width channels"]


def augment(images: Images, key: Array, padding: int, flip: bool) -> Images:
    """Draws are made for the global batch, so they do not depend on how it is sharded."""
    crop_key, flip_key = jax.random.split(key)
    if padding:
        padded = jnp.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
        corners = jax.random.randint(crop_key, (len(images), 2), 0, 2 * padding + 1)
        crop = jax.vmap(lambda image, corner: jax.lax.dynamic_slice(image, (*corner, 0), images.shape[1:]))
        images = crop(padded, corners)
    if flip:
        images = jnp.where(jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1)), images[:, :, ::-1], images)
    return images

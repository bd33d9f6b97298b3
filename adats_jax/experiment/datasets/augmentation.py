"""The training augmentation, on the device: a random crop and a random flip."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt8

Images = UInt8[Array, "batch height width channels"]


def _crop(images: Images, starts: Array, size: int, axis: int) -> Images:
    """Crop each image along an axis, from its own start, by choosing among fixed slices.

    On a TPU, a slice that starts elsewhere in each row would become a loop over rows.
    """
    windows = [jax.lax.slice_in_dim(images, at, at + size, axis=axis) for at in range(images.shape[axis] - size + 1)]
    return jax.lax.select_n(jnp.broadcast_to(starts[:, None, None, None], windows[0].shape), *windows)


def augment(images: Images, key: Array, padding: int, flip: bool) -> Images:
    """Crop and flip each image at random. Draws are for the global batch, so they do not depend on its sharding."""
    crop_key, flip_key = jax.random.split(key)
    if padding:
        padded = jnp.pad(images, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
        corners = jax.random.randint(crop_key, (len(images), 2), 0, 2 * padding + 1)
        for axis in (1, 2):
            padded = _crop(padded, corners[:, axis - 1], images.shape[axis], axis)
        images = padded
    if flip:
        is_flipped = jax.random.bernoulli(flip_key, shape=(len(images), 1, 1, 1))
        images = jnp.where(is_flipped, images[:, :, ::-1], images)
    return images

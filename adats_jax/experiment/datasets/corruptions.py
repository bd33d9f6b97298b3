"""Changes to images, made on the device: corruptions to evaluate on, and other ones to calibrate on.

Each takes one image with values from 0 to 1, a strength from 0 to 1, and a key.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from adats_jax.experiment.datasets.augmentation import Images

Image = Float[Array, "height width channels"]
Change = Callable[[Image, Array, Array], Image]

# The benchmark's 15 corruptions: TFDS's name for each, and its file's name in the official archives.
CIFAR_C = {
    "gaussian_noise": "gaussian_noise",
    "shot_noise": "shot_noise",
    "impulse_noise": "impulse_noise",
    "defocus_blur": "defocus_blur",
    "frosted_glass_blur": "glass_blur",
    "motion_blur": "motion_blur",
    "zoom_blur": "zoom_blur",
    "snow": "snow",
    "frost": "frost",
    "fog": "fog",
    "brightness": "brightness",
    "contrast": "contrast",
    "elastic": "elastic_transform",
    "pixelate": "pixelate",
    "jpeg_compression": "jpeg_compression",
}


def _grid(image: Image) -> tuple[Array, Array]:
    """Each pixel's row and column, from the image's centre."""
    height, width, _ = image.shape
    return jnp.arange(height)[:, None] - (height - 1) / 2, jnp.arange(width)[None, :] - (width - 1) / 2


def _smooth(image: Image, sigma: Array | float) -> Image:
    def kernel(size: int) -> Array:
        return jax.nn.softmax(-0.5 * ((jnp.arange(size)[:, None] - jnp.arange(size)) / sigma) ** 2)

    return jnp.einsum("ah,bw,hwc->abc", kernel(image.shape[0]), kernel(image.shape[1]), image, precision="highest")


def _noise(image: Image, strength: Array, key: Array) -> Image:
    return image + 0.2 * strength * jax.random.normal(key, image.shape)


def _blur(image: Image, strength: Array, key: Array) -> Image:
    return _smooth(image, 0.3 + strength * (0.3 + image.shape[0] / 32))


def _fade(image: Image, strength: Array, key: Array) -> Image:
    return image + 0.75 * strength * (image.mean(axis=(0, 1)) - image)


def _glare(image: Image, strength: Array, key: Array) -> Image:
    return image + 0.4 * strength


def _posterise(image: Image, strength: Array, key: Array) -> Image:
    levels = jnp.round(2 ** (3.5 * (1 - strength)))
    return jnp.round(image * levels) / levels


def _occlude(image: Image, strength: Array, key: Array) -> Image:
    rows, columns = _grid(image)
    size = jnp.asarray(image.shape[:2])
    row, column = jax.random.uniform(key, (2,), minval=-0.35, maxval=0.35) * size
    half = 0.3 * strength * size
    is_covered = (abs(rows - row) < half[0]) & (abs(columns - column) < half[1])
    return jnp.where(is_covered[..., None], 0.5, image)


def _solarise(image: Image, strength: Array, key: Array) -> Image:
    threshold = 1 - 0.5 * strength
    return jnp.where(image > threshold, 2 * threshold - image, image)


def _stripe(image: Image, strength: Array, key: Array) -> Image:
    rows, columns = _grid(image)
    down, across, phase = jax.random.uniform(key, (3,), minval=-jnp.pi, maxval=jnp.pi)
    return image + 0.25 * strength * jnp.sin(down * rows + across * columns + phase)[..., None]


def _sharpen(image: Image, strength: Array, key: Array) -> Image:
    return image + 3 * strength * (image - _smooth(image, 1.0))


def _rotate(image: Image, strength: Array, key: Array) -> Image:
    rows, columns = _grid(image)
    angle = 0.6 * strength * jax.random.rademacher(key, ())
    source = [
        jnp.cos(angle) * rows - jnp.sin(angle) * columns - rows[0, 0],
        jnp.sin(angle) * rows + jnp.cos(angle) * columns - columns[0, 0],
    ]

    def rotate_channel(channel: Array) -> Array:
        return jax.scipy.ndimage.map_coordinates(channel, source, order=1, mode="nearest")

    return jax.vmap(rotate_channel, in_axes=2, out_axes=2)(image)


SYNTHETIC: dict[str, Change] = {
    "synthetic_noise": _noise,
    "synthetic_blur": _blur,
    "synthetic_fade": _fade,
    "synthetic_glare": _glare,
}
# None of these is in SYNTHETIC or in CIFAR-C, so evaluation is always on changes that calibration never saw.
PERTURBATIONS: dict[str, Change] = {
    "posterise": _posterise,
    "occlude": _occlude,
    "solarise": _solarise,
    "stripe": _stripe,
    "sharpen": _sharpen,
    "rotate": _rotate,
}


def corruptions_of(family: str) -> tuple[str, ...]:
    return tuple(SYNTHETIC if family == "synthetic" else CIFAR_C)


def _apply(change: Callable[[Image, Array], Image], images: Images, rows: Int[Array, " batch"], seed: Array) -> Images:
    """Change each image of a batch. A row's key comes from its index, so its result does not depend on its batch."""
    keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(jax.random.key(seed), rows)
    changed = jax.vmap(change)(images / 255, keys)
    return jnp.round(changed.clip(0, 1) * 255).astype(jnp.uint8)


@jax.jit
def corrupt(images: Images, rows: Int[Array, " batch"], kind: Array, severity: Array) -> Images:
    """The `kind`-th synthetic corruption, at a severity from 1 to 5."""

    def change(image: Image, key: Array) -> Image:
        return jax.lax.switch(kind, list(SYNTHETIC.values()), image, severity / 5, key)

    return _apply(change, images, rows, seed=severity)


@jax.jit
def perturb(images: Images, rows: Int[Array, " batch"], view: Array) -> Images:
    """One perturbation for each image, of a random kind and strength. Each `view` has draws of its own."""

    def change(image: Image, key: Array) -> Image:
        kind_key, strength_key, key = jax.random.split(key, 3)
        kind = jax.random.randint(kind_key, (), 0, len(PERTURBATIONS))
        strength = jax.random.uniform(strength_key, minval=0.2, maxval=1.0)
        return jax.lax.switch(kind, list(PERTURBATIONS.values()), image, strength, key)

    return _apply(change, images, rows, seed=100 + view)

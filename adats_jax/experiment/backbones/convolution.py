"""One convolution, worked out in the way that is fastest on each platform.

XLA's CPU kernel is up to 100 times slower when a map is smaller than the filter, as in the last stage of a ResNet on
small images. There, and for 1x1 filters, plain matrix products are faster. Accelerators always use their own kernel.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Maps = Float[Array, "batch height width channels"]
Filters = Float[Array, "size size inputs outputs"]

# Matrix products are used for output maps of up to this side. On larger ones, copying the shifted maps costs more
# than it saves.
_SMALL_SIDE = 4


class _Overlap(NamedTuple):
    """Along one axis, where a tap of the filter falls inside the map, and not on its padding."""

    pixels: slice  # The input pixels that it reads.
    margins: tuple[int, int]  # The output pixels before and after those that it adds to.


def _output_side(side: int, stride: int) -> int:
    return math.ceil(side / stride)


def _overlap(side: int, offset: int, stride: int) -> _Overlap | None:
    """Where the tap at `offset` from the filter's centre falls inside the map. None if it meets only padding."""
    outputs = _output_side(side, stride)
    inside = [output for output in range(outputs) if 0 <= output * stride + offset < side]
    if not inside:
        return None
    first = inside[0]
    last = inside[-1]
    pixels = slice(first * stride + offset, last * stride + offset + 1, stride)
    return _Overlap(pixels, margins=(first, outputs - 1 - last))


def by_matrix_products(maps: Maps, filters: Filters, stride: int, precision: Any) -> Maps:
    """Convolve by one matrix product for each tap of the filter.

    Padding is never multiplied, which on a 2x2 map saves over half the work.
    """
    size = len(filters)
    terms = []
    for row, column in itertools.product(range(size), repeat=2):
        down = _overlap(maps.shape[1], row - size // 2, stride)
        across = _overlap(maps.shape[2], column - size // 2, stride)
        if down is not None and across is not None:
            pixels = maps[:, down.pixels, across.pixels]
            product = jnp.matmul(pixels.reshape(-1, pixels.shape[-1]), filters[row, column], precision=precision)
            product = product.reshape(*pixels.shape[:-1], -1)
            terms.append(jnp.pad(product, [(0, 0), down.margins, across.margins, (0, 0)]))
    return functools.reduce(jnp.add, terms)


def by_xla(maps: Maps, filters: Filters, stride: int, precision: Any) -> Maps:
    margin = len(filters) // 2  # As PyTorch pads. With a stride, "SAME" pads one side only.
    return jax.lax.conv_general_dilated(
        maps,
        filters,
        window_strides=(stride, stride),
        padding=[(margin, margin), (margin, margin)],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=precision,
    )


def convolve(maps: Maps, filters: Filters, stride: int) -> Maps:
    """Convolve with filters of an odd size, centred on every `stride`-th pixel."""
    # Left to themselves, accelerators multiply float32 in bfloat16 or TF32.
    precision = "highest" if maps.dtype == jnp.float32 else None
    native = functools.partial(by_xla, stride=stride, precision=precision)
    is_small = _output_side(min(maps.shape[1:3]), stride) <= _SMALL_SIDE
    if len(filters) > 1 and not is_small:
        return native(maps, filters)
    on_cpu = functools.partial(by_matrix_products, stride=stride, precision=precision)
    return jax.lax.platform_dependent(maps, filters, cpu=on_cpu, default=native)

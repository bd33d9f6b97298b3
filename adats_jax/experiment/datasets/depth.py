"""Images of more than 8 bits as 256 shades. They share one range, so that a dark one stays darker than a bright one."""

from typing import NamedTuple

import numpy as np


class ValueRange(NamedTuple):
    """The values of a deep image that become shades 0 and 255."""

    black: float
    white: float


ValueRanges = dict[str, ValueRange]  # For "integer" and for "float" images, which are in unrelated units.


def usual_white(kind: str, highest: float) -> float:
    """1 for floats that stay within it. Otherwise the top of the fewest bits that hold `highest`: 255, 511, ..."""
    if kind == "float" and highest <= 1:
        return 1
    return 2 ** max(8, int(highest).bit_length()) - 1


def choose_range(kind: str, lowest: float, highest: float, share_to_fill: float) -> ValueRange:
    """The usual range leaves room for brighter images to come. The exact one serves signed or narrow values."""
    white = float(usual_white(kind, highest))
    is_narrow = highest - lowest < share_to_fill * white
    if lowest < highest and (lowest < 0 or is_narrow):
        return ValueRange(lowest, highest)
    return ValueRange(min(lowest, 0.0), white)


def as_shades(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """256 steps of equal width, so the whole 16-bit range gives the high byte. NaN is black."""
    black, white = value_range
    steps = (values.astype(np.float64) - black) * 256 / (white - black)
    return np.nan_to_num(steps, copy=False).clip(0, 255).astype(np.uint8)

"""Priority sampling (Duffield, Lund and Thorup): a sample of fixed size, with known chances in proportion to a size.

A row's priority is a uniform number over its size, and the sample is the rows below a cut-off. Each has the chance
min(1, size * cut-off). The numbers are the same every time, so a higher cut-off only adds rows.
"""

import numpy as np

# Added to a size. It keeps some chance for the rows that the calibrator is sure of, where drift can hide.
_LEAST_SIZE = 0.1


def uniforms(batch: int, rows: int) -> np.ndarray:
    """A uniform random number for each row of a batch, the same every time.

    They have a stream of their own: one from a plain small seed could be the very one that chose the user's labels.
    """
    return np.random.default_rng(np.random.SeedSequence(batch, spawn_key=(0, 0, 1))).random(rows)


def review_sizes(confidence: np.ndarray) -> np.ndarray:
    """Sizes for choosing rows to label: the standard deviation of whether each row is right.

    Chances in proportion to that estimate accuracy best (Zrnic and Candès).
    """
    return np.sqrt((confidence * (1 - confidence)).clip(0)) + _LEAST_SIZE


def surprise_sizes(label_probability: np.ndarray) -> np.ndarray:
    """Sizes for thinning a period's labels: about the length of each label's gradient, so rare classes are kept."""
    return 1 - label_probability + _LEAST_SIZE


def cutoff_for(priorities: np.ndarray, count: int) -> float:
    """The cut-off that `count` of the priorities are below. If there are no more than that, every chance is 1."""
    return float(np.partition(priorities, count)[count]) if len(priorities) > count else 1 / _LEAST_SIZE


def chances(sizes: np.ndarray, cutoff: float) -> np.ndarray:
    return np.minimum(1, sizes * cutoff)

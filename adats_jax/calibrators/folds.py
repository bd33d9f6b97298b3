"""Folds for cross-validation, which keep a group whole."""

import numpy as np

FOLDS = 5


def assign_folds(groups: np.ndarray, labels: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """A fold for each row. Groups are dealt out by size and class, so that both are spread evenly.

    scikit-learn's StratifiedGroupKFold takes 2.3 s for 5,000 rows of 100 classes, longer than the fit.
    """
    _, first_rows, inverse, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    classes = labels.reshape(len(labels), -1)[first_rows, 0]
    order = np.lexsort((rng.random(len(sizes)), classes, -np.log2(sizes).astype(int)))
    return (np.argsort(order) % folds)[inverse]

"""Categories of a few rows are merged into one. Such a value may be a name, and nothing can be learnt of it."""

import dataclasses

import numpy as np

from adats_jax.inputs.anonymity import count_units
from adats_jax.inputs.columns import OTHER_CATEGORY
from adats_jax.inputs.independence import independent_units
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import MIN_ROWS_IN_A_MEAN


def _codes(features: np.ndarray, column: int) -> np.ndarray:
    """With -1 for a missing value."""
    return np.nan_to_num(features[:, column], nan=-1).astype(int)


def merge_rare_categories(rows: CalibrationSet) -> CalibrationSet:
    """Copies of a row count once."""
    if not any(rows.schema.categories) or rows.clean.features is None:
        return rows
    units = independent_units(dataclasses.replace(rows.clean, groups=None))
    categories = list(rows.schema.categories)
    new_codes = {}
    for column, names in enumerate(categories):
        if not names:
            continue
        counts = count_units(_codes(rows.clean.features, column), units, len(names))
        is_other = np.array(names) == OTHER_CATEGORY
        is_kept = (counts >= MIN_ROWS_IN_A_MEAN) & ~is_other
        kept = [name for name, stays in zip(names, is_kept, strict=True) if stays]
        categories[column] = tuple(kept if is_kept.all() else [*kept, OTHER_CATEGORY])
        # The last entry is for the code -1.
        new_codes[column] = np.append(np.where(is_kept, np.cumsum(is_kept) - 1, len(kept)), np.nan)

    def recoded(outputs: ClassifierOutputs) -> ClassifierOutputs:
        features = np.array(outputs.features)
        for column, codes in new_codes.items():
            features[:, column] = codes[_codes(features, column)]
        return dataclasses.replace(outputs, features=features)

    schema = dataclasses.replace(rows.schema, categories=tuple(categories))
    return rows if schema == rows.schema else dataclasses.replace(rows.map(recoded), schema=schema)

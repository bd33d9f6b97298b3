"""Fitting every method of a comparison, and predicting rows that it has not seen: test sets, or folds."""

import dataclasses
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.cross_validation.folds import MIN_BLOCKS, assign_folds, fold_blocks, unsort_folds
from adats_jax.calibrators.fitting import fit_method, identity_calibrator
from adats_jax.calibrators.methods import AUGMENTED_SUFFIX, BASELINE_METHOD, METHODS, VECTOR_METHOD, find_method
from adats_jax.calibrators.preparing import prepare
from adats_jax.calibrators.task import Task
from adats_jax.errors import CalibrationWarning, InputError
from adats_jax.evaluation.predictions import UNCALIBRATED, SetPredictions, predict_and_decide
from adats_jax.inputs.dependence.independence import independent_units
from adats_jax.inputs.record import CalibrationSet
from adats_jax.limits import FOLDS

# With more classes, vector scaling is slow, and isotonic regression is far behind one temperature.
_MOST_CLASSES_OF_BASELINES = {VECTOR_METHOD: 100, "isotonic": 2}
_logger = logging.getLogger(__name__)


def _default_methods(rows: CalibrationSet) -> list[str]:
    """The quick methods that these rows allow, and the baselines that their user would most likely reach for."""
    quick = [
        name
        for name, method in METHODS.items()
        if not (method.is_slow or method.only_if_named)
        and (rows.clean.features is not None or not method.needs_features)
        and (method.takes_multilabel or not rows.schema.multilabel)
    ]
    if rows.schema.multilabel:
        return quick
    return quick + [name for name, most in _MOST_CLASSES_OF_BASELINES.items() if rows.schema.num_classes <= most]


def choose_methods(methods: Sequence[str] | None, rows: CalibrationSet) -> list[str]:
    """The variants to compare, such as adats and adats+augmented. The baseline always comes first."""
    if methods is None:
        methods = _default_methods(rows)
    elif isinstance(methods, str):
        methods = [methods]
    chosen = list(dict.fromkeys([BASELINE_METHOD, *methods]))
    augmented = [name + AUGMENTED_SUFFIX for name in chosen if find_method(name).takes_augmented and rows.augmented]
    return chosen + augmented


def fit_variant(prepared: Task, variant: str, bins: int) -> Calibrator:
    """The calibrator for a variant from `choose_methods`, or for `none`."""
    if variant == UNCALIBRATED:
        return identity_calibrator(prepared)
    _logger.info("Fitting %s.", variant)
    name = variant.removesuffix(AUGMENTED_SUFFIX)
    options: Any = {"bins": bins} if "bins" in find_method(name).options else {}
    return fit_method([prepared], name, augmented=name != variant, **options)[0]


def cross_validate(
    rows: CalibrationSet, name: str, variants: list[str], bins: int, target: float, seed: int, store_features: bool
) -> tuple[SetPredictions, dict[str, Calibrator]]:
    """Every row's out-of-fold predictions, and the last fold's calibrators."""
    blocks = fold_blocks(rows.clean, independent_units(rows.clean)).codes
    if blocks.max() + 1 < MIN_BLOCKS:
        raise InputError(
            f"cross-validation needs at least {MIN_BLOCKS} independent rows or groups, and there are {blocks.max() + 1}"
        )
    folds = assign_folds(rows.clean, blocks, FOLDS)
    parts = []
    for fold in range(FOLDS):
        _logger.info("Fold %d of %d.", fold + 1, FOLDS)
        with warnings.catch_warnings(action="ignore" if fold else None, category=CalibrationWarning):  # Once is enough.
            prepared = prepare(rows.take(folds != fold), seed, store_features)
            prepared = dataclasses.replace(prepared, will_monitor=False)
            calibrators = {variant: fit_variant(prepared, variant, bins) for variant in variants}
        parts.append(predict_and_decide(name, calibrators, rows.clean.take(folds == fold), target))
    order = unsort_folds(folds)

    def joined(by_fold: list[dict[str, Any]]) -> dict[str, Any]:
        """For each method, one record of arrays for all rows, from a record for each fold."""
        records = {}
        for method, first in by_fold[0].items():
            fields = zip(*(of_fold[method] for of_fold in by_fold), strict=True)
            records[method] = first._make(np.concatenate(pieces)[order] for pieces in fields)
        return records

    predictions = joined([part.predictions for part in parts])
    decisions = joined([part.decisions for part in parts])
    name = f"{name} under cross-validation"
    return SetPredictions(name, rows.clean, predictions, decisions, parts[-1].decided_by), calibrators

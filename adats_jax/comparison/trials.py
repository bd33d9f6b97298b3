"""Fitting every method of a comparison: once for held-out files, or fold by fold without them."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.fitting import Start, finish_fits, start_fit
from adats_jax.calibrators.folds import FOLDS, assign_folds
from adats_jax.calibrators.methods import AUGMENTED_SUFFIX, BASELINE_METHOD, METHODS, find_method
from adats_jax.errors import CalibrationWarning, InputError
from adats_jax.evaluation.predictions import Evidence, observe
from adats_jax.outputs.groups import independent_groups
from adats_jax.outputs.record import CalibrationSet

_logger = logging.getLogger(__name__)


def choose_methods(methods: Sequence[str] | None, rows: CalibrationSet) -> list[str]:
    """Their labels, such as adats and adats+augmented. By default, the quick ones that the rows allow."""
    if methods is None:
        methods = [
            name
            for name, method in METHODS.items()
            if not method.is_slow
            and (rows.clean.features is not None or not method.needs_features)
            and (method.takes_multilabel or not rows.schema.multilabel)
        ]
    chosen = list(dict.fromkeys([BASELINE_METHOD, *([methods] if isinstance(methods, str) else methods)]))
    return chosen + [name + AUGMENTED_SUFFIX for name in chosen if find_method(name).takes_augmented and rows.copies]


def fit_each(start: Start, labels: Sequence[str], bins: int) -> dict[str, Calibrator]:
    calibrators = {}
    for label in labels:
        _logger.info("Fitting %s.", label)
        name = label.removesuffix(AUGMENTED_SUFFIX)
        options: Any = {"bins": bins} if "bins" in METHODS[name].options else {}
        (calibrators[label],) = finish_fits([start], name, augmented=name != label, **options)
    return calibrators


def cross_validate(
    rows: CalibrationSet, name: str, labels: list[str], bins: int, target: float, seed: int
) -> tuple[Evidence, dict[str, Calibrator]]:
    """Every row's out-of-fold predictions, and the last fold's calibrators."""
    groups = independent_groups(rows.clean)
    if groups.max() + 1 < 2 * FOLDS:
        raise InputError(
            f"cross-validation needs at least {2 * FOLDS} independent rows or groups, and there are {groups.max() + 1}"
        )
    folds, parts = assign_folds(groups, rows.clean.labels, FOLDS, np.random.default_rng(seed)), []
    for fold in range(FOLDS):
        _logger.info("Fold %d of %d.", fold + 1, FOLDS)
        with warnings.catch_warnings(action="ignore" if fold else None, category=CalibrationWarning):  # Once is enough.
            calibrators = fit_each(start_fit(rows.take(folds != fold), seed), labels, bins)
        parts.append(observe(name, calibrators, rows.clean.take(folds == fold), target))
    order = np.argsort(np.argsort(folds, kind="stable"))

    def joined(by_fold: list[dict[str, Any]]) -> dict[str, Any]:
        columns = {method: zip(*(one[method] for one in by_fold), strict=True) for method in by_fold[0]}
        return {
            method: type(first)(*(np.concatenate(pieces)[order] for pieces in columns[method]))
            for method, first in by_fold[0].items()
        }

    predictions, choices = joined([part.predictions for part in parts]), joined([part.choices for part in parts])
    return Evidence(f"{name} under cross-validation", rows.clean, predictions, choices), calibrators

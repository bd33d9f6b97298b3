"""The steps of a comparison: read, fit, predict, score, recommend, and write."""

import dataclasses
import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.methods import BASELINE_METHOD
from adats_jax.calibrators.preparing import prepare
from adats_jax.comparison.options import Options
from adats_jax.comparison.result import Comparison
from adats_jax.comparison.scored_sets import read_tests
from adats_jax.drift.monitor import monitor_batch
from adats_jax.errors import InputError
from adats_jax.evaluation.bootstrap import differences_from, resampled_runs
from adats_jax.evaluation.breakdown import class_coverage, segment_scores, worst_classes
from adats_jax.evaluation.predictions import (
    UNCALIBRATED,
    SetPredictions,
    at_face_value,
    changing_methods,
    default_target,
    predict_and_decide,
)
from adats_jax.evaluation.result_rows import comparison_rows
from adats_jax.evaluation.unknown_rows import detection_rows
from adats_jax.evaluation.variants import choose_methods, cross_validate, fit_variant
from adats_jax.evaluation.verdict import Measured, recommend
from adats_jax.files.loading import Data, Reader
from adats_jax.files.opening import describe
from adats_jax.inputs.meaning.positive import NO_POSITIVE
from adats_jax.inputs.per_class import check_costs
from adats_jax.inputs.record import ClassifierOutputs
from adats_jax.inputs.schema import Schema
from adats_jax.runtime.prefetch import in_background
from adats_jax.statistics.segments import large_enough_to_show, segments_verdict

_NO_FEATURES = "There are no features, so every method worked from the logits alone. Features usually gain more."
_logger = logging.getLogger(__name__)


def _report_files() -> Any:
    """The module that draws and writes. It imports Matplotlib, which is slow, so it waits until it is needed."""
    return importlib.import_module(f"{__package__}.report_files")


def _checked_costs(costs: Any, schema: Schema) -> Any:
    if costs is not None and schema.multilabel:
        raise InputError("compare takes costs only with one label a row; decide and adats apply take both kinds")
    return None if costs is None else check_costs(costs, schema)


def _segments(predicted: SetPredictions, method: str, bins: int) -> dict[Any, dict[str, Any]]:
    outputs = predicted.outputs
    if outputs.segments is None:
        return {}
    return large_enough_to_show(segment_scores(predicted.predictions[method].probabilities, outputs, bins))


def _features_give_segments(outputs: ClassifierOutputs) -> bool:
    """Whether the segments are among the features, as one column or as one for each value."""
    if outputs.features is None or outputs.segments is None:
        return False
    _, first_rows, codes = np.unique(outputs.segments, return_index=True, return_inverse=True)
    features = np.nan_to_num(outputs.features)
    of_segments = features[first_rows]
    is_same_within_segments = (features == of_segments[codes]).all(axis=0)
    return len(np.unique(of_segments[:, is_same_within_segments], axis=0)) == len(first_rows) > 1


def _coverage(predicted: SetPredictions, method: str) -> list[dict[str, Any]]:
    """Each class's coverage. The uncalibrated classifier has no sets for each class, so one temperature's stand in."""
    method = BASELINE_METHOD if method == UNCALIBRATED else method
    if method not in predicted.decisions:
        return []
    return [{"method": method, **one} for one in class_coverage(predicted.outputs, predicted.decisions[method])]


def _classes(predicted: SetPredictions, method: str) -> list[dict[str, Any]]:
    if predicted.has_positive and not predicted.outputs.multilabel:
        return []
    return [
        {"method": name, **record}
        for name in dict.fromkeys([UNCALIBRATED, method])
        for record in worst_classes(
            predicted.predictions[name].probabilities, predicted.biases[name], predicted.outputs, predicted.row_units
        )
    ]


def run_comparison(
    reader: Reader,
    calibration: Data,
    tests: Sequence[Data],
    options: Options,
    announce: Callable[[Comparison], None],
    **overrides: Any,
) -> Comparison:
    """Compare methods, for `compare` and for `adats compare`.

    `announce` gets the result before the report is written. `overrides` replace arrays of the calibration set, except
    that `by` is for the rows that are scored first.
    """
    options.check([calibration, options.augmented, options.ood, *tests])
    bins = int(options.bins)
    seed = int(options.seed)

    # Read.
    by = overrides.pop("by", None)
    if by is not None and not tests:
        overrides["by"] = by
    rows = reader.calibration_set(calibration, options.augmented, **overrides)
    costs = _checked_costs(options.costs, rows.schema)
    options = dataclasses.replace(options, costs=costs)
    variants = choose_methods(options.methods, rows)
    target = options.target_accuracy or default_target(rows.clean)
    read = read_tests(reader.knowing(rows.schema), tests, rows, options, variants, by)
    held_out = read.labelled
    cautions = read.cautions
    if reader.names.by is not None and next(iter(held_out.values()), rows.clean).segments is None:
        where = next(iter(held_out), describe(calibration))
        raise InputError(f"{where} has no {reader.names.by!r} for the segments")
    if rows.clean.features is None and options.methods is None:
        cautions.append(_NO_FEATURES)
    if rows.schema.lacks_positive:
        cautions.append(NO_POSITIVE)

    # Fit and predict. Cross-validation alone needs no fit on all the rows.
    prepared = None
    if held_out or read.unlabelled or options.save is not None:
        prepared = prepare(rows, seed, options.store_features)

    @functools.cache
    def fitted_on_all_rows(variant: str) -> Calibrator:
        assert prepared is not None
        return fit_variant(prepared, variant, bins)

    if held_out:
        calibrators = {variant: fitted_on_all_rows(variant) for variant in variants}
        sets = [predict_and_decide(name, calibrators, test, target) for name, test in held_out.items()]
        sets[0] = at_face_value(sets[0], read.given, target)
    else:
        name = Path(describe(calibration)).name
        predicted, calibrators = cross_validate(rows, name, variants, bins, target, seed, options.store_features)
        sets = [predicted]
    baseline = calibrators[BASELINE_METHOD] if prepared is None else fitted_on_all_rows(BASELINE_METHOD)
    cautions += baseline.summary.notes

    # Score. Drawing is Python's work and scoring is mostly the compiler's, so the two run side by side.
    has_pictures = options.report is not None or options.figures is not None
    drawing = in_background(lambda: _report_files().draw(sets, calibrators, options)) if has_pictures else None
    _logger.info("Scoring.")
    runs = {one.name: resampled_runs(one, bins, seed) for one in sets}
    differences = {name: differences_from(BASELINE_METHOD, own) for name, own in runs.items()}
    table = [row for one in sets for row in comparison_rows(one, differences[one.name], bins, target, seed, costs)]

    # Recommend.
    floors = {row["method"]: row["ece_if_calibrated"] for row in table if row["dataset"] == sets[0].name}
    measured = Measured(sets[0], runs[sets[0].name], floors)
    verdict = recommend(differences, changing_methods(calibrators, sets[0]), read.given, measured)
    recommended = verdict.recommended
    sentences = list(verdict.sentences)
    segments = _segments(sets[0], recommended, bins)
    if segments:
        sentences.append(segments_verdict(segments, _features_give_segments(sets[0].outputs)))
    drift = {name: monitor_batch(baseline.state, batch) for name, batch in read.unlabelled.items()}
    for name, found in drift.items():
        sentences.append(f"{name} has no labels, so it was monitored. {found.finding} {found.advice}")
    ood = []
    if read.unknown is not None:
        for_novelty = calibrators[BASELINE_METHOD] if held_out else None
        ood = detection_rows(sets[0], read.unknown, calibrators, for_novelty)
    comparison = Comparison(
        verdict=" ".join(sentences),
        recommended=recommended,
        rows=table,
        cautions=tuple(cautions),
        drift=drift,
        ood=ood,
        segments=segments,
        classes=_classes(sets[0], recommended),
        coverage=_coverage(sets[0], recommended),
    )

    # Write.
    try:
        if options.save is not None:
            fitted_on_all_rows(recommended).save(options.save)
            _logger.info("Wrote %s, for the method %s.", options.save, recommended)
    finally:  # A user's own method may refuse to be saved, which must not cost the results.
        announce(comparison)
        if drawing is not None:
            _logger.info("Drawing the report.")
            config = {
                "calibration": describe(calibration),
                "tests": [*map(describe, tests)],
                "bins": bins,
                "seed": seed,
            }
            _report_files().write(comparison, verdict._replace(sentences=sentences), drawing.result(), options, config)
    return comparison

"""The steps of a comparison: read, fit, predict, score, recommend, and write."""

import functools
import importlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from adats_jax.calibrators import internal
from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.fitting import fit_common
from adats_jax.calibrators.methods import BASELINE_METHOD
from adats_jax.comparison.options import Options
from adats_jax.comparison.reading import read_tests
from adats_jax.comparison.result import Comparison
from adats_jax.evaluation.bootstrap import paired_bootstrap
from adats_jax.evaluation.compare import choose_methods, cross_validate, fit_variant
from adats_jax.evaluation.predictions import at_face_value, changing_methods, default_target, predict_and_decide
from adats_jax.evaluation.results import comparison_rows
from adats_jax.evaluation.unknown_rows import detection_rows
from adats_jax.evaluation.verdict import recommend
from adats_jax.files.loading import Data, Reader
from adats_jax.files.opening import describe
from adats_jax.runtime.prefetch import in_background

_NO_FEATURES = "There are no features, so adats worked from the logits alone. With them it usually gains more."
_logger = logging.getLogger(__name__)


def _writing() -> Any:
    """Matplotlib takes a while to import, and only a report needs it."""
    return importlib.import_module(f"{__package__}.writing")


def run_comparison(
    reader: Reader,
    calibration: Data,
    tests: Sequence[Data],
    options: Options,
    announce: Callable[[Comparison], None],
    **overrides: Any,
) -> Comparison:
    """`announce` gets the result before the report is written. `overrides` replace arrays of the calibration set."""
    options.check([calibration, options.augmented, options.ood, *tests])
    bins, seed = int(options.bins), int(options.seed)
    rows = reader.calibration_set(calibration, options.augmented, **overrides)
    variants, target = choose_methods(options.methods, rows), options.target_accuracy or default_target(rows.clean)
    held_out, unlabelled, given, unknown, cautions = read_tests(
        reader.knowing(rows.schema), tests, rows, options, variants
    )
    if rows.clean.features is None and options.methods is None:
        cautions.append(_NO_FEATURES)
    common = fit_common(rows, seed) if held_out or unlabelled or options.save is not None else None

    @functools.cache
    def fitted_on_all_rows(variant: str) -> Calibrator:
        assert common is not None
        return fit_variant(common, variant, bins)

    if held_out:
        calibrators = {variant: fitted_on_all_rows(variant) for variant in variants}
        sets = [predict_and_decide(name, calibrators, test, target) for name, test in held_out.items()]
        sets[0] = at_face_value(sets[0], given, target)
    else:
        predicted, calibrators = cross_validate(rows, Path(describe(calibration)).name, variants, bins, target, seed)
        sets = [predicted]
    cautions += (calibrators[BASELINE_METHOD] if common is None else fitted_on_all_rows(BASELINE_METHOD)).summary.notes

    # Drawing is Python's work and scoring is mostly the compiler's, so the two run side by side.
    has_pictures = options.report is not None or options.figures is not None
    drawing = in_background(lambda: _writing().draw(sets, calibrators, options)) if has_pictures else None
    _logger.info("Scoring.")
    differences = {one.name: paired_bootstrap([one], BASELINE_METHOD, bins, seed) for one in sets}
    table = [row for one in sets for row in comparison_rows(one, differences[one.name], bins, target, seed)]
    recommended, sentences = recommend(differences, changing_methods(calibrators, sets[0]), given)
    drift = {name: internal.monitor(fitted_on_all_rows(BASELINE_METHOD), batch) for name, batch in unlabelled.items()}
    sentences += [
        f"{name} has no labels, so it was monitored. {one.finding} {one.advice}" for name, one in drift.items()
    ]
    for_novelty = calibrators[BASELINE_METHOD] if held_out else None
    ood = [] if unknown is None else detection_rows(sets[0], unknown, calibrators, for_novelty)
    comparison = Comparison(" ".join(sentences), recommended, table, tuple(cautions), drift, ood)
    try:
        if options.save is not None:
            fitted_on_all_rows(recommended).save(options.save)
            _logger.info("Wrote %s, for the method %s.", options.save, recommended)
    finally:  # A user's own method may refuse to be saved, which must not cost the results.
        announce(comparison)
        if drawing is not None:
            _logger.info("Drawing the report.")
            files = {"calibration": describe(calibration), "tests": [*map(describe, tests)]}
            _writing().write(comparison, sentences, drawing.result(), options, files | {"bins": bins, "seed": seed})
    return comparison

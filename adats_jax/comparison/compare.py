"""Fit each method, score it on rows that it has not seen, and say which to use."""

import dataclasses
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.fitting import fit_sets
from adats_jax.calibrators.methods import AUGMENTED_SUFFIX, BASELINE_METHOD, METHODS, find_method
from adats_jax.calibrators.methods.adaptive.crossfit import FOLDS, assign_folds
from adats_jax.comparison.tables import comparison_rows, comparison_tables
from adats_jax.errors import CalibrationWarning, InputError, check_whole_number, warn
from adats_jax.evaluation.bootstrap import paired_bootstrap, row_scores, shared_rows
from adats_jax.evaluation.predictions import UNCALIBRATED, Evidence, Prediction, predict_all
from adats_jax.evaluation.verdict import decide
from adats_jax.files.atomic import check_output, write_atomically
from adats_jax.files.loading import Data, Reader, describe, make_reader
from adats_jax.files.roles import Names
from adats_jax.limits import IGNORE_LABEL, MAX_BINS, MAX_SEED
from adats_jax.outputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.report.rendering import as_text, wrap

_SLOW_METHOD, _SLOW_METHOD_ROWS = "adats-paper", 10_000
_TARGETS = (0.9, 0.95, 0.99, 0.999)
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. Print it for the tables and the verdict.

    Attributes:
        verdict: the answer, in a few sentences.
        recommended: the method to use, of those that keep the predicted class; `none` to leave things be.
        rows: for each set and method, the scores of `evaluate` and their changes from one temperature.
        cautions: reasons to doubt the result.
    """

    verdict: str
    recommended: str
    rows: list[dict[str, Any]]
    cautions: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = [
            *map(as_text, comparison_tables(self.rows)),
            *map(wrap, self.cautions),
            wrap(f"Verdict: {self.verdict}"),
        ]
        return "\n\n".join(parts)


def _choose_methods(methods: Sequence[str] | None, rows: CalibrationSet, fits: int, cautions: list[str]) -> list[str]:
    if methods is not None:
        chosen = list(dict.fromkeys([BASELINE_METHOD, *([methods] if isinstance(methods, str) else methods)]))
        for name in chosen:
            find_method(name)
        return chosen
    chosen = [name for name, method in METHODS.items() if rows.clean.features is not None or not method.needs_features]
    if rows.clean.features is None:
        cautions.append(
            "There are no features, so adats worked from the logits alone. With them it usually gains more."
        )
    elif len(rows.clean) * fits > _SLOW_METHOD_ROWS:
        chosen.remove(_SLOW_METHOD)
        cautions.append(
            f"{_SLOW_METHOD} was left out, as it takes minutes on so many rows; name it in --methods to add it."
        )
    return chosen


def _fit_each(rows: CalibrationSet, methods: list[str], seed: int) -> dict[str, Calibrator]:
    jobs = {name: (name, CalibrationSet(rows.clean)) for name in methods}
    jobs |= {name + AUGMENTED_SUFFIX: (name, rows) for name in methods if rows.copies and METHODS[name].takes_augmented}
    calibrators = {}
    for label, (name, fitted_on) in jobs.items():
        _logger.info("Fitting %s.", label)
        with warnings.catch_warnings():
            if label != BASELINE_METHOD:  # Warnings are about the rows, so once is enough.
                warnings.simplefilter("ignore", CalibrationWarning)
            (calibrators[label],) = fit_sets([fitted_on], [seed], name)
    return calibrators


def _cross_validate(
    rows: CalibrationSet, name: str, methods: list[str], seed: int
) -> tuple[Evidence, dict[str, Calibrator]]:
    """Every row's out-of-fold predictions, and the last fold's calibrators."""
    if len(rows.clean) < 2 * FOLDS:
        raise InputError(f"cross-validation needs at least {2 * FOLDS} rows, and there are {len(rows.clean)}")
    folds = assign_folds(rows.clean.labels, FOLDS, np.random.default_rng(seed))
    parts = []
    for fold in range(FOLDS):
        _logger.info("Fold %d of %d.", fold + 1, FOLDS)
        calibrators = _fit_each(rows.take(folds != fold), methods, seed)
        parts.append(predict_all(calibrators, rows.clean.take(folds == fold)))
    order = np.argsort(np.argsort(folds, kind="stable"))
    predictions = {
        method: Prediction(
            *(np.concatenate(pieces)[order] for pieces in zip(*(part[method] for part in parts), strict=True))
        )
        for method in parts[0]
    }
    return Evidence(f"{name} under cross-validation", rows.clean, predictions), calibrators


def _test_names(tests: Sequence[Data]) -> list[str]:
    """The shortest names that tell the sets apart."""
    for name_of in (lambda test: Path(describe(test)).name, describe):
        names = [name_of(test) for test in tests]
        if len(set(names)) == len(names) and all(names) and not any(isinstance(test, Mapping) for test in tests):
            return names
    return ["test"] if len(tests) == 1 else [f"test {number}" for number in range(1, len(tests) + 1)]


def _check_test(name: str, test: ClassifierOutputs, clean: ClassifierOutputs, cautions: list[str]) -> None:
    if test.num_classes != clean.num_classes:
        raise InputError(f"{name} has {test.num_classes} classes, but the calibration rows have {clean.num_classes}")
    if clean.features is not None and test.feature_width != clean.feature_width:
        found = "no features" if test.features is None else f"features {test.feature_width} wide"
        raise InputError(f"{name} has {found}, but those of the calibration rows are {clean.feature_width} wide")
    if shared := shared_rows(clean, test):
        cautions.append(
            f"{shared:,} of the {len(test):,} rows of {name} are also calibration rows, so its scores are too good. "
            "Test on other rows, or give one file to cross-validate."
        )
        warn(cautions[-1])


def run_comparison(
    reader: Reader,
    calibration: Data,
    tests: Sequence[Data],
    *,
    methods: Sequence[str] | None,
    augmented: Data | None,
    report: str | os.PathLike[str] | None,
    bins: int,
    seed: int,
    target_accuracy: float | None,
) -> Comparison:
    bins, seed = check_whole_number(bins, "bins", 1, MAX_BINS), check_whole_number(seed, "seed", 0, MAX_SEED)
    if target_accuracy is not None and not 0 < target_accuracy < 1:
        raise InputError(f"the target accuracy is {target_accuracy}, but must be a fraction such as 0.95")
    if report is not None:
        check_output(report, (data for data in (calibration, augmented, *tests) if isinstance(data, str | os.PathLike)))
    rows, cautions = reader.calibration_set(calibration, augmented), list[str]()
    reader = reader.knowing(rows.clean.class_names)
    held_out = dict(zip(_test_names(tests), map(reader.outputs, tests), strict=True))
    for name, test in held_out.items():
        _check_test(name, test, rows.clean, cautions)
    chosen = _choose_methods(methods, rows, 1 if tests else FOLDS - 1, cautions)
    if tests:
        calibrators = _fit_each(rows, chosen, seed)
        sets = [Evidence(name, test, predict_all(calibrators, test)) for name, test in held_out.items()]
    else:
        evidence, calibrators = _cross_validate(rows, Path(describe(calibration)).name, chosen, seed)
        sets = [evidence]
    cautions += calibrators[BASELINE_METHOD].summary.notes

    _logger.info("Scoring.")
    accuracy = sets[0].correct(UNCALIBRATED).mean()
    target = target_accuracy or next((value for value in _TARGETS if 1 - value < (1 - accuracy) / 2), _TARGETS[-1])
    results, scored = {}, []
    for evidence in sets:
        scores = row_scores(evidence, bins)
        results[evidence.name] = paired_bootstrap([scores], BASELINE_METHOD, seed)
        scored += comparison_rows(evidence, scores, results[evidence.name], bins, target, seed)
    recommended, sentences = decide(results, [label for label, one in calibrators.items() if not one.keeps_class])
    if report is not None:
        from adats_jax.report.page import Report, draw_plots, render_page

        _logger.info("Drawing the report.")
        config = {"calibration": describe(calibration), "tests": [*map(describe, tests)], "bins": bins, "seed": seed}
        plots_are_of = f"Unless they say otherwise, the figures are of {sets[0].name}."
        if not tests:
            plots_are_of += (
                " The latents, the lines between classes and the summaries below are of the last fold's fit."
            )
        summaries = {label: str(calibrator.summary) for label, calibrator in calibrators.items()}
        title, plots = f"Calibrating {Path(describe(calibration)).name}", draw_plots(sets, calibrators, bins)
        page = Report(title, sentences, cautions, comparison_tables(scored), plots, plots_are_of, summaries, config)
        write_atomically(report, render_page(page))
        _logger.info("Wrote %s.", report)
    return Comparison(" ".join(sentences), recommended, scored, tuple(cautions))


def compare(
    calibration: Data,
    *tests: Data,
    methods: Sequence[str] | None = None,
    augmented: Data | None = None,
    report: str | os.PathLike[str] | None = None,
    bins: int = 15,
    seed: int = 0,
    target_accuracy: float | None = None,
    class_names: Any = None,
    ignore_label: Any = IGNORE_LABEL,
) -> Comparison:
    """Fit each method, and test whether it beats one temperature.

    Args:
        calibration: a file, or a mapping with `logits` (or `probabilities`), `labels` and perhaps `features`.
        *tests: more of the same, to score on. The first decides the verdict. Without any, it cross-validates.
        methods: the methods to try; by default all that the data allows.
        augmented: outputs on perturbed copies of the calibration rows. Adds the `+augmented` methods.
        report: where to write an HTML page with figures.
        bins: the number of bins in each calibration error.
        seed: for the fits, the folds and the bootstrap.
        target_accuracy: the accuracy that the confidence thresholds aim for; by default, half the errors or fewer.
        class_names: the classes, in column order.
        ignore_label: rows with this label are left out.
    """
    return run_comparison(
        make_reader(Names(), class_names, ignore_label),
        calibration,
        tests,
        methods=methods,
        augmented=augmented,
        report=report,
        bins=bins,
        seed=seed,
        target_accuracy=target_accuracy,
    )

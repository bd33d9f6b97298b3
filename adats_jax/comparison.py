"""`compare`: it reads the files, has `evaluation/` fit and score each method, and writes the report."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from adats_jax.calibrators import internal
from adats_jax.calibrators.calibrator import Calibrator
from adats_jax.calibrators.fitting import fit_common
from adats_jax.calibrators.methods import BASELINE_METHOD
from adats_jax.errors import InputError, check_whole_number, warn
from adats_jax.evaluation.bootstrap import paired_bootstrap
from adats_jax.evaluation.compare import choose_methods, cross_validate, fit_variant
from adats_jax.evaluation.overlap import shared_rows
from adats_jax.evaluation.predictions import SetPredictions, default_target, predict_and_decide
from adats_jax.evaluation.results import comparison_rows
from adats_jax.evaluation.verdict import recommend
from adats_jax.files.atomic import check_output, write_atomically
from adats_jax.files.loading import Data, Reader
from adats_jax.files.opening import describe
from adats_jax.files.roles import Names
from adats_jax.files.source import naming
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.classes import check_class_names
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import DEFAULT_BINS, IGNORE_LABEL, MAX_BINS, MAX_SEED
from adats_jax.monitoring.batch import Batch, BatchSampler
from adats_jax.monitoring.drift import Drift
from adats_jax.report.comparison_tables import comparison_tables, plain_answers
from adats_jax.report.drift import drift_table
from adats_jax.report.rendering import as_text, wrap
from adats_jax.report.table import Table
from adats_jax.runtime.prefetch import in_background

FilePath = str | os.PathLike[str]
_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. Print it for the tables and the verdict.

    Attributes:
        verdict: the answer, in a few sentences.
        recommended: the method to use, of those that keep the predicted class; `none` to leave things be.
        rows: for each set and method, the scores of `evaluate`, their changes from one temperature, and decisions.
        cautions: reasons to doubt the result.
        drift: what `monitor` found in each test set that has no labels.
    """

    verdict: str
    recommended: str
    rows: list[dict[str, Any]]
    cautions: tuple[str, ...] = ()
    drift: dict[str, Drift] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        parts = [*map(as_text, _tables(self)), *map(wrap, self.cautions), wrap(f"Verdict: {self.verdict}")]
        return "\n\n".join(parts)


def _tables(comparison: Comparison) -> list[Table]:
    return comparison_tables(comparison.rows) + (
        [drift_table(list(comparison.drift.items()))] if comparison.drift else []
    )


@dataclasses.dataclass(frozen=True)
class Options:
    """As for `compare`."""

    methods: Sequence[str] | None
    augmented: Data | None
    report: FilePath | None
    save: FilePath | None
    latents: bool
    bins: int
    seed: int
    target_accuracy: float | None

    def check(self, inputs: Sequence[Data | None]) -> None:
        check_whole_number(self.bins, "bins", 1, MAX_BINS)
        check_whole_number(self.seed, "seed", 0, MAX_SEED)
        if self.target_accuracy is not None and not 0 < self.target_accuracy < 1:
            raise InputError(f"the target accuracy is {self.target_accuracy}, but must be a fraction such as 0.95")
        outputs = [Path(path) for path in (self.report, self.save) if path is not None]
        for output in outputs:
            check_output(output, (data for data in inputs if isinstance(data, str | os.PathLike)))
        if len({output.resolve() for output in outputs}) < len(outputs):
            raise InputError("the report and the saved calibrator need different names")


def _test_names(tests: Sequence[Data]) -> list[str]:
    """The shortest names that tell the sets apart."""
    for name_of in (lambda test: Path(describe(test)).name, describe):
        names = [name_of(test) for test in tests]
        if len(set(names)) == len(names) and all(names) and all(isinstance(test, str | os.PathLike) for test in tests):
            return names
    return ["test"] if len(tests) == 1 else [f"test {number}" for number in range(1, len(tests) + 1)]


def _read_tests(
    reader: Reader, tests: Sequence[Data], rows: CalibrationSet, cautions: list[str]
) -> tuple[dict[str, ClassifierOutputs], dict[str, Batch]]:
    labelled, unlabelled = {}, {}
    for name, test in zip(_test_names(tests), tests, strict=True):
        with naming(describe(test)):
            arrays = reader.arrays(test, labelled=rows.schema.multilabel)
            if arrays.get("labels") is None:
                sampler = BatchSampler(rows.clean.num_classes)
                sampler.add(reader.rows(arrays), None, arrays.get("groups"), arrays.get("sample_weight"))
                unlabelled[name] = sampler.batch()
                continue
            labelled[name] = outputs = reader.labelled(arrays)
        if rows.clean.features is not None and outputs.features is None:
            raise InputError(f"{name} has no features, but the calibration rows have {rows.clean.feature_width}")
        if shared := shared_rows(rows.clean, outputs):
            cautions.append(
                f"{shared:,} of the {len(outputs):,} rows of {name} are also calibration rows, so its scores are too "
                "good. Test on other rows, or give one file to cross-validate."
            )
            warn(cautions[-1])
    return labelled, unlabelled


def _draw(sets: list[SetPredictions], calibrators: dict[str, Calibrator], options: Options) -> tuple[list, dict]:
    """The report's figures, and each as a PNG."""
    from adats_jax.report.page import draw_plots

    plots = draw_plots([one.as_single_label() for one in sets], calibrators, options.bins, options.latents)
    return plots, {plot.name: plot.render("png") for plot in plots}


def _page(
    comparison: Comparison,
    sentences: list[str],
    calibrators: dict[str, Calibrator],
    figures: tuple[list, dict],
    config: dict[str, Any],
) -> bytes:
    from adats_jax.report.page import Report, render_page

    (plots, images), first_set = figures, comparison.rows[0]["dataset"]
    plots_are_of = f"Unless they say otherwise, the figures are of {first_set}."
    if first_set.endswith("cross-validation"):
        plots_are_of += " Those that need a fit, and the summaries below, are of the last fold's."
    page = Report(
        title=f"Calibrating {Path(config['calibration']).name}",
        verdict=sentences,
        cautions=comparison.cautions,
        tables=_tables(comparison),
        plots=plots,
        plots_are_of=plots_are_of,
        summaries={name: str(calibrator.summary) for name, calibrator in calibrators.items()},
        config=config,
        answers=plain_answers(comparison.rows, comparison.recommended, sentences[0]),
    )
    return render_page(page, images)


def run_comparison(
    reader: Reader,
    calibration: Data,
    tests: Sequence[Data],
    options: Options,
    announce: Callable[[Comparison], None],
    **overrides: Any,
) -> Comparison:
    """`announce` gets the result before the report is written. `overrides` replace arrays of the calibration set."""
    options.check([calibration, options.augmented, *tests])
    bins, seed, cautions = int(options.bins), int(options.seed), list[str]()
    rows = reader.calibration_set(calibration, options.augmented, **overrides)
    held_out, unlabelled = _read_tests(reader.knowing(rows.schema), tests, rows, cautions)
    variants, target = choose_methods(options.methods, rows), options.target_accuracy or default_target(rows.clean)
    if rows.clean.features is None and options.methods is None:
        cautions.append(
            "There are no features, so adats worked from the logits alone. With them it usually gains more."
        )
    common = fit_common(rows, seed) if held_out or unlabelled or options.save is not None else None

    @functools.cache
    def fitted_on_all_rows(variant: str) -> Calibrator:
        assert common is not None
        return fit_variant(common, variant, bins)

    if held_out:
        calibrators = {variant: fitted_on_all_rows(variant) for variant in variants}
        sets = [predict_and_decide(name, calibrators, test, target) for name, test in held_out.items()]
    else:
        predicted, calibrators = cross_validate(rows, Path(describe(calibration)).name, variants, bins, target, seed)
        sets = [predicted]
    cautions += (calibrators[BASELINE_METHOD] if common is None else fitted_on_all_rows(BASELINE_METHOD)).summary.notes

    # Drawing is Python's work and scoring is mostly the compiler's, so the two run side by side.
    drawing = None if options.report is None else in_background(_draw, sets, calibrators, options)
    _logger.info("Scoring.")
    differences = {one.name: paired_bootstrap([one], BASELINE_METHOD, bins, seed) for one in sets}
    table = [row for one in sets for row in comparison_rows(one, differences[one.name], bins, target, seed)]
    recommended, sentences = recommend(differences, [name for name, one in calibrators.items() if not one.keeps_class])
    drift = {name: internal.monitor(fitted_on_all_rows(BASELINE_METHOD), batch) for name, batch in unlabelled.items()}
    sentences += [
        f"{name} has no labels, so it was monitored. {one.finding} {one.advice}" for name, one in drift.items()
    ]
    comparison = Comparison(" ".join(sentences), recommended, table, tuple(cautions), drift)
    if options.save is not None:
        fitted_on_all_rows(recommended).save(options.save)
        _logger.info("Wrote %s, for the method %s.", options.save, recommended)
    announce(comparison)
    if options.report is not None and drawing is not None:
        _logger.info("Drawing the report.")
        config = {"calibration": describe(calibration), "tests": [*map(describe, tests)], "bins": bins, "seed": seed}
        write_atomically(options.report, _page(comparison, sentences, calibrators, drawing.result(), config))
        _logger.info("Wrote %s.", options.report)
    return comparison


def compare(
    calibration: Data,
    *tests: Data,
    methods: Sequence[str] | None = None,
    augmented: Data | None = None,
    report: FilePath | None = None,
    save: FilePath | None = None,
    latents: bool = False,
    bins: int = DEFAULT_BINS,
    seed: int = 0,
    target_accuracy: float | None = None,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    features: str | Sequence[str] | None = None,
    groups: str | Values | None = None,
    sample_weight: str | Values | None = None,
    multilabel: bool = False,
) -> Comparison:
    """Fit each method, and test whether it beats one temperature, by a paired bootstrap over groups of rows.

    Args:
        calibration: a file, a DataFrame, or a mapping with `logits` (or `probabilities`), `labels` and perhaps
            `features`, `groups` and `sample_weight`.
        *tests: more of the same. The first with labels decides the verdict, and without one it cross-validates.
            Those without labels are monitored.
        methods: the methods to try; by default all that the data allows, except the slow `adats-paper`.
        augmented: outputs on perturbed copies of the calibration rows. Adds the `+augmented` methods.
        report: where to write an HTML page with figures.
        save: where to write the recommended calibrator, fitted on all calibration rows.
        latents: add a t-SNE map to the report, which takes a while.
        bins: the number of bins in each calibration error.
        seed: for the fits, the folds and the bootstrap.
        target_accuracy: the accuracy that the confidence thresholds aim for; by default, half the errors or fewer.
        class_names: the classes, in column order.
        ignore_label: rows with this label are left out.
        features: a table's columns of features, if they lack a usual prefix: a prefix, a pattern or a list.
        groups: as for `fit`: the name of a column of every set, or values for the calibration rows.
        sample_weight: the same, for weights.
        multilabel: as for `fit`.

    Returns:
        The tables and the verdict; print it.

    Examples:
        >>> rows = {"logits": logits, "labels": labels, "features": features}
        >>> compare(rows, methods=["adats"]).recommended
        'adats'
    """
    given = {"groups": groups, "sample_weight": sample_weight}
    named = {role: value for role, value in given.items() if isinstance(value, str)}
    listed = features if features is None or isinstance(features, str) else tuple(features)
    reader = Reader(Names(features=listed, **named), check_class_names(class_names), ignore_label, multilabel)
    arrays = {role: value for role, value in given.items() if value is not None and role not in named}
    options = Options(methods, augmented, report, save, latents, bins, seed, target_accuracy)
    return run_comparison(reader, calibration, tests, options, lambda _: None, **arrays)

"""Fitting: from checked rows to calibrators, with all that every method shares."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adats_jax.calibrators import sanity_checks
from adats_jax.calibrators.best_temperature import best_temperature
from adats_jax.calibrators.calibrator import Calibrator, Shares
from adats_jax.calibrators.cross_fitting import cross_fitted, scaler_results, task_of_rows, with_changes
from adats_jax.calibrators.flags import fit_flags
from adats_jax.calibrators.methods import (
    ADATS_METHOD,
    BASELINE_METHOD,
    DEFAULT_METHOD,
    METHODS,
    check_options,
    find_method,
)
from adats_jax.calibrators.out_of_fold import AllClasses, OutOfFold, one_temperature_results
from adats_jax.calibrators.preprocessing import Preprocessing, find_filler, label_gaps, mask_filler, preprocess
from adats_jax.calibrators.sampling import sample_rows
from adats_jax.calibrators.scaling import LogitMap, OneTemperature
from adats_jax.calibrators.state import State
from adats_jax.calibrators.summary import Summary, SummaryLeaves
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.calibrators.thresholds import fit_label_thresholds, fit_thresholds
from adats_jax.errors import InputError, check_whole_number, warn
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.checks import check_calibration_set
from adats_jax.inputs.independence import dense_codes, independent_units, input_codes
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import IGNORE_LABEL, MAX_FLAGGED_CLASSES, MAX_SEED, MIN_ROWS_IN_A_MEAN
from adats_jax.monitoring.multilabel import LabelReference, fit_label_reference
from adats_jax.monitoring.reference import Reference, fit_reference
from adats_jax.numerics.projection import fit_projection, project
from adats_jax.runtime.compilation import default_settings
from adats_jax.runtime.forking import refuse_if_forked
from adats_jax.runtime.records import float32

_SAMPLE_ROWS = 65_536  # Enough to place a 95% coverage within 0.1 points, and it bounds the size of a calibrator.
_STREAMS = (1, 2, 3)  # They differ from the one that a method gets by seeding its generator with the bare seed.


class CommonFit(NamedTuple):
    """The part of a fit that is the same for every method."""

    task: Task
    preprocessing: Preprocessing
    has_mistakes: bool
    reference: Reference | None
    label_reference: LabelReference | None


def _sample(rows: CalibrationSet, rng: np.random.Generator) -> tuple[CalibrationSet, np.ndarray]:
    """At most `_SAMPLE_ROWS` rows, whose groups are the independent units; and the factors on their weights."""
    units, weights, factors = independent_units(rows.clean), rows.clean.weights, np.ones(len(rows.clean), np.float32)
    if len(units) > _SAMPLE_ROWS:
        chosen, factors = sample_rows(rows.clean.labels, rows.clean.num_classes, _SAMPLE_ROWS, rng)
        chosen, factors = np.sort(chosen), factors[np.argsort(chosen)]
        rows, units = rows.take(chosen), dense_codes(units[chosen])
        weights = rows.clean.row_weights * factors
    return dataclasses.replace(rows, clean=dataclasses.replace(rows.clean, groups=units, weights=weights)), factors


def _count_distinct(sample: ClassifierOutputs) -> int:
    """Rows are distinct if they differ, or if they are equal only by chance."""
    assert sample.groups is not None
    return int(max(input_codes(sample).max(), sample.groups.max())) + 1


def fit_common(rows: CalibrationSet, seed: int, store_features: bool = False) -> CommonFit:
    """Sanity checks, preprocessing, one temperature, the projection of the features, and the reference."""
    refuse_if_forked()
    seed, gaps = check_whole_number(seed, "seed", 0, MAX_SEED), label_gaps(rows.clean)
    sanity_checks.refuse_huge_scores(rows.clean, gaps)  # First, or one such score might be taken for a filler.
    if (filler := None if rows.schema.from_probabilities else find_filler(rows.clean, gaps)) is not None:
        rows = mask_filler(rows, filler)
        gaps = label_gaps(rows.clean)
    impossible = sum(int(np.isinf(one).sum()) for one in (gaps, *map(label_gaps, rows.copies)))
    preprocessing, rows = preprocess(rows, impossible > 0)
    sample_rng, projection_rng, reference_rng = (np.random.default_rng([seed, stream]) for stream in _STREAMS)
    as_given, factors = _sample(rows, sample_rng)
    rows, sample = (one.map(ClassifierOutputs.with_unknown_cells_masked) for one in (rows, as_given))
    has_mistakes = bool(gaps.any())
    notes = sanity_checks.label_notes(rows, impossible, has_mistakes, filler)
    notes += [] if rows.schema.from_probabilities else sanity_checks.outlier_notes(rows.clean, gaps)
    for note in notes:
        warn(note)
    temperature = best_temperature(rows.clean) if has_mistakes else float32(np.ones(gaps.shape[1:]))

    clean, projection, projected, reference, of_labels = sample.clean, None, None, None, None
    baseline = one_temperature_results(clean, temperature)
    rows_in_a_mean = 1 if store_features else MIN_ROWS_IN_A_MEAN
    if clean.features is not None and _count_distinct(clean) >= rows_in_a_mean:
        projection = fit_projection(clean.features, projection_rng)
        projected = project(projection, clean.features)
    if not clean.multilabel:
        # One binary logit z comes as [0, z], whose largest entry is 0 however sure of class 0 the row is.
        is_one_logit = clean.num_classes == 2 and not np.ptp(clean.logits, axis=0).all()
        reference = fit_reference(
            clean,
            temperature,
            baseline.log_odds,
            projection,
            projected,
            reference_rng,
            has_raw_logits=preprocessing.floor is None and not is_one_logit,
            rows_in_a_mean=rows_in_a_mean,
        )
    elif clean.num_classes <= MAX_FLAGGED_CLASSES:
        of_labels = fit_label_reference(
            as_given.clean, temperature, projection, projected, reference_rng, rows_in_a_mean
        )
    notes += sanity_checks.independence_notes(clean)
    summary = Summary("", len(rows.clean), float(np.median(temperature)), notes=tuple(notes))
    task = Task(rows, seed, summary, temperature, sample, factors, baseline, projection, projected, rows_in_a_mean)
    return CommonFit(task, dataclasses.replace(preprocessing, filler=filler), has_mistakes, reference, of_labels)


def _results_to_decide_by(task: Task, fitted: Fitted) -> tuple[OutOfFold, np.ndarray, bool]:
    """Out-of-fold results; the temperature behind them, if one is; and whether they are the method's own."""
    scaler = fitted.scaler
    if fitted.held_out is not None or not isinstance(scaler, OneTemperature):
        return fitted.held_out or task.baseline, task.temperature, fitted.held_out is not None
    if np.array_equal(scaler.temperature, task.temperature):
        return task.baseline, task.temperature, True
    return (
        one_temperature_results(task.sample.clean, np.asarray(scaler.temperature)),
        np.asarray(scaler.temperature),
        True,
    )


def _bias_note(fitted: Fitted, finding: str, are_own: bool) -> str:
    subject = fitted.summary.method if are_own and not isinstance(fitted.scaler, OneTemperature) else "One temperature"
    return (
        f"{subject} leaves the probabilities biased: it {finding}. Keeping the predicted class cannot mend that; "
        f"the default method, {DEFAULT_METHOD}, can."
    )


def _as_calibrator(common: CommonFit, fitted: Fitted, method: str, warns_of_bias: bool = False) -> Calibrator:
    """Add the thresholds of sets, `accept` and `flag` to what the `method` fitted, and a note if it is biased."""
    task, (scaler, summary, _), clean = common.task, fitted, common.task.sample.clean
    results, temperature, are_own = _results_to_decide_by(task, fitted)
    every_class, thresholds, flags = AllClasses.of(results, clean, temperature), None, None
    if clean.num_classes <= MAX_FLAGGED_CLASSES:
        may_have_steps = are_own and isinstance(scaler, LogitMap) and not scaler.uses_features
        final = scaler_results(scaler, clean.take(every_class.rows)).probabilities if may_have_steps else None
        flags = fit_flags(every_class, input_codes(clean)[every_class.rows], task.rows_in_a_mean, final)
    if not clean.multilabel:
        has_ties = common.preprocessing.floor is not None and clean.num_classes > 2
        thresholds = fit_thresholds(results, clean, None if are_own else temperature, task.rows_in_a_mean, has_ties)
    elif flags is not None:
        thresholds = fit_label_thresholds(every_class, task.rows_in_a_mean)
    must_keep_class = scaler.keeps_class and method != DEFAULT_METHOD
    if must_keep_class and common.has_mistakes and (bias := every_class.bias(clean.positive)).worst is not None:
        note = _bias_note(fitted, bias.finding(clean.class_names), are_own)
        summary = dataclasses.replace(summary, notes=(*summary.notes, note))
        if warns_of_bias:
            warn(note)
    parts: Any = {"reference": common.reference, "label_reference": common.label_reference}
    state = State(
        scaler,
        SummaryLeaves.of(summary),
        task.rows.schema,
        common.preprocessing,
        thresholds=thresholds,
        flags=flags,
        **parts,
    )
    return Calibrator(state.on_device())


def _check_method(method: str, sets: Sequence[CalibrationSet]) -> None:
    entry = find_method(method)
    if entry.needs_features and any(rows.clean.features is None for rows in sets):
        raise InputError(f"{method} needs features; {DEFAULT_METHOD} can work from the logits alone")
    if not entry.takes_multilabel and any(rows.schema.multilabel for rows in sets):
        able = ", ".join(name for name, other in METHODS.items() if other.takes_multilabel)
        raise InputError(f"{method} takes one label a row; for multilabel=True the methods are {able}")


def _task_for(common: CommonFit, method: str, augmented: bool) -> Task:
    task = common.task.named(method)
    if augmented:
        return task
    return dataclasses.replace(task, rows=task.rows.without_copies(), sample=task.sample.without_copies())


def _with_held_out(task: Task, fitted: Fitted, method: str, options: dict[str, Any]) -> Fitted:
    """A method that gave no out-of-fold results is fitted again for each fold, unless it is slow."""
    if fitted.held_out is not None or isinstance(fitted.scaler, OneTemperature) or task.rows.schema.multilabel:
        return fitted
    entry = find_method(method)
    if entry.is_slow:
        keeps = fitted.scaler.keeps_class
        return fitted if keeps else with_changes(task, fitted, scaler_results(fitted.scaler, task.sample.clean))
    return cross_fitted(task, fitted, lambda rows: entry.load()([task_of_rows(task, rows)], **options)[0].scaler)


def fit_method(
    commons: Sequence[CommonFit], method: str, augmented: bool = True, warns_of_bias: bool = False, **options: Any
) -> list[Calibrator]:
    """A calibrator for each of `commons`. The method gets all their tasks at once, so that it may `vmap` over them."""
    _check_method(method, [common.task.rows for common in commons])
    tasks = [_task_for(common, method, augmented) for common in commons]
    with_mistakes = [task for task, common in zip(tasks, commons, strict=True) if common.has_mistakes]
    with default_settings():
        options = check_options(method, options)
        learnt = iter(find_method(method).load()(with_mistakes, **options))
        return [
            _as_calibrator(
                common,
                _with_held_out(task, next(learnt), method, options) if common.has_mistakes else task.one_temperature(),
                method,
                warns_of_bias,
            )
            for task, common in zip(tasks, commons, strict=True)
        ]


def identity_calibrator(common: CommonFit) -> Calibrator:
    """The calibrator that leaves the classifier as it is."""
    task = _task_for(common, BASELINE_METHOD, False)
    scaler = OneTemperature(np.ones_like(task.temperature))
    return _as_calibrator(common, task.fitted(scaler, "It is set to a temperature of 1."), BASELINE_METHOD)


def fit_sets(
    sets: Sequence[CalibrationSet], seeds: Sequence[int], method: str, store_features: bool = False, **options: Any
) -> list[Calibrator]:
    """One calibrator for each set and seed."""
    check_options(method, options)
    _check_method(method, sets)
    if not find_method(method).takes_augmented and any(rows.copies for rows in sets):
        able = " and ".join(name for name, other in METHODS.items() if other.takes_augmented)
        warn(f"{method} ignores augmented rows; {able} use them")
        sets = [rows.without_copies() for rows in sets]
    commons = [fit_common(rows, seed, store_features) for rows, seed in zip(sets, seeds, strict=True)]
    return fit_method(commons, method, warns_of_bias=method == ADATS_METHOD, **options)


def fit(
    logits: Values | None = None,
    labels: Values | None = None,
    features: Values | None = None,
    *,
    method: str = DEFAULT_METHOD,
    seed: int = 0,
    probabilities: Values | None = None,
    augmented_logits: Values | None = None,
    augmented_probabilities: Values | None = None,
    augmented_features: Values | None = None,
    class_names: Values | None = None,
    ignore_label: int | str | None = IGNORE_LABEL,
    groups: Values | None = None,
    sample_weight: Values | None = None,
    class_shares: Shares = None,
    multilabel: bool = False,
    class_axis: int | None = None,
    positive: int | str | None = None,
    store_features: bool = False,
    **options: float | Sequence[int],
) -> Calibrator:
    """Fit a calibrator on rows that the classifier was not trained on.

    Calibrated probabilities are softmax(logits / T), with one T for all rows or one for each. By default, where that
    would do clearly worse, a correction is added to the logits instead, and the predicted class may change.

    Keep the rows in the order in which they came. The fit then learns what lasts from one stretch of them to another.

    Args:
        logits: `(..., classes)`, or one column for a binary task. A DataFrame's columns name the classes.
        labels: class indices, one-hot rows, or names when the classes have names.
        features: `(..., width)`, usually the input of the classifier's last layer. A DataFrame may have categories
            and missing values; later rows are matched to its columns by name.
        method: `auto`, which is `adats` if keeping the predicted class costs under 0.2% of NLL, and otherwise
            `adats-fused`; either of those; `adats-paper`, `temperature` or `temperature-ece`; a baseline, `vector`,
            `dirichlet`, `isotonic`, `ets` or `pts`; or your own, as from `register_method`.
        seed: the same rows and seed give the same calibrator.
        probabilities: in place of `logits`. Zeros get a learnt floor.
        augmented_logits: the logits of perturbed copies of the same rows, with an optional first axis of copies.
        augmented_probabilities: in place of `augmented_logits`.
        augmented_features: the features of those copies.
        class_names: the classes, in column order.
        ignore_label: rows with this label are left out.
        groups: an id for each row, shared by rows that are not independent, such as one patient's. By default,
            the rows under one index of a leading axis. Rows that were copied, label and all, are taken
            as one group; docs/methods.md has the rule.
        sample_weight: how much each row counts. Only the ratios matter.
        class_shares: each class's share in deployment, if these rows were resampled by class. They are weighted
            to match.
        multilabel: each column is a yes or no of its own, and `labels` is a matrix of 0 and 1, with `ignore_label`
            in any cell that is not known.
        class_axis: the axis of the classes, if it is not the last: 1 for `(batch, classes, height, width)`. Features
            have their width there, and labels may have an axis of length 1 there.
        positive: the class that `flag` looks for, as its label. Of two classes it is by default 1, True or yes where
            they are such, and otherwise the rarer.
        store_features: True lets the calibrator hold single calibration rows with their labels, which anyone who
            gets its file can read. That gains a few percent of NLL. By default it holds only means of five or more.
        **options: `epochs`, `learning_rate`, `batch_size`, `latent`, `hidden`, `head_hidden`, `elbo_weight` and
            `rescale` for `adats-paper`; `bins` for `temperature-ece`.

    Returns:
        The calibrator. Print its `summary` for what the fit found.

    Raises:
        InputError: a `ValueError` that names what is wrong with the input.

    References:
        Joy et al., Sample-dependent Adaptive Temperature Scaling for Improved Calibration.

    Examples:
        >>> import adats_jax as adats
        >>> calibrator = adats.fit([[4.0, 0.0]] * 4, [0, 0, 0, 1], method="temperature")
        >>> calibrator.predict_proba([[4.0, 0.0]]).round(2)
        array([[0.75, 0.25]], dtype=float32)
    """
    rows = check_calibration_set(
        logits,
        labels,
        features,
        probabilities=probabilities,
        augmented_logits=augmented_logits,
        augmented_probabilities=augmented_probabilities,
        augmented_features=augmented_features,
        class_names=class_names,
        ignore_label=ignore_label,
        groups=groups,
        sample_weight=sample_weight,
        multilabel=multilabel,
        class_shares=class_shares,
        class_axis=class_axis,
        positive=positive,
    )
    return fit_sets([rows], [seed], method, store_features, **options)[0]


def fit_seeds(
    logits: Values | None = None,
    labels: Values | None = None,
    features: Values | None = None,
    *,
    seeds: Sequence[int],
    method: str = DEFAULT_METHOD,
    **arguments: Values | None,
) -> list[Calibrator]:
    """`fit` once for each seed. `adats-paper` fits them all under one `vmap`.

    Args:
        logits: as for `fit`.
        labels: as for `fit`.
        features: as for `fit`.
        seeds: one for each calibrator.
        method: as for `fit`.
        **arguments: any other arguments of `fit`.

    Returns:
        The calibrators, in the order of their seeds.

    Examples:
        >>> import adats_jax as adats
        >>> len(adats.fit_seeds([[4.0, 0.0]] * 4, [0, 0, 0, 1], seeds=[0, 1, 2]))
        3
    """
    about_rows = {name: arguments.pop(name) for name in check_calibration_set.__kwdefaults__ or () if name in arguments}
    store_features = bool(arguments.pop("store_features", False))
    check_options(method, arguments)
    rows = check_calibration_set(logits, labels, features, **about_rows)  # type: ignore[arg-type]
    return fit_sets([rows] * len(seeds), seeds, method, store_features, **arguments)

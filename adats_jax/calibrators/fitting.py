"""Fitting: from checked rows to calibrators, with all that every method shares."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from adats_jax.calibrators import doubts
from adats_jax.calibrators.best_temperature import best_temperature
from adats_jax.calibrators.calibrator import Calibrator, as_calibrator
from adats_jax.calibrators.contents import Contents, encode_summary
from adats_jax.calibrators.methods import BASELINE_METHOD, DEFAULT_METHOD, METHODS, check_options, find_method
from adats_jax.calibrators.preparation import Preparation, label_gaps, prepare
from adats_jax.calibrators.scaling import OneTemperature
from adats_jax.calibrators.summary import Summary
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.deployment.decisions import fit_decisions, judge
from adats_jax.deployment.reference import fit_reference
from adats_jax.errors import InputError, check_whole_number, warn
from adats_jax.limits import IGNORE_LABEL, MAX_SEED
from adats_jax.outputs.arrays import Values
from adats_jax.outputs.checks import check_calibration_set
from adats_jax.outputs.groups import independent_groups
from adats_jax.outputs.projection import fit_projection, project
from adats_jax.outputs.record import CalibrationSet
from adats_jax.outputs.softmax import centre, scale
from adats_jax.runtime.forking import refuse_if_forked
from adats_jax.runtime.records import single
from adats_jax.runtime.sharding import chunk_slices

_SAMPLE_ROWS = 65_536


class Start(NamedTuple):
    """What the fits of every method on one set, with one seed, have in common."""

    task: Task
    preparation: Preparation
    has_mistakes: bool
    reference: Any


def start_fit(rows: CalibrationSet, seed: int) -> Start:
    refuse_if_forked()
    seed, notes = check_whole_number(seed, "seed", 0, MAX_SEED), []
    gaps = label_gaps(rows.clean)
    doubts.refuse_huge_scores(rows.clean, gaps)
    impossible = sum(int(np.isinf(one).sum()) for one in (gaps, *map(label_gaps, rows.copies)))
    preparation, rows = prepare(rows, impossible > 0)
    if impossible and not rows.schema.from_probabilities:
        notes.append(f"{impossible:,} labels have a logit of -inf, so -inf is given a floor and masks no class.")
    has_mistakes = bool(gaps.any())
    if not has_mistakes:
        notes.append(
            "Every calibration row is correct, so there are no mistakes to learn from and the temperature stays 1. "
            "Use more rows, and rows that the classifier was not trained on."
        )
    elif not doubts.beats_chance(rows.clean):
        notes.append("The logits predict these labels no better than chance. Do the rows and labels line up?")
    for note in notes:
        warn(note)
    temperature = best_temperature(rows.clean) if has_mistakes else single(np.ones(gaps.shape[1:]))
    # Streams of their own: a method seeds its generator with the bare seed.
    sample_rng, projection_rng, reference_rng = (np.random.default_rng([seed, stream]) for stream in (1, 2, 3))
    sample = rows
    if len(rows.clean) > _SAMPLE_ROWS:
        sample = rows.take(np.sort(sample_rng.choice(len(rows.clean), _SAMPLE_ROWS, replace=False)))
    clean = dataclasses.replace(sample.clean, groups=independent_groups(sample.clean))
    projection = projected = reference = None
    if clean.features is not None:
        projection = fit_projection(clean.features, projection_rng)
        projected = project(projection, clean.features)
    if not clean.multilabel:
        have_size = preparation.floor is None
        reference = fit_reference(clean, temperature, projection, projected, have_size, reference_rng)
    summary = Summary("", len(rows.clean), float(np.median(temperature)), notes=tuple(notes))
    task = Task(rows, seed, summary, temperature, dataclasses.replace(sample, clean=clean), projection, projected)
    return Start(task, preparation, has_mistakes, reference)


def _finish(start: Start, fitted: Fitted) -> Calibrator:
    task, (scaler, summary, held_out), clean = start.task, fitted, start.task.sample.clean
    decisions = stand_in = None
    if not clean.multilabel:
        if held_out is None:  # One temperature is one parameter, so its own rows are as good as held out.
            stand_in = None if isinstance(scaler, OneTemperature) else task.temperature
            temperature = np.asarray(scaler.temperature) if isinstance(scaler, OneTemperature) else task.temperature
            parts = list(chunk_slices(*clean.logits.shape))
            held_out = judge(
                lambda part: scale(centre(clean.logits[part]), temperature), parts, clean.labels, np.arange(len(clean))
            )
        decisions = fit_decisions(held_out, clean, stand_in)
    if scaler.keeps_class and start.has_mistakes:
        summary = dataclasses.replace(summary, notes=(*summary.notes, *doubts.favoured_class(clean, task.temperature)))
    parts_kept = start.preparation, start.reference, decisions
    return as_calibrator(Contents(scaler, encode_summary(summary), task.rows.schema, summary.method, *parts_kept))


def _check_method(method: str, sets: Sequence[CalibrationSet]) -> None:
    entry = find_method(method)
    if entry.needs_features and any(rows.clean.features is None for rows in sets):
        raise InputError(f"{method} needs features; {DEFAULT_METHOD} can work from the logits alone")
    if not entry.takes_multilabel and any(rows.schema.multilabel for rows in sets):
        able = ", ".join(name for name, other in METHODS.items() if other.takes_multilabel)
        raise InputError(f"{method} takes one label a row; for multilabel=True the methods are {able}")


def finish_fits(starts: Sequence[Start], method: str, augmented: bool = True, **options: Any) -> list[Calibrator]:
    """A method may fit all its tasks under one `vmap`."""
    _check_method(method, [start.task.rows for start in starts])
    tasks = []
    for task in (start.task for start in starts):
        if not augmented:
            task = dataclasses.replace(task, rows=task.rows.without_copies(), sample=task.sample.without_copies())
        tasks.append(dataclasses.replace(task, summary=dataclasses.replace(task.summary, method=method)))
    # A user's own JAX settings must not change the result.
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        teaching = [task for task, start in zip(tasks, starts, strict=True) if start.has_mistakes]
        learnt = iter(find_method(method).load()(teaching, **check_options(method, options)))
        return [
            _finish(start, next(learnt) if start.has_mistakes else task.fall_back())
            for task, start in zip(tasks, starts, strict=True)
        ]


def unchanged(start: Start) -> Calibrator:
    """The calibrator that leaves the classifier as it is."""
    task = dataclasses.replace(start.task, summary=dataclasses.replace(start.task.summary, method=BASELINE_METHOD))
    return _finish(
        start, task.fitted(OneTemperature(np.ones_like(task.temperature)), "It is set to a temperature of 1.")
    )


def fit_sets(sets: Sequence[CalibrationSet], seeds: Sequence[int], method: str, **options: Any) -> list[Calibrator]:
    """One calibrator for each set and seed."""
    check_options(method, options)
    _check_method(method, sets)
    if not find_method(method).takes_augmented and any(rows.copies for rows in sets):
        able = " and ".join(name for name, other in METHODS.items() if other.takes_augmented)
        warn(f"{method} ignores augmented rows; {able} use them")
        sets = [rows.without_copies() for rows in sets]
    return finish_fits([start_fit(rows, seed) for rows, seed in zip(sets, seeds, strict=True)], method, **options)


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
    multilabel: bool = False,
    **options: float,
) -> Calibrator:
    """Fit a calibrator on rows that the classifier was not trained on.

    Calibrated probabilities are softmax(logits / T), with one T for all rows or one for each. `adats-fused` also
    adds a correction to the logits.

    Args:
        logits: `(..., classes)`, or one column for a binary task. A DataFrame's columns name the classes.
        labels: class indices, one-hot rows, or names when the classes have names.
        features: `(..., width)`, usually the input of the classifier's last layer. A DataFrame may have categories
            and missing values; later rows are matched to its columns by name.
        method: `adats`, `adats-fused`, `adats-paper`, `temperature` or `temperature-ece`.
        seed: the same rows and seed give the same calibrator.
        probabilities: in place of `logits`. Zeros get a learnt floor.
        augmented_logits: the logits of perturbed copies of the same rows, with an optional first axis of copies.
        augmented_probabilities: in place of `augmented_logits`.
        augmented_features: the features of those copies.
        class_names: the classes, in column order.
        ignore_label: rows with this label are left out.
        groups: an id for each row, shared by rows that are not independent, such as one patient's. By default,
            the rows under one index of a leading axis. Identical rows are always one group.
        sample_weight: how much each row counts. Only the ratios matter.
        multilabel: each column is a yes or no of its own, and `labels` is a matrix of 0 and 1.
        **options: `epochs`, `learning_rate` and `batch_size` for `adats-paper`; `bins` for `temperature-ece`.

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
    )
    return fit_sets([rows], [seed], method, **options)[0]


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
    check_options(method, arguments)
    rows = check_calibration_set(logits, labels, features, **about_rows)  # type: ignore[arg-type]
    return fit_sets([rows] * len(seeds), seeds, method, **arguments)

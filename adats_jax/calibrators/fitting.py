"""`fit`, in four steps. Each finishes before the next begins.

1. Check the rows (`calibration_set.py`), and prepare what every method starts from (`preparing.py`).
2. Fit the method (`methods/`), and get its probabilities out of fold (`cross_validation/`).
3. Turn those into the thresholds of its decisions (`decisions/from_folds.py`).
4. Record the reference that `monitor` compares later rows with (`reference/`).

Read this file from `fit` upwards. `fit_sets` takes step 1 for each seed. `fit_method` takes the other three, and
is where `compare` comes in, since its methods share step 1.
"""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from adats_jax.calibrators.calibration_set import check_calibration_set
from adats_jax.calibrators.calibrator import Calibrator, Shares
from adats_jax.calibrators.cross_validation.cross_fitting import ensure_out_of_fold
from adats_jax.calibrators.decisions.from_folds import fit_decisions
from adats_jax.calibrators.methods import (
    ADATS_METHOD,
    BASELINE_METHOD,
    DEFAULT_METHOD,
    METHODS,
    check_options,
    find_method,
)
from adats_jax.calibrators.preparing import prepare
from adats_jax.calibrators.reference.fitting import head_and_reference
from adats_jax.calibrators.scaling import OneTemperature
from adats_jax.calibrators.state import State
from adats_jax.calibrators.summary import SummaryLeaves
from adats_jax.calibrators.task import Fitted, Task
from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.record import CalibrationSet
from adats_jax.limits import IGNORE_LABEL
from adats_jax.runtime.compilation import default_settings


def _check_method(method: str, sets: Sequence[CalibrationSet]) -> None:
    entry = find_method(method)
    if entry.needs_features and any(rows.clean.features is None for rows in sets):
        raise InputError(f"{method} needs features; {DEFAULT_METHOD} can work from the logits alone")
    if not entry.takes_multilabel and any(rows.schema.multilabel for rows in sets):
        able = ", ".join(name for name, other in METHODS.items() if other.takes_multilabel)
        raise InputError(f"{method} takes one label a row; for multilabel=True the methods are {able}")


def _fit_scalers(prepared: Sequence[Task], method: str, augmented: bool, options: dict[str, Any]) -> list[Fitted]:
    """Step 2. The method gets all the tasks at once, so that it may `vmap` over them."""
    tasks = [one.for_method(method, augmented) for one in prepared]
    with_mistakes = [task for task in tasks if task.has_mistakes]
    fit_tasks = find_method(method).load()
    learnt = iter(fit_tasks(with_mistakes, **options))

    fitted = []
    for task in tasks:
        if task.has_mistakes:
            fitted.append(ensure_out_of_fold(task, next(learnt), method, options))
        else:  # There is nothing to learn from.
            fitted.append(task.one_temperature())
    return fitted


def _finish(task: Task, fitted: Fitted, notes_bias: bool = False) -> Calibrator:
    """Steps 3 and 4: add the thresholds of decisions and the reference for `monitor`, and make the calibrator."""
    decisions = fit_decisions(task, fitted, notes_bias)
    head, reference = head_and_reference(task)

    summary = fitted.summary
    if decisions.bias_note is not None:
        summary = dataclasses.replace(summary, notes=(*summary.notes, decisions.bias_note))
        if summary.method == ADATS_METHOD:  # It is meant for use, and the others that keep the class for comparison.
            warn(decisions.bias_note)
    state = State(
        scaler=fitted.scaler,
        summary=SummaryLeaves.of(summary),
        schema=task.rows.schema,
        preprocessing=task.preprocessing,
        thresholds=decisions.thresholds,
        flags=decisions.flags,
        reference=reference,
        head=head,
    )
    return Calibrator(state.as_stored())


def fit_method(
    prepared: Sequence[Task], method: str, augmented: bool = True, notes_bias: bool = False, **options: Any
) -> list[Calibrator]:
    """Steps 2 to 4, for each of `prepared`.

    If it `notes_bias`, a summary says when a class bias is left. `compare` leaves that to its verdict.
    """
    _check_method(method, [one.rows for one in prepared])
    with default_settings():
        fitted = _fit_scalers(prepared, method, augmented, check_options(method, options))
        return [_finish(one, own, notes_bias) for one, own in zip(prepared, fitted, strict=True)]


def identity_calibrator(prepared: Task) -> Calibrator:
    """The calibrator that leaves the classifier as it is."""
    task = prepared.for_method(BASELINE_METHOD, augmented=False)
    scaler = OneTemperature(np.ones_like(task.temperature))
    return _finish(prepared, task.fitted(scaler, "Its temperature is set to 1, so it changes nothing."))


def fit_sets(
    sets: Sequence[CalibrationSet], seeds: Sequence[int], method: str, store_features: bool = False, **options: Any
) -> list[Calibrator]:
    """One calibrator for each set of checked rows and its seed."""
    check_options(method, options)
    _check_method(method, sets)
    if not find_method(method).takes_augmented and any(rows.augmented for rows in sets):
        warn(f"{method} ignores augmented rows; {DEFAULT_METHOD} and {ADATS_METHOD} use them")
        sets = [rows.without_augmented() for rows in sets]
    prepared = [prepare(rows, seed, store_features) for rows, seed in zip(sets, seeds, strict=True)]
    return fit_method(prepared, method, notes_bias=True, **options)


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
    counts: Values | None = None,
    class_shares: Shares = None,
    multilabel: bool = False,
    class_axis: int | None = None,
    positive: int | str | None = None,
    probability_of: int | str | None = None,
    trust_labels: bool = False,
    store_features: bool = False,
    **options: float | Sequence[int],
) -> Calibrator:
    """Fit a calibrator on rows that the classifier was not trained on.

    By default, calibrated probabilities are softmax(logits / T + correction), so the predicted class may change. The
    methods that keep it give softmax(logits / T), with one T for all rows or one for each.

    Keep the rows in the order in which they came. The fit is cross-validated on consecutive stretches of them, so it
    learns only what carries over from one stretch to another. If you sorted them by a feature, shuffle them.

    Args:
        logits: `(..., classes)`, or one column for a binary task. A DataFrame's columns name the classes.
        labels: class indices, one-hot rows, or names when the classes have names.
        features: `(..., width)`, usually the input of the classifier's last layer. A DataFrame may have categories
            and missing values; later rows are matched to its columns by name.
        method: `auto`; one that keeps the predicted class, `adats`, `adats-paper`, `temperature` or `temperature-ece`;
            a baseline, `vector`, `dirichlet`, `isotonic`, `ets` or `pts`; or your own, as from `register_method`.
        seed: the same rows and seed give the same calibrator.
        probabilities: in place of `logits`. Zeros get a learnt floor.
        augmented_logits: the logits of perturbed copies of the same rows, with an optional first axis of copies.
        augmented_probabilities: in place of `augmented_logits`.
        augmented_features: the features of those copies.
        class_names: the classes, in column order.
        ignore_label: rows with this label are left out.
        groups: an id for each row, shared by rows that are not independent, such as one patient's. By default,
            the rows under one index of a leading axis. Duplicates, label and all, are taken as one group.
        sample_weight: how much each row counts. Only the ratios matter.
        counts: how many equal rows each one stands for, as after a GROUP BY. It is repeated so many times.
        class_shares: each class's share in deployment, if these rows were resampled by class. They are weighted
            to match.
        multilabel: each column is a yes or no of its own, and `labels` is a matrix of 0 and 1, with `ignore_label`
            in any cell that is not known.
        class_axis: the axis of the classes, if it is not the last: 1 for `(batch, classes, height, width)`. Features
            have their width there, and labels may have an axis of length 1 there.
        positive: the class that `flag` looks for, as its label. Of two classes it is by default 1, True or yes where
            they are such, and otherwise one that has under a third of the rows. If neither does, there is none.
        probability_of: the class that a lone column of scores is of. By default it is the one that a Series is named
            after, or else the second. The calibrator reads later lone columns in the same way.
        trust_labels: True skips the check that refuses labels which seem to be in another order than the scores, or to
            be the classifier's own predictions.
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
        counts=counts,
        multilabel=multilabel,
        class_shares=class_shares,
        class_axis=class_axis,
        positive=positive,
        probability_of=probability_of,
        trust_labels=trust_labels,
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
    store_features = bool(arguments.pop("store_features", False))
    # Such as `groups`. The rest are the method's options.
    row_arguments = inspect.signature(fit).parameters.keys() - {"seed", "options"}
    about_rows = {name: arguments.pop(name) for name in row_arguments if name in arguments}
    check_options(method, arguments)
    rows = check_calibration_set(logits, labels, features, **about_rows)
    return fit_sets([rows] * len(seeds), seeds, method, store_features, **arguments)

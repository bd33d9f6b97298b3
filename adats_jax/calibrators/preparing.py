"""Step 1 of a fit, once the rows are checked: all that every method starts from."""

import dataclasses
import functools

import numpy as np

from adats_jax.calibrators import sanity_checks
from adats_jax.calibrators.best_temperature import best_temperature
from adats_jax.calibrators.class_sampling import sample_rows
from adats_jax.calibrators.cross_validation.out_of_fold import one_temperature_results
from adats_jax.calibrators.preprocessing import Preprocessing, preprocess
from adats_jax.calibrators.preprocessing.fillers import find_filler, label_gaps, mask_filler
from adats_jax.calibrators.privacy.owners import Owners, likely_owners, stated_owners
from adats_jax.calibrators.reference import AnyReference
from adats_jax.calibrators.reference.multilabel import fit_label_reference
from adats_jax.calibrators.reference.period_fitting import fit_periods
from adats_jax.calibrators.reference.reference import fit_reference
from adats_jax.calibrators.serving.linear_head import LinearHead, fit_linear_head, unchecked
from adats_jax.calibrators.summary import Summary
from adats_jax.calibrators.task import Task
from adats_jax.errors import check_whole_number, warn
from adats_jax.inputs.dependence.independence import dense_codes, independent_units
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import MAX_FLAGGED_CLASSES, MAX_SEED, MIN_ROWS_IN_A_MEAN
from adats_jax.numerics.projection import fit_projection, project
from adats_jax.runtime.records import float32

_SAMPLE_ROWS = 65_536  # Enough to place a 95% coverage within 0.1 points, and it bounds the size of a calibrator.
# Streams of random numbers. They differ from the one that a method gets by seeding its generator with the bare seed.
_SAMPLE_STREAM = 1
_PROJECTION_STREAM = 2
_REFERENCE_STREAM = 3
_HEAD_STREAM = 4
_WIDEST_ARRAY = 256  # Of unnamed columns that `monitor` names. Few tables are wider, and most embeddings are.
_TOO_FEW_UNITS = (
    f"There are under {MIN_ROWS_IN_A_MEAN} groups or distinct rows, so a mean of their features would show them, and "
    "none is kept. To allow it, give store_features=True."
)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """The part of a fit that is the same for every method, so that `compare` works it out once."""

    task: Task
    preprocessing: Preprocessing
    has_mistakes: bool
    unmasked_sample: ClassifierOutputs  # The task's sample, with the scores of cells whose label is not known.
    will_monitor: bool = True  # The fits of a cross-validation never do, so they need not learn ordinary periods.

    @functools.cached_property
    def head(self) -> LinearHead | None:
        """The check that a later row's features belong with its logits."""
        task = self.task
        if task.projection is None:
            return None
        encoding = self.preprocessing.encoding
        if encoding is not None and not encoding.keeps_every_value:  # The classifier saw what the calibrator does not.
            return unchecked(task.sample.clean, task.temperature)
        clean = dataclasses.replace(task.sample.clean, logits=task.uncalibrated.logits)
        copies = task.sample.copies if self.preprocessing.floor is None else ()  # A floor is not linear.
        rng = np.random.default_rng([task.seed, _HEAD_STREAM])
        return fit_linear_head(clean, copies, task.temperature, not task.is_table, rng)

    @functools.cached_property
    def reference(self) -> AnyReference | None:
        """Step 4 of a fit: what `monitor` will compare later rows with."""
        task = self.task
        rows = self.unmasked_sample
        if rows.multilabel and rows.num_classes > MAX_FLAGGED_CLASSES:
            return None
        rng = np.random.default_rng([task.seed, _REFERENCE_STREAM])
        reference = self._reference_of_all_rows(rng)
        if not self.will_monitor:
            return reference
        # A plain array of many similar columns may still be a table. What no linear head reads is taken for one.
        may_be_table = self.head is not None and not self.head.is_linear and len(self.head.weights) <= _WIDEST_ARRAY
        periods = fit_periods(
            reference,
            rows,
            task.projected,
            task.owners,
            rng,
            calibration_rows=task.rows.clean.rows_before_sampling,
            is_table=task.is_table or may_be_table,
        )
        return dataclasses.replace(reference, periods=periods)

    def _reference_of_all_rows(self, rng: np.random.Generator) -> AnyReference:
        task = self.task
        clean = task.sample.clean
        if clean.multilabel:
            return fit_label_reference(
                self.unmasked_sample, task.temperature, task.projection, task.projected, rng, task.owners
            )
        # One binary logit z comes as [0, z], whose largest entry is 0 however sure of class 0 the row is.
        is_one_logit = clean.num_classes == 2 and not np.ptp(clean.logits, axis=0).all()
        return fit_reference(
            clean,
            task.temperature,
            task.baseline.log_odds,
            task.projection,
            task.projected,
            rng,
            has_raw_logits=self.preprocessing.floor is None and not is_one_logit,
            owners=task.owners,
        )

    def task_for(self, method: str, augmented: bool) -> Task:
        """The task as one method gets it: with the augmented copies of the rows, or without."""
        task = self.task.named(method)
        if augmented:
            return task
        return dataclasses.replace(task, rows=task.rows.without_copies(), sample=task.sample.without_copies())


def _sample(rows: CalibrationSet, rng: np.random.Generator) -> tuple[CalibrationSet, np.ndarray | slice, np.ndarray]:
    """At most `_SAMPLE_ROWS` rows; which they are; and the factors on their weights that sampling made.

    The groups of the result are its independent units.
    """
    units = independent_units(rows.clean)
    weights = rows.clean.weights
    factors = np.ones(len(rows.clean), np.float32)
    chosen: np.ndarray | slice = slice(None)
    if len(units) > _SAMPLE_ROWS:
        whole = rows.clean
        drawn, factors = sample_rows(whole.labels, whole.num_classes, _SAMPLE_ROWS, rng, whole.sampling_weights)
        in_file_order = np.argsort(drawn)
        chosen = drawn[in_file_order]
        factors = factors[in_file_order]
        rows = rows.take(chosen)
        units = dense_codes(units[chosen])
        weights = rows.clean.row_weights * factors
    if (earlier := rows.clean.sampling_weights) is not None:  # The rows' own weights hold these already.
        factors = factors * float32(earlier / earlier.max())
    clean = dataclasses.replace(rows.clean, groups=units, weights=weights)
    return dataclasses.replace(rows, clean=clean), chosen, factors


def _owners(sample: ClassifierOutputs, has_groups: bool, store_features: bool) -> Owners:
    """Whose the rows are, for privacy. The groups of `sample` are its independent units."""
    assert sample.groups is not None
    if store_features:
        return stated_owners(sample.groups, 1)
    if has_groups or sample.features is None:
        return stated_owners(sample.groups, MIN_ROWS_IN_A_MEAN)
    return likely_owners(sample.features, sample.groups, MIN_ROWS_IN_A_MEAN, joins_units=True)


def prepare(rows: CalibrationSet, seed: int, store_features: bool = False) -> Prepared:
    """Clean up checked rows, warn of what looks odd, and fit the temperature and projection that methods share."""
    seed = check_whole_number(seed, "seed", 0, MAX_SEED)

    # Make every score and feature a number that a method can use.
    # A filler is a placeholder, such as -9999, for a class that was ruled out.
    gaps = label_gaps(rows.clean)  # 0 for a row that the classifier has right.
    sanity_checks.refuse_huge_scores(rows.clean, gaps)  # First, or one such score might be taken for a filler.
    filler = None if rows.schema.from_probabilities else find_filler(rows.clean, gaps)
    if filler is not None:
        rows = mask_filler(rows, filler)
        gaps = label_gaps(rows.clean)
    impossible_labels = int(np.isinf(gaps).sum())  # Those that the classifier gave a probability of 0.
    for copy in rows.copies:
        impossible_labels += int(np.isinf(label_gaps(copy)).sum())
    uncalibrated = ClassifierOutputs(rows.clean.logits, rows.clean.labels)
    preprocessing, rows = preprocess(rows, impossible_labels > 0)

    unmasked, chosen, sampling_factors = _sample(rows, np.random.default_rng([seed, _SAMPLE_STREAM]))
    rows = rows.map(ClassifierOutputs.with_unknown_cells_masked)
    sample = unmasked.map(ClassifierOutputs.with_unknown_cells_masked)

    # Say what looks odd.
    has_mistakes = bool(gaps.any())
    notes = sanity_checks.label_notes(rows, impossible_labels, has_mistakes, filler)
    if not rows.schema.from_probabilities:
        notes += sanity_checks.outlier_notes(rows.clean, gaps)
    for note in notes:
        warn(note)
    notes += sanity_checks.independence_notes(sample.clean)
    notes += sanity_checks.reading_notes(rows)

    # Every method starts from one temperature, and from a few components of the features.
    temperature = best_temperature(rows.clean) if has_mistakes else float32(np.ones(gaps.shape[1:]))
    owners = _owners(sample.clean, rows.clean.groups is not None, store_features)
    projection = None
    projected = None
    if sample.clean.features is not None and owners.units.max() + 1 < owners.size:
        notes.append(_TOO_FEW_UNITS)
    elif sample.clean.features is not None:
        projection = fit_projection(sample.clean.features, np.random.default_rng([seed, _PROJECTION_STREAM]))
        projected = project(projection, sample.clean.features)

    task = Task(
        rows=rows,
        seed=seed,
        summary=Summary("", len(rows.clean), float(np.median(temperature)), notes=tuple(notes)),
        temperature=temperature,
        sample=sample,
        sampling_factors=sampling_factors,
        uncalibrated=uncalibrated.take(chosen).with_unknown_cells_masked(),
        baseline=one_temperature_results(sample.clean, temperature),
        projection=projection,
        projected=projected,
        owners=owners,
    )
    return Prepared(task, dataclasses.replace(preprocessing, filler=filler), has_mistakes, unmasked.clean)

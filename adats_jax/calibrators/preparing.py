"""Step 1 of a fit, once the rows are checked: all that every method starts from."""

import dataclasses

import numpy as np

from adats_jax.calibrators import sanity_checks
from adats_jax.calibrators.best_temperature import best_temperature
from adats_jax.calibrators.class_sampling import sample_rows
from adats_jax.calibrators.cross_validation.out_of_fold import one_temperature_results
from adats_jax.calibrators.preprocessing import preprocess
from adats_jax.calibrators.preprocessing.fillers import find_filler, label_gaps, mask_filler
from adats_jax.calibrators.privacy.owners import Owners, likely_owners, stated_owners
from adats_jax.calibrators.summary import Summary
from adats_jax.calibrators.task import Stream, Task
from adats_jax.errors import check_whole_number, warn
from adats_jax.inputs.dependence.independence import dense_codes, independent_units
from adats_jax.inputs.record import CalibrationSet, ClassifierOutputs
from adats_jax.limits import MAX_SEED, MIN_ROWS_IN_A_MEAN
from adats_jax.numerics.projection import fit_projection, project
from adats_jax.runtime.records import float32

_SAMPLE_ROWS = 65_536  # Enough to place a 95% coverage within 0.1 points, and it bounds the size of a calibrator.
_TOO_FEW_UNITS = (
    f"There are under {MIN_ROWS_IN_A_MEAN} groups or distinct rows, so a mean of their features would show them, and "
    "none is kept. To allow it, give store_features=True."
)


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


def prepare(rows: CalibrationSet, seed: int, store_features: bool = False) -> Task:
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
    for copy in rows.augmented:
        impossible_labels += int(np.isinf(label_gaps(copy)).sum())
    uncalibrated = ClassifierOutputs(rows.clean.logits, rows.clean.labels)
    preprocessing, rows = preprocess(rows, impossible_labels > 0)

    unmasked, chosen, sampling_factors = _sample(rows, np.random.default_rng([seed, Stream.SAMPLE]))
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
        projection = fit_projection(sample.clean.features, np.random.default_rng([seed, Stream.PROJECTION]))
        projected = project(projection, sample.clean.features)

    return Task(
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
        preprocessing=dataclasses.replace(preprocessing, filler=filler),
        has_mistakes=has_mistakes,
        unmasked_sample=unmasked.clean,
    )

"""What each `adats` command does."""

import json
import logging
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator, load, predict
from adats_jax.calibrators.fitting import fit_sets
from adats_jax.calibrators.methods import find_method
from adats_jax.errors import InputError
from adats_jax.evaluation.predictions import UNCALIBRATED, predict_all
from adats_jax.evaluation.scores import evaluate as evaluate_probabilities
from adats_jax.evaluation.scores import score_confidences, score_probabilities
from adats_jax.files import writing
from adats_jax.files.atomic import check_output
from adats_jax.files.loading import Reader, make_reader, read_predictions
from adats_jax.files.opening import naming
from adats_jax.files.roles import Names
from adats_jax.outputs.checks import check_calibration_set
from adats_jax.report.rendering import as_text
from adats_jax.report.table import SCORES, Table, score_cell

_SECONDS_BETWEEN_NOTES = 5
_logger = logging.getLogger(__name__)


def _reader(flags: Namespace, calibrator: Calibrator | None = None) -> Reader:
    names = Names(flags.logits, flags.probabilities, flags.labels, flags.features)
    return make_reader(names, flags.class_names, flags.ignore_label).knowing(
        calibrator.class_names if calibrator else None
    )


def fit(flags: Namespace) -> None:
    find_method(flags.method)
    check_output(flags.output, filter(None, [flags.calibration, flags.augmented]))
    rows = _reader(flags).calibration_set(flags.calibration, flags.augmented)
    _logger.info("Fitting %s.", flags.method)
    (calibrator,) = fit_sets([rows], [flags.seed], flags.method)
    calibrator.save(flags.output)
    print(calibrator.summary)
    _logger.info("Wrote %s.", flags.output)


def apply(flags: Namespace) -> None:
    output = Path(flags.output)
    check_output(output, [flags.calibrator, flags.outputs])
    if output.suffix.lower() not in writing.SUFFIXES:
        raise InputError(f"the output {output} must end in {', '.join(writing.SUFFIXES)}")
    calibrator = load(flags.calibrator)
    flags.labels = None
    reader = _reader(flags, calibrator)
    file = reader.open(flags.outputs)
    roles = [file.score_role, *["features"] * calibrator.uses_features]
    file.require(*roles)

    def calibrated() -> Iterator[np.ndarray]:
        done, noted_at = 0, time.monotonic()
        with naming(flags.outputs):
            for arrays in file.chunks(*roles):
                rows = reader.rows(arrays, file, first_row=done)
                yield predict(calibrator, rows).reshape(*rows.leading, calibrator.num_classes)
                done += rows.leading[0]
                if time.monotonic() - noted_at > _SECONDS_BETWEEN_NOTES:
                    noted_at = time.monotonic()
                    _logger.info("%s rows so far.", f"{done:,}")
            if not done:
                raise InputError("there are no rows")
        _logger.info("Calibrated %s rows.", f"{done:,}")

    classes = reader.class_names or file.class_names or tuple(map(str, range(calibrator.num_classes)))
    writing.write_probabilities(output, calibrated(), classes)
    _logger.info("Wrote %s.", output)


def _scores(flags: Namespace) -> dict[str, dict[str, float]]:
    """By method, with the one that was asked for last."""
    calibrator = load(flags.calibrator) if flags.calibrator else None
    reader = _reader(flags, calibrator)
    file = reader.open(flags.outputs)
    if file.is_predictions:
        if calibrator is not None:
            raise InputError(f"{file.path} has only the top class's confidence; a calibrator needs every class's logit")
        return {UNCALIBRATED: score_confidences(*read_predictions(file, flags.ignore_label), flags.bins)}
    with naming(file.path):
        if calibrator is not None and calibrator.uses_features:
            file.require("features")
        arrays = reader.arrays(file.path, features=calibrator is not None and calibrator.uses_features)
        if calibrator is None and "probabilities" in arrays:  # As they are: a softmax could move one across a bin edge.
            return {UNCALIBRATED: evaluate_probabilities(**arrays, bins=flags.bins, ignore_label=flags.ignore_label)}
        outputs = check_calibration_set(**arrays, ignore_label=flags.ignore_label).clean
        predictions = predict_all({} if calibrator is None else {calibrator.method: calibrator}, outputs)
    return {
        name: score_probabilities(one.probabilities, outputs.labels, flags.bins) for name, one in predictions.items()
    }


def evaluate(flags: Namespace) -> None:
    scores = _scores(flags)
    last = list(scores.values())[-1]
    if flags.json:
        print(json.dumps(last))
        return
    shown = [name for name in SCORES if name in last]
    rows = [[SCORES[name].title, *(score_cell(name, [one[name]], "%") for one in scores.values())] for name in shown]
    columns = ["Score", *("uncalibrated" if name == UNCALIBRATED else name for name in scores)]
    print(as_text(Table("scores", f"{flags.outputs}, {flags.bins} bins", "", columns, rows, text_columns=1)))


def compare(flags: Namespace) -> None:
    from adats_jax.comparison.compare import run_comparison

    options = {
        name: getattr(flags, name) for name in ("methods", "augmented", "report", "bins", "seed", "target_accuracy")
    }
    comparison = run_comparison(_reader(flags), flags.calibration, flags.tests, **options)
    summary = {"verdict": comparison.verdict, "recommended": comparison.recommended, "rows": comparison.rows}
    print(json.dumps(summary) if flags.json else comparison)


def export(flags: Namespace) -> None:
    check_output(flags.output, [flags.calibrator])
    calibrator = load(flags.calibrator)
    calibrator.export_onnx(flags.output)
    features = f" and features (batch, {calibrator.feature_width})" * calibrator.uses_features
    _logger.info("Wrote %s. It takes logits (batch, %d)%s.", flags.output, calibrator.num_classes, features)

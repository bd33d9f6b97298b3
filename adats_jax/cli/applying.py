"""What `adats apply` does. It streams, so memory does not grow with the rows."""

import itertools
import logging
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from adats_jax.calibrators import running, watching
from adats_jax.calibrators.calibrator import contents_of, load
from adats_jax.cli.commands import make_reader
from adats_jax.deployment.decisions import as_sets
from adats_jax.errors import InputError
from adats_jax.files import writing
from adats_jax.files.atomic import check_output
from adats_jax.files.source import naming

_logger = logging.getLogger(__name__)


def apply(flags: Namespace) -> None:
    output = Path(flags.output)
    check_output(output, [flags.calibrator, flags.outputs])
    if output.suffix.lower() not in writing.SUFFIXES:
        raise InputError(f"the output {output} must end in {', '.join(writing.SUFFIXES)}")
    decides = flags.coverage is not None or flags.accuracy is not None
    if output.suffix.lower() == ".npy" and (decides or flags.novelty or flags.keep):
        raise InputError("a .npy file holds only the probabilities; for more, write an .npz or a table")
    if flags.per_class and flags.coverage is None:
        raise InputError("--per-class needs --coverage")
    calibrator = load(flags.calibrator)
    contents = contents_of(calibrator)
    in_set = None if flags.coverage is None else watching.set_threshold(contents, flags.coverage, flags.per_class)
    accepted = None if flags.accuracy is None else watching.confidence_threshold(contents, flags.accuracy)
    if flags.novelty:
        watching.require_reference(contents, "novelty")
    reader = make_reader(flags, calibrator, labels=None)
    file = reader.open(flags.outputs)
    file.require(file.score_role, *["features"] * calibrator.uses_features)
    roles = ["features"] * (calibrator.uses_features or (flags.novelty and running.reads_features(contents)))
    stream = reader.stream(file, *roles, keep=flags.keep, aligned=True)

    def chunks(first: tuple) -> Iterator[writing.Chunk]:
        done = 0
        for rows, arrays in itertools.chain([first], stream):
            results = {"probabilities": running.predict(contents, contents.model, rows)}
            deciding = results["probabilities"]
            if decides and contents.deciding_model.scaler is not contents.scaler:
                deciding = running.predict(contents, contents.deciding_model, rows)
            if in_set is not None:
                results["prediction_set"] = as_sets(deciding, in_set)
            if accepted is not None:
                results["accepted"] = deciding.max(axis=-1) >= accepted
            if flags.novelty:
                results["novelty"] = running.novelty(contents, rows)
            yield writing.Chunk(
                {name: one.reshape(*rows.leading, *one.shape[1:]) for name, one in results.items()}, arrays["kept"]
            )
            done += rows.leading[0]
        _logger.info("Calibrated %s rows.", f"{done:,}")

    with naming(file.name):
        first = next(stream)
        classes = first[1]["class_names"] or tuple(map(str, range(calibrator.num_classes)))
        writing.write_results(output, chunks(first), classes)
    _logger.info("Wrote %s.", output)

"""What `adats apply` does. It streams, so memory does not grow with the rows."""

import itertools
import logging
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from adats_jax.calibrators.calibrator import load
from adats_jax.calibrators.serving.inference import make_predictor
from adats_jax.cli.commands import answer_options, make_reader
from adats_jax.errors import InputError
from adats_jax.files import writing
from adats_jax.files.source import naming
from adats_jax.report.rendering import one_line
from adats_jax.runtime.atomic import check_output

_logger = logging.getLogger(__name__)


def apply(flags: Namespace) -> None:
    output = Path(flags.output)
    check_output(output, [flags.calibrator, flags.outputs])
    if output.suffix.lower() not in writing.SUFFIXES:
        raise InputError(f"the output {output} must end in {', '.join(writing.SUFFIXES)}")
    if flags.per_class and flags.coverage is None:
        raise InputError("--per-class needs --coverage")
    calibrator = load(flags.calibrator)
    predictor = make_predictor(calibrator.state, "probabilities", **answer_options(flags))
    if output.suffix.lower() == ".npy" and (len(predictor.wanted) > 1 or flags.keep):
        raise InputError("a .npy file holds only the probabilities; for more, write an .npz or a table")
    reader = make_reader(flags, calibrator, labels=None)
    file = reader.open(flags.outputs)
    file.require(file.score_role)
    if calibrator.uses_features:
        file.require("features")
    roles = ["features"] if predictor.reads_features else []
    stream = reader.stream(file, *roles, keep=flags.keep, aligned=True)

    def chunks(first: tuple) -> Iterator[writing.Chunk]:
        done = 0
        for rows, arrays in itertools.chain([first], stream):
            yield writing.Chunk(predictor(rows), arrays["kept"])
            done += rows.leading[0]
        _logger.info("Calibrated %s rows.", f"{done:,}")

    with naming(file.name):
        first = next(stream)
        _, first_arrays = first
        classes = first_arrays["class_names"] or tuple(map(str, range(calibrator.num_classes)))
        writing.write_results(output, chunks(first), classes)
    _logger.info("Wrote %s.", output)
    if predictor.flagged_class is not None:
        print(one_line(f"The rows that are flagged in {output} are those of class {predictor.flagged_class}."))

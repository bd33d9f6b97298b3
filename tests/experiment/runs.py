"""Small runs of the real pipeline."""

import json

from adats_jax.main import main

BEFORE_THE_REPORT = "--stages=train,extract,calibrate,evaluate"


def flags(**keys):
    """Config flags, with __ standing for the dot."""
    return [f"--config.{key.replace('__', '.')}={value}" for key, value in keys.items()]


SMALL = flags(
    evaluate__adapted=False,
    train__epochs=6,
    data__calibration_rows=200,
    data__test_rows=100,
    calibrate__methods="temperature,temperature-ece",
    calibrate__augmented=False,
    evaluate__corruptions="synthetic_noise",
    evaluate__severities=5,
)


def run(workdir, *arguments, **keys):
    return main(["--config=digits", f"--workdir={workdir}", BEFORE_THE_REPORT, *SMALL, *arguments, *flags(**keys)])


def rows_of(workdir):
    return json.loads((workdir / "results.json").read_text())["rows"]


def written(workdir, pattern):
    return {path: path.stat().st_mtime_ns for path in workdir.glob(pattern) if path.is_file()}

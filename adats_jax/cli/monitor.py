"""What `adats monitor` and `adats adapt` do. They stream each file, and keep a bounded sample of it."""

import dataclasses
import json
import logging
from argparse import Namespace
from typing import Any

from adats_jax.calibrators.calibrator import Calibrator, load
from adats_jax.cli.commands import drift_as_json, make_reader, require_named_columns
from adats_jax.cli.values import parse_class_shares
from adats_jax.drift.adapt import adapt_to_batch
from adats_jax.drift.monitor import monitor_batch
from adats_jax.drift.monitoring.batch import Batch, batch_sampler
from adats_jax.drift.monitoring.result import Drift
from adats_jax.errors import InputError, TooFewRows
from adats_jax.files.opening import describe
from adats_jax.files.source import naming
from adats_jax.inputs.labels import read_labels
from adats_jax.report.drift_page import drift_page, drift_table, judged_files
from adats_jax.report.rendering import as_text, one_line
from adats_jax.runtime.atomic import check_output, write_atomically
from adats_jax.runtime.console import DRIFTED

_logger = logging.getLogger(__name__)


def _read_batch(flags: Namespace, calibrator: Calibrator, path: str, labels: str | None) -> Batch:
    sampler = batch_sampler(calibrator.state, flags.command)
    reader = make_reader(flags, calibrator, labels=labels, missing_label=str(flags.ignore_label))
    file = reader.open(path)
    require_named_columns(flags, file)
    reads_features = sampler.with_features and calibrator.feature_width is not None
    if reads_features and flags.command == "adapt":
        file.require("features")
    roles = ["groups", "sample_weight"]
    if reads_features:
        roles.append("features")
    if labels is not None:
        roles.append("labels")
    with naming(file.name):
        for rows, arrays in reader.stream(file, *roles):
            read = None
            if labels is not None:
                schema = dataclasses.replace(calibrator.state.schema, class_names=arrays["class_names"])
                read = read_labels(arrays["labels"], rows.leading, schema, flags.ignore_label, rows.name)
            sampler.add(rows, read, arrays.get("groups"), arrays.get("sample_weight"))
        return sampler.batch(flags.trust_labels)


def _as_json(name: str, found: Drift | TooFewRows) -> dict[str, Any]:
    if isinstance(found, Drift):
        return drift_as_json(name, found)
    blank = dict.fromkeys(field.name for field in dataclasses.fields(Drift))
    blank["moved_columns"] = None
    return {"file": name, **blank, "rows": found.rows, "advice": str(found), "has_estimate": False}


def monitor(flags: Namespace) -> int:
    if flags.report:
        check_output(flags.report, [flags.calibrator, *flags.outputs])
    calibrator = load(flags.calibrator)
    shares = parse_class_shares(flags.class_shares)
    series: list[tuple[str, Drift | TooFewRows]] = []
    for path in flags.outputs:
        try:
            batch = _read_batch(flags, calibrator, path, flags.labels)
            series.append((describe(path), monitor_batch(calibrator.state, batch, shares)))
        except TooFewRows as error:
            series.append((describe(path), error))
    judged = judged_files(series)
    if not judged:
        _, first_error = series[0]
        raise InputError(str(first_error))
    name, last = judged[-1]
    if flags.json:
        print(json.dumps([_as_json(file, found) for file, found in series]), flush=True)
    elif len(series) == 1:
        print(last, flush=True)
    else:
        print(f"{one_line(name)}: {last}\n\n{as_text(drift_table(series))}", flush=True)
    if flags.report:
        config = {"calibrator": flags.calibrator, "class shares": flags.class_shares or "unknown"}
        write_atomically(flags.report, drift_page(series, {calibrator.method: calibrator.summary.findings}, config))
        _logger.info("Wrote %s.", flags.report)
    has_drifted = any(drift.kind != "none" for _, drift in judged)
    return DRIFTED if flags.fail_on_drift and has_drifted else 0


def adapt(flags: Namespace) -> None:
    check_output(flags.output, [flags.calibrator, flags.outputs])
    calibrator = load(flags.calibrator)
    shares = parse_class_shares(flags.class_shares)
    batch = _read_batch(flags, calibrator, flags.outputs, flags.labels)
    adapted = Calibrator(adapt_to_batch(calibrator.state, batch, shares))
    adapted.save(flags.output)
    print(adapted.summary.adaptation or "Nothing has moved since calibration, so this is the original fit.")
    _logger.info("Wrote %s.", flags.output)

"""What `adats track` does. Each step is one transaction, and streams its file."""

import dataclasses
import itertools
import json
import logging
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adats_jax.calibrators.calibrator import load
from adats_jax.cli.commands import make_reader, require_named_columns
from adats_jax.drift.tracking.labelling import Labels
from adats_jax.drift.tracking.ledger import STORE_FILE, Ledger
from adats_jax.drift.tracking.observing import Observed
from adats_jax.drift.tracking.opening import reopen, start
from adats_jax.drift.tracking.publishing import CURRENT_FILE
from adats_jax.drift.tracking.storage.store import Targets, Timing
from adats_jax.errors import InputError, check_whole_number
from adats_jax.files.loading import Reader
from adats_jax.files.meaning.class_order import with_label_names
from adats_jax.files.numbers import inert
from adats_jax.files.opening import describe
from adats_jax.files.roles import Names
from adats_jax.files.source import Arrays, OutputsFile, naming
from adats_jax.files.writing import write_table
from adats_jax.inputs.arrays import is_text_array
from adats_jax.inputs.ids import IdKind, Ids, check_ids
from adats_jax.inputs.labels import class_indices, numbers_from_text
from adats_jax.inputs.per_row import check_propensity
from adats_jax.inputs.periods import parse_period
from adats_jax.inputs.rows import UncheckedRows
from adats_jax.limits import DEFAULT_COVERAGE, DEFAULT_RECALL, MAX_COUNT
from adats_jax.report.history_page import history_page
from adats_jax.report.history_tables import leading_table, segment_tables
from adats_jax.report.history_verdict import Watched, has_drifted, history_verdict
from adats_jax.report.rendering import as_text, one_line, wrap
from adats_jax.runtime.atomic import check_output, write_atomically
from adats_jax.runtime.console import DRIFTED
from adats_jax.runtime.progress import with_progress

_logger = logging.getLogger(__name__)
_STEP_OF_FLAG = {
    "coverage": "start",
    "recall": "start",
    "period": "rows",
    "by": "rows",
    "groups": "rows",
    "propensity": "outcomes",
    "output": "ask",
}
_PRINTED_PERIODS = 30  # A screenful.


def _check_flags(flags: Namespace) -> None:
    """Check the flags of all steps before any runs, so that a mistake in the last does not leave the job half done."""
    for flag, step in _STEP_OF_FLAG.items():
        if getattr(flags, flag) is not None and getattr(flags, step) is None:
            raise InputError(f"--{flag} needs --{step}")
    if flags.start is not None and flags.switch is not None:
        raise InputError("give --start or --switch, and not both")
    if flags.ask is not None:
        check_whole_number(flags.ask, "--ask", 0, MAX_COUNT)
        if flags.output is None or Path(flags.output).suffix.lower() not in (".csv", ".tsv", ".parquet"):
            raise InputError("--ask needs -o, with a name that ends in .csv, .tsv or .parquet")
    own_files = [Path(flags.folder, STORE_FILE), Path(flags.folder, CURRENT_FILE)]
    inputs = [flags.start, flags.switch, flags.rows, flags.outcomes, *own_files]
    for output in filter(None, [flags.output, flags.report]):
        check_output(output, filter(None, inputs))


def _ids(values: np.ndarray, rows: int, first_row: int, file: OutputsFile, ledger: Ledger | None = None) -> Ids:
    """Check a chunk's ids, and undo the escaping of our CSV files.

    Those put a ' before an id that a spreadsheet would run as a formula. The ' stays if the `ledger` knows the id
    with it.
    """
    ids = check_ids(values, rows, first_row)
    if not file.is_delimited:
        return ids
    unescaped = {text: text[1:] for text in ids.texts if text[0] == "'" and inert(text[1:]) == text}
    known = ledger.labels_of([*unescaped, *unescaped.values()]) if ledger and unescaped else {}
    for text in unescaped.keys() & known.keys():
        without_quote = unescaped.pop(text)
        if without_quote in known:
            raise InputError(f"{text} may be either of the ids {text} and {without_quote} in a CSV file; use Parquet")
    return ids._replace(texts=[unescaped.get(text, text) for text in ids.texts])


def _observed(flags: Namespace, ledger: Ledger) -> Iterator[Observed]:
    is_column = flags.period is not None and parse_period(flags.period) is None
    if is_column and flags.period[:1].isdecimal():
        raise InputError(
            f"--period is {flags.period!r}, but must be a whole number, a date such as 2026-03-01, or a column"
        )
    period_column = flags.period if is_column else None
    reader = make_reader(flags, ledger.frozen.calibrator, labels=None, ids=flags.id, periods=period_column)
    file = reader.open(flags.rows)
    require_named_columns(flags, file)
    if ledger.calibrator().uses_features:
        file.require("features")
    roles = ["ids", "periods", "by", "groups"]
    if ledger.frozen.schema.feature_width is not None:
        roles.append("features")

    def observed(rows: UncheckedRows, arrays: Arrays) -> Observed:
        ids = _ids(arrays["ids"], len(rows), rows.first_row, file)
        period = arrays.get("periods", flags.period)
        return Observed(rows, ids, period, by=arrays.get("by"), groups=arrays.get("groups"))

    return itertools.starmap(observed, reader.stream(file, *roles))


def _record(flags: Namespace, ledger: Ledger) -> int:
    model = ledger.model().number
    observed = _observed(flags, ledger)
    with naming(describe(flags.rows)):
        return ledger.observe(observed, model)


def _are_all_recorded(flags: Namespace, ledger: Ledger) -> bool:
    """Whether every id of --rows is known. A job that has switched may not be able to read the old model's rows."""
    file = Reader(Names(labels=None, ids=flags.id)).open(flags.rows, needs_scores=False)
    with naming(file.name):
        chunks = (_ids(arrays["ids"], len(arrays["ids"]), 0, file) for arrays in file.pieces(file.held("ids")))
        return all(ledger.labels_of(ids.texts).keys() >= set(ids.texts) for ids in chunks)


def _outcomes(flags: Namespace, ledger: Ledger, path: str, propensity: str | None = None) -> Iterator[Labels]:
    reader = make_reader(flags, ledger.frozen.calibrator)
    schema = dataclasses.replace(ledger.frozen.schema, class_names=reader.classes)
    roles = Names(
        labels=flags.labels,
        missing_label=str(flags.ignore_label),
        ids=flags.id,
        propensity=propensity,
        label_names=reader.names.label_names,
        remembered=schema.source_names,
    )
    file = Reader(roles).open(path, needs_scores=False)
    file.require("labels")
    held = file.held("ids", "labels", "propensity")
    file.warn_of_stand_ins(held)
    _logger.info("%s", file.account(held))
    done = 0
    for arrays in with_progress(file.pieces(held), f"Reading {file.name}"):
        labels = with_label_names(arrays["labels"], roles, flags.ignore_label)
        count = len(arrays["ids"])
        labels = numbers_from_text(labels, schema.class_names) if is_text_array(labels) else labels
        read = class_indices(labels, (count,), schema, flags.ignore_label, "the calibrator's scores")
        propensities = check_propensity(arrays.get("propensity"), read.indices >= 0, done)
        yield Labels(_ids(arrays["ids"], count, done, file, ledger), read, propensities)
        done += count


def _unrecorded(ledger: Ledger, chunks: Iterator[Labels]) -> int:
    """How many of these labels are for rows that have none."""
    given: list[str] = []
    for ids, labels, _ in chunks:
        given += ids.take(np.flatnonzero(labels.indices >= 0)).texts
    return sum(label < 0 for label in ledger.labels_of(given).values())


def _open(flags: Namespace) -> Ledger:
    timing = Timing(flags.expire_after, flags.settles_after)
    if flags.start is None:
        return reopen(Path(flags.folder), timing)
    coverage = DEFAULT_COVERAGE if flags.coverage is None else flags.coverage
    recall = DEFAULT_RECALL if flags.recall is None else flags.recall
    return start(load(flags.start), Targets(coverage, recall), timing, Path(flags.folder))


def _take_steps(flags: Namespace, ledger: Ledger) -> Iterator[str]:
    """Run the steps that the flags ask for, and after each yield a sentence on what it did."""
    current = Path(flags.folder, CURRENT_FILE)
    successor = None if flags.switch is None else load(flags.switch)  # A bad file stops the job before any step.
    if flags.start is not None:
        held = f"a coverage of {ledger.targets.coverage} and a recall of {ledger.targets.recall}"
        yield f"Serve {current}. Its sets and flags hold {held}."
    if flags.remove is not None:
        yield f"Removed {ledger.remove(flags.remove):,} rows."
    if flags.rows is not None:
        is_rerun = successor is not None and ledger.is_current(successor) and _are_all_recorded(flags, ledger)
        yield f"Recorded {0 if is_rerun else _record(flags, ledger):,} new rows."
    if flags.outcomes is not None:
        with naming(describe(flags.outcomes)):
            count = ledger.label(_outcomes(flags, ledger, flags.outcomes, flags.propensity), flags.trust_labels)
        yield f"Recorded {count:,} new or corrected labels."
    if successor is not None:
        yield f"Model {ledger.switch(successor)} is the current one. Serve {current} with its classifier."
    if flags.ask is not None:
        with naming(flags.output):
            if Path(flags.output).exists():
                count = _unrecorded(ledger, _outcomes(flags, ledger, flags.output))
                if count:
                    raise InputError(f"it has {count:,} labels that would be lost; pass it as --outcomes first")
        asked = ledger.to_label(flags.ask)
        # A reviewer's table can hold neither bytes nor integers of over 64 bits.
        ids = asked.as_given() if asked.kind == IdKind.NUMBERS else np.array(asked.texts, str)
        ids = ids.astype(str) if ids.dtype == object else ids
        write_table(Path(flags.output), {flags.id: ids, flags.labels or "label": np.full(len(ids), "")})
        yield f"Wrote {len(ids):,} ids to {flags.output}. Fill in their labels, and pass it as --outcomes."


def track(flags: Namespace) -> int:
    _check_flags(flags)
    ledger = _open(flags)
    has_steps = False
    for done in _take_steps(flags, ledger):
        has_steps = True
        if flags.json:
            _logger.info("%s", one_line(done))
        else:
            print(one_line(done), flush=True)
    if has_steps and not (flags.json or flags.report or flags.fail_on_drift):
        return 0
    history = ledger.history()
    watched = Watched(ledger.model().number, *ledger.targets, ledger.timing().settles_after)
    if flags.json:
        print(json.dumps(history, default=str), flush=True)
    else:
        print(*map(wrap, history_verdict(history, watched)), sep="\n", flush=True)
        if history and not has_steps:
            for table in (leading_table(history[-_PRINTED_PERIODS:]), *segment_tables(history)):
                print(f"\n{as_text(table)}", flush=True)
    if flags.report:
        write_atomically(flags.report, history_page(history, ledger.calibrator(), watched, flags.folder))
        _logger.info("Wrote %s.", flags.report)
    return DRIFTED if flags.fail_on_drift and has_drifted(history, watched.model, ledger.last_begun()) else 0

"""What `adats fit`, `evaluate`, `compare`, `export` and `show` do."""

import dataclasses
import json
import logging
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np

from adats_jax.calibrators.calibrator import Calibrator, load
from adats_jax.calibrators.fitting import fit_sets
from adats_jax.calibrators.methods import check_options, find_method
from adats_jax.cli.arguments import method_options
from adats_jax.cli.values import parse_class_shares, parse_costs
from adats_jax.drift.monitoring.result import Drift
from adats_jax.errors import InputError, check_whole_number
from adats_jax.evaluation.breakdown import segment_scores
from adats_jax.evaluation.evaluate import naming_the_positive, score_labelled
from adats_jax.evaluation.predictions import UNCALIBRATED, predict_all
from adats_jax.evaluation.score_table import SCORES, score_confidences, score_probabilities
from adats_jax.files.loading import Reader
from adats_jax.files.meaning.class_order import with_label_names
from adats_jax.files.meaning.one_score import TopClassOnly
from adats_jax.files.meaning.top_class import read_predictions
from adats_jax.files.roles import Names
from adats_jax.files.source import EXTRA_ROLES, OutputsFile, naming
from adats_jax.inputs.arrays import is_text_array
from adats_jax.inputs.meaning.classes import check_class_names
from adats_jax.inputs.meaning.positive import NO_POSITIVE
from adats_jax.inputs.schema import REMEMBERED_ROLES, Schema
from adats_jax.limits import MAX_FLAGGED_CLASSES, MAX_SEED
from adats_jax.names import listing
from adats_jax.report.breakdown_tables import segment_table
from adats_jax.report.rendering import as_text, one_line, wrap
from adats_jax.report.table import Table, score_cell
from adats_jax.runtime.atomic import check_output
from adats_jax.statistics.segments import segments_verdict

_REMEMBERED = {
    "predicted": "Predicted classes were read from",
    "probability_of": "Its one score a row was of the class",
    "label_names": "Labels that are numbers count the classes",
}
_logger = logging.getLogger(__name__)


def make_reader(flags: Namespace, calibrator: Calibrator | None = None, **names: Any) -> Reader:
    """A reader for the columns that the flags name. `names` add to those, or override them."""
    given = vars(flags)
    roles: Any = {role: given.get(role) for role in (*REMEMBERED_ROLES, "groups", "counts", "by")}
    roles["sample_weight"] = given.get("weights")
    roles["label_names"] = check_class_names(flags.label_names)
    roles.update(names)
    reader = Reader(
        names=Names(**roles),
        class_names=check_class_names(flags.class_names),
        ignore_label=flags.ignore_label,
        multilabel=given.get("multilabel", False),
        trust_labels=flags.trust_labels,
    )
    if calibrator is None:
        return reader
    check_class_names(flags.class_names, calibrator.num_classes)
    return reader.knowing(calibrator.state.schema)


def answer_options(flags: Namespace) -> dict[str, Any]:
    names = "novelty", "coverage", "per_class", "accuracy", "precision", "recall", "share", "positive"
    return {name: getattr(flags, name) for name in names} | {"costs": parse_costs(flags.costs)}


def require_named_columns(flags: Namespace, file: OutputsFile) -> None:
    """Raise if the file lacks a column that --groups, --weights or --by names.

    A `Reader` lets the test files of `compare` do without them, so the other commands check for themselves.
    """
    for role, flag, what in (
        ("groups", "groups", "groups"),
        ("sample_weight", "weights", "weights"),
        ("by", "by", "segments"),
    ):
        name = vars(flags).get(flag)
        if name and role not in file.roles:
            raise InputError(f"{file.name} has no {name!r} for the {what}; {file.holds}")


def drift_as_json(name: str, drift: Drift) -> dict[str, Any]:
    shares = None if drift.class_shares is None else drift.class_shares.tolist()
    return {"file": name, **dataclasses.asdict(drift), "class_shares": shares, "moved_columns": drift.moved_columns}


def _sampling_seed(flags: Namespace) -> int | None:
    """None if the fit needs every row.

    Augmented rows match row for row, one count may outweigh all the others, and a user's method may take no weights.
    """
    if flags.augmented or flags.counts or find_method(flags.method).own_fit is not None:
        return None
    return check_whole_number(flags.seed, "seed", 0, MAX_SEED)


def fit(flags: Namespace) -> None:
    options = {name: getattr(flags, name) for name in method_options() if getattr(flags, name) is not None}
    check_options(flags.method, options)
    check_output(flags.output, filter(None, [flags.calibration, flags.augmented]))
    shares = parse_class_shares(flags.class_shares)
    accounts: list[str] = []
    reader = dataclasses.replace(make_reader(flags), tell=accounts.append, sampling_seed=_sampling_seed(flags))
    rows = reader.calibration_set(flags.calibration, flags.augmented, class_shares=shares, positive=flags.positive)
    _logger.info("Fitting %s.", flags.method)
    (calibrator,) = fit_sets([rows], [flags.seed], flags.method, flags.store_features, **options)
    calibrator.save(flags.output)
    print(calibrator.summary, *map(one_line, accounts), sep="\n")
    _logger.info("Wrote %s.", flags.output)


def _label_counts(labels: np.ndarray, ignore_label: Any, multilabel: bool = False) -> dict[str, int]:
    """How many rows, or cells if multi-label, have a label and how many have none. Empty if all have one."""
    ignored = str(ignore_label) if is_text_array(labels) else ignore_label
    missing = np.count_nonzero(labels == ignored)
    if not missing:
        return {}
    unit = "cells" if multilabel else "rows"
    return {unit: int(labels.size - missing), "unlabelled": int(missing)}


def _top_class_scores(
    flags: Namespace, file: OutputsFile, tell: Callable[[str], None]
) -> tuple[dict[str, dict[str, Any]], dict[str, int]]:
    """`_scores` for a file that has only each row's label, predicted class and confidence."""
    how = f"of each row's predicted class in {file.columns('predicted')[0]}"
    tell(file.account(file.held(file.score_role, "labels", "sample_weight"), how))
    arrays = file.read(file.held(file.score_role, "labels", "predicted", "sample_weight"))
    arrays["labels"] = with_label_names(arrays["labels"], file.names, flags.ignore_label)
    scored = score_confidences(*read_predictions(arrays, flags.ignore_label, flags.trust_labels), flags.bins)
    return {UNCALIBRATED: scored}, _label_counts(arrays["labels"], flags.ignore_label)


def _scores(flags: Namespace, tell: Callable[[str], None]) -> tuple[dict[str, dict[str, Any]], dict[str, int]]:
    """The file's scores by method, and its `_label_counts`. The method that was asked for comes last."""
    calibrator = load(flags.calibrator) if flags.calibrator else None
    reader = dataclasses.replace(make_reader(flags, calibrator, missing_label=str(flags.ignore_label)), tell=tell)
    file = reader.open(flags.outputs)
    require_named_columns(flags, file)
    with naming(file.name):
        needs_features = calibrator is not None and calibrator.uses_features
        if needs_features:
            file.require("features")
        roles = [role for role in EXTRA_ROLES if needs_features or role != "features"]
        try:
            arrays = reader.file_arrays(file, roles=roles)
        except TopClassOnly:
            if calibrator or flags.by:
                raise
            return _top_class_scores(flags, file, tell)
        counts = _label_counts(arrays["labels"], flags.ignore_label, reader.multilabel)
        labelled = reader.labelled(arrays, flags.positive)
        if calibrator is None and "probabilities" in arrays:
            # They are scored as given: going through logits and a softmax could move one across a bin edge.
            return {UNCALIBRATED: score_labelled(labelled, flags.bins)}, counts
        outputs = labelled.read()
        predictions = predict_all({} if calibrator is None else {calibrator.method: calibrator}, outputs)
    scores: dict[str, dict[str, Any]] = {}
    for name, prediction in predictions.items():
        scored = score_probabilities(
            prediction.probabilities, outputs.labels, outputs.weights, flags.bins, positive=outputs.positive
        )
        scores[name] = naming_the_positive(scored, labelled.schema)
    if flags.by:
        last, prediction = predictions.popitem()
        scores[last]["segments"] = segment_scores(prediction.probabilities, outputs, flags.bins)
    return scores, counts


def evaluate(flags: Namespace) -> None:
    accounts: list[str] = []
    scores, counts = _scores(flags, _logger.info if flags.json else accounts.append)
    last = list(scores.values())[-1]
    if flags.json:
        print(json.dumps(last | counts))
        return
    segments = last.pop("segments", None)
    positive = last.pop("positive_class", 1)
    rows = []
    for name in last:
        cells = [score_cell(name, [one[name]] if name in one else [], "%") for one in scores.values()]
        rows.append([SCORES[name].title, *cells])
    columns = ["Score", *("uncalibrated" if name == UNCALIBRATED else name for name in scores)]
    guide = ""
    if counts:
        unit = "cells" if "cells" in counts else "rows"
        guide = f"These are of the {counts[unit]:,} {unit} with a label; {counts['unlabelled']:,} have none."
    if "positive_ece" in last and not flags.multilabel:
        has_positive = "observed_to_expected" in last or "average_precision" in last
        about_positive = f"The positive class is {positive}." if has_positive else NO_POSITIVE
        guide = f"{about_positive} {guide}".strip()
    print(as_text(Table("scores", f"{flags.outputs}, {flags.bins} bins", guide, columns, rows, text_columns=1)))
    for account in accounts:
        print(wrap(one_line(account)))
    if segments:
        table = segment_table(segments, columns[-1], in_full=False)
        print(f"\n{as_text(table)}\n\n{wrap(segments_verdict(segments))}")


def compare(flags: Namespace) -> None:
    from adats_jax.comparison import Comparison, Options, run_comparison

    def announce(comparison: Comparison) -> None:
        summary = {
            "verdict": comparison.verdict,
            "recommended": comparison.recommended,
            "rows": comparison.rows,
            "drift": [drift_as_json(name, drift) for name, drift in comparison.drift.items()],
            "ood": comparison.ood,
            "segments": comparison.segments,
            "classes": comparison.classes,
            "coverage": comparison.coverage,
        }
        print(json.dumps(summary) if flags.json else comparison, flush=True)

    given = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Options)}
    given["costs"] = parse_costs(flags.costs)
    options = Options(**given)
    shares = parse_class_shares(flags.class_shares)
    run_comparison(
        make_reader(flags),
        flags.calibration,
        flags.tests,
        options,
        announce,
        class_shares=shares,
        positive=flags.positive,
    )


def export(flags: Namespace) -> None:
    check_output(flags.output, filter(None, [flags.calibrator, flags.classifier]))
    calibrator = load(flags.calibrator)
    taken = {name: getattr(flags, name) for name in ("as_fitted", "classifier", "scores_from", "features_from")}
    calibrator.export_onnx(flags.output, **taken, **answer_options(flags))
    if flags.classifier or flags.as_fitted:
        _logger.info("Wrote %s. It takes the inputs of %s.", flags.output, flags.classifier or "the fit")
        return
    features = "" if calibrator.feature_width is None else f" and features (batch, {calibrator.feature_width})"
    _logger.info("Wrote %s. It takes logits (batch, %d)%s.", flags.output, calibrator.num_classes, features)
    schema = calibrator.state.schema
    if schema.from_probabilities:
        _logger.info("For the logits, give it the logarithms of your probabilities.")
    if schema.from_probabilities or schema.feature_names:
        _logger.info("With --as-fitted it would take what the fit took.")


def _describe_scores(schema: Schema) -> str:
    scores = "probabilities" if schema.from_probabilities else "logits"
    classes = "labels, each a yes or no" if schema.multilabel else "classes"
    text = f"{scores} for {schema.num_classes:,} {classes}"
    if schema.class_names:
        text += f": {listing(schema.class_names)}"
    return text


def _describe_features(schema: Schema, are_needed: bool) -> str:
    if schema.feature_width is None:
        return "none"
    text = f"{schema.feature_width:,}, {'needed' if are_needed else 'optional'}"
    if schema.feature_names:
        text += f": {listing(schema.feature_names)}"
    return text


def show(flags: Namespace) -> None:
    calibrator = load(flags.calibrator)
    schema = calibrator.state.schema
    facts = {"Scores": _describe_scores(schema)}
    if schema.class_axis is not None:
        facts["Class axis"] = str(schema.class_axis)
    if schema.positive is not None or schema.lacks_positive:
        facts["Positive class"] = "none" if schema.lacks_positive else str(calibrator.positive)
    facts["Features"] = _describe_features(schema, calibrator.uses_features)
    for role, source in schema.source_names:
        title = _REMEMBERED.get(role, f"{role.capitalize()} were read from")
        facts[title] = listing([source] if isinstance(source, str) else source)
    for feature, categories in zip(schema.feature_names or (), schema.categories, strict=True):
        if categories is not None:
            facts[f"Categories of {feature}"] = listing(categories)
    facts["Keeps the predicted class"] = "yes" if calibrator.keeps_class else "no"

    lacking = "no: too many classes" if schema.num_classes > MAX_FLAGGED_CLASSES else "no; fit it again"
    monitors = "Monitors and decides" if schema.multilabel else "Monitors, adapts and decides"
    facts[monitors] = "yes" if calibrator.state.reference is not None else lacking
    facts["Flags"] = "yes" if calibrator.state.flags is not None else lacking
    lines = [*calibrator.summary.findings.splitlines(), "", *(f"{name}: {fact}" for name, fact in facts.items())]
    print("\n".join(map(one_line, lines)))

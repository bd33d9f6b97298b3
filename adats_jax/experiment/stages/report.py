"""The report stage: tables in the terminal and in files, figures, and `report.html`."""

import collections
import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
from etils import epath

from adats_jax.calibrators.methods import BASELINE_METHOD
from adats_jax.evaluation.bootstrap import paired_bootstrap
from adats_jax.evaluation.predictions import (
    SetPredictions,
    changing_methods,
    default_target,
    predict_all,
    predict_and_decide,
)
from adats_jax.evaluation.result_rows import comparison_rows
from adats_jax.evaluation.verdict import Measured, Verdict, recommend
from adats_jax.experiment import remote
from adats_jax.experiment.datasets.corruptions import SYNTHETIC
from adats_jax.experiment.plan import Plan, SetSpec, loss_label
from adats_jax.experiment.results import describe_code
from adats_jax.experiment.stages.calibrate import load_calibrators
from adats_jax.experiment.stages.evaluate import FLOOR, Scored
from adats_jax.experiment.tables.differences import differences_by_method, differences_table, runs_by_method
from adats_jax.experiment.tables.paper import experiment_tables, extra_sight
from adats_jax.experiment.tables.published import follows_recipe
from adats_jax.report.comparison_tables import plain_answers
from adats_jax.report.page import Report, draw_plots, lead_plot, render_page
from adats_jax.report.rendering import FORMATS, as_text, wrap
from adats_jax.report.table import Cell, Number, Table
from adats_jax.runtime.progress import with_progress

_MAIN_TABLES = ("networks", "table1_calibration", "differences", "table2_corruption")
_FEW_IMAGES = 200
_logger = logging.getLogger(__name__)


def _model(plan: Plan) -> tuple[str, str, str]:
    """The dataset, the backbone and the loss."""
    return plan.with_role("test")[0].name, plan.members[0].backbone, loss_label(plan.settings)


def _model_name(plan: Plan) -> str:
    dataset, backbone, loss = _model(plan)
    return f"{dataset}, {backbone}, {loss.replace('_', '-')}"


def _of_model(plan: Plan, scored: list[Scored], role: str) -> list[Scored]:
    wanted = (*_model(plan), role, None)
    keys = "trained_on", "backbone", "loss", "role", "ensemble"
    return [one for one in scored if tuple(one.row[key] for key in keys) == wanted]


def _fell_back(plan: Plan) -> bool:
    """Whether synthetic corruptions stood in for published ones that could not be had."""
    is_synthetic = any(spec.corruption in SYNTHETIC for spec in plan.with_role("corrupted"))
    return is_synthetic and plan.settings.corrupted_family != "synthetic"


def _whole_split_errors(plans: list[Plan]) -> list[Table]:
    """A table of the error rates of off-the-shelf weights, if there are any, to check against the published ones.

    Those are of the whole test split, so this takes the calibration and the test rows together.
    """
    body: list[list[Cell]] = []
    for plan in plans:
        if plan.settings.model.weights:
            parts = map(plan.members[0].outputs, plan.with_role("calibration", "test"))
            is_wrong = np.concatenate([one.logits.argmax(axis=1) != one.labels for one in parts])
            dataset, backbone, _ = _model(plan)
            body.append([dataset, backbone, Number(len(is_wrong), 0), Number(100 * is_wrong.mean(), 2)])
    if not body:
        return []
    guide = (
        "On the calibration and the test rows together. If it is not the published error, check config.data.mean, "
        "config.data.std and the order of the classes."
    )
    columns = ["Dataset", "Backbone", "Images", "Error %"]
    return [Table("networks", "The networks", guide, columns, body, text_columns=2)]


def _model_verdict(plan: Plan, scored: list[Scored]) -> Verdict:
    (test,) = plan.with_role("test")
    first = plan.members[0]
    calibrators = load_calibrators(plan, first)
    outputs = first.outputs(test)
    predicted = SetPredictions(test.name, outputs, predict_all(calibrators, outputs))
    on_test = _of_model(plan, scored, "test")
    results = {f"the {test.name} test set": differences_by_method(on_test)}
    corrupted = _of_model(plan, scored, "corrupted")
    if corrupted:
        results["the corrupted sets"] = differences_by_method(corrupted)
    floors = {one.row["method"]: one.row[FLOOR] for one in on_test}
    measured = Measured(predicted, runs_by_method(on_test), floors)
    return recommend(results, changing_methods(calibrators, predicted), measured=measured)


def _verdict(plans: list[Plan], verdicts: Sequence[Verdict]) -> list[str]:
    """The verdict on all models, as paragraphs. The first is the headline."""
    choices = [verdict.recommended for verdict in verdicts]
    reasons = [verdict.sentences for verdict in verdicts]
    if len(plans) == 1:
        return reasons[0]
    counts = ", ".join(f"{method} for {count}" for method, count in collections.Counter(choices).most_common())
    by_model = [f"{_model_name(plan)}. {' '.join(sentences)}" for plan, sentences in zip(plans, reasons, strict=True)]
    return [f"Of {len(plans)} models, use {counts}.", *by_model]


def _replace_files(folder: epath.Path, files: dict[str, bytes]) -> None:
    """Write `files` to `folder`, and remove those of an earlier report, which must not pass for this one's.

    Other files in the folder are left alone.
    """
    index = folder / ".written"
    earlier = index.read_text().split() if remote.exists(index) else []
    for path in remote.children(folder):
        if path.name in earlier and path.name not in files:
            path.unlink()
    remote.write_file(index, "\n".join(files).encode())
    for name, content in files.items():
        remote.write_file(folder / name, content)


def _cautions(plans: list[Plan], test_rows: int, missing: Sequence[str]) -> list[str]:
    cautions = []
    if missing:
        cautions.append(f"Missing from this report: {', '.join(missing)}.")
    calibration_rows = plans[0].calibration_rows
    if min(calibration_rows, test_rows) < _FEW_IMAGES:
        cautions.append(
            f"There are only {calibration_rows} images to calibrate on and {test_rows} to test on, so "
            f"these figures and this verdict are rough. With {_FEW_IMAGES} of each they begin to tell methods apart."
        )
    if any(map(_fell_back, plans)):
        cautions.append("The published corruptions could not be had, so these are our synthetic ones, and not CIFAR-C.")
    return cautions


def _print_summary(tables: list[Table], cautions: list[str], verdict: list[str]) -> None:
    headline, *reasons = verdict
    blocks = [as_text(table) for table in tables if table.name in _MAIN_TABLES]
    blocks += [wrap(paragraph) for paragraph in (*cautions, f"Verdict: {headline}", *reasons)]
    print("\n\n".join(blocks), flush=True)


def _sets_to_plot(plan: Plan) -> list[SetSpec]:
    """The test set and, where there are any, the first extra set and the most severely corrupted one."""
    by_severity = sorted(plan.with_role("corrupted"), key=lambda spec: -(spec.severity or 0))
    return plan.with_role("test") + plan.with_role("extra")[:1] + by_severity[:1]


def write_experiment_report(
    workdir: epath.Path, plans: list[Plan], scored: list[Scored], missing: Sequence[str] = ()
) -> str:
    """Print the main tables and the verdict, write the report's files, and return the recommended method.

    The tables hold every plan. The figures are of the first plan's first seed, and so is the method returned.
    """
    rows = [one.row for one in scored]
    plans = [one for plan in plans for one in plan.by_backbone()]
    recipes = [_model(plan) for plan in plans if follows_recipe(plan.settings, plan.train_rows + plan.calibration_rows)]
    calibration, *others = experiment_tables(rows, recipes)
    tables = [*_whole_split_errors(plans), calibration, differences_table(scored), *others]
    first = plans[0]
    member = first.members[0]
    verdicts = [_model_verdict(plan, scored) for plan in plans]
    verdict = _verdict(plans, verdicts)
    note = extra_sight([row for row in rows if row["role"] == "corrupted"])
    if note:
        verdict.append(note.strip())
    cautions = _cautions(plans, rows[0]["rows"], missing)
    _print_summary(tables, cautions, verdict)

    calibrators = load_calibrators(first, member)
    shown = {spec.name: member.outputs(spec) for spec in _sets_to_plot(first)}
    bins = first.settings.evaluate.bins
    target = default_target(member.outputs(first.with_role("calibration")[0]))
    sets = [predict_and_decide(name, calibrators, outputs, target) for name, outputs in shown.items()]
    differences = paired_bootstrap(sets[0], BASELINE_METHOD, bins, seed=0)
    decided = comparison_rows(sets[0], differences, bins, target, seed=0)
    corrupted = [one.row for one in _of_model(first, scored, "corrupted")]
    plots = draw_plots(sets, calibrators, bins, latents=True, corrupted=corrupted)
    lead = lead_plot(sets[0], verdicts[0].recommended, bins)
    if len(plans) > 1:
        lead = dataclasses.replace(lead, guide=f"Of {_model_name(first)}. {lead.guide}")
    images = {plot.name: plot.render("png") for plot in with_progress([lead, *plots], "Drawing")}
    pngs = {f"{name}.png": image for name, image in images.items()}
    pdfs = {f"{plot.name}.pdf": plot.render("pdf") for plot in (lead, *plots)}
    _replace_files(workdir / "figures", pngs | pdfs)
    written = {table.name + suffix: render(table).encode() for table in tables for suffix, render in FORMATS.items()}
    _replace_files(workdir / "tables", written)

    configs = {_model_name(plan): dataclasses.asdict(plan.settings) for plan in plans}
    subject = _model_name(first) if len(plans) == 1 else f"{len(plans)} models"
    report = Report(
        title=f"Calibration of {subject}",
        verdict=verdict,
        cautions=[*cautions, *calibrators[BASELINE_METHOD].summary.notes],
        tables=tables,
        plots=plots,
        plots_are_of=f"Of {_model_name(first)}, seed {member.seed}. The severity figure is a mean over seeds.",
        summaries={label: calibrator.summary.findings for label, calibrator in calibrators.items()},
        config={"code": describe_code(first.settings)} | (configs if len(plans) > 1 else configs[_model_name(first)]),
        answers=plain_answers(decided, verdicts[0], []) if len(plans) == 1 else {},
        lead=lead,
    )
    remote.write_file(workdir / "report.html", render_page(report, images))
    _logger.info("Wrote %s", workdir / "report.html")
    return verdicts[0].recommended

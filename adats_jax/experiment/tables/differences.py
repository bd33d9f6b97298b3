"""Each method's scores minus those of a single temperature, with a paired interval over rows and seeds."""

from collections.abc import Sequence

from adats_jax.calibrators.methods import BASELINE_METHOD
from adats_jax.evaluation.bootstrap import Differences, Resampled, differences_from, mean_of
from adats_jax.experiment.stages.evaluate import Scored
from adats_jax.experiment.tables.paper import MODEL_COLUMNS, extra_sight, grouped, model_of
from adats_jax.report.table import Cell, Table, change_cell

COLUMNS = ["NLL change %", "ECE change, points"]
GUIDE = (
    f"A change is against the method {BASELINE_METHOD}, so below 0 is better. In brackets is its 95% interval, over "
    "rows and seeds. One that holds 0 says that the two cannot be told apart, and not that they are equal."
)


def _independent_runs(scored: Sequence[Scored]) -> list[Resampled]:
    """Average the scores within each independent run.

    A run is one network, with all its sets and fits. If there is only one network, each fit is a run.
    """
    seed = "seed" if len({one.row["seed"] for one in scored}) > 1 else "fit_seed"
    runs = grouped(scored, lambda one: one.row[seed])
    return [mean_of([one.resampled for one in run]) for run in runs.values()]


def runs_by_method(scored: Sequence[Scored]) -> dict[str, list[Resampled]]:
    return {name: _independent_runs(own) for name, own in grouped(scored, lambda one: one.row["method"]).items()}


def differences_by_method(scored: Sequence[Scored]) -> dict[str, Differences]:
    """Each method's scores minus the baseline's. `scored` are of one model, on one set or one corrupted family."""
    return differences_from(BASELINE_METHOD, runs_by_method(scored))


def difference_cells(method: str, change: Differences) -> list[Cell]:
    return [None, None] if method == BASELINE_METHOD else [change_cell(*change.nll), change_cell(*change.ece)]


def differences_table(scored: Sequence[Scored]) -> Table:
    body: list[list[Cell]] = []
    for model, of_model in grouped(scored, lambda one: model_of(one.row)).items():
        for method, change in differences_by_method(of_model).items():
            if method != BASELINE_METHOD:
                body.append([*model, method, *difference_cells(method, change)])
    guide = GUIDE + extra_sight([one.row for one in scored])
    columns = [*MODEL_COLUMNS, "Method", *COLUMNS]
    return Table("differences", "Against one temperature", guide, columns, body, text_columns=4)

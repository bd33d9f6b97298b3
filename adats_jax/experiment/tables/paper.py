"""The paper's five tables, from the rows of `results.json`."""

import collections
import statistics
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from adats_jax.calibrators.methods import ADAPTED_SUFFIX, AUGMENTED_SUFFIX, BASELINE_METHOD
from adats_jax.experiment.datasets.corruptions import CIFAR_C
from adats_jax.experiment.settings import SEVERITIES
from adats_jax.experiment.stages.evaluate import FLOOR, Row
from adats_jax.experiment.tables.published import PAPER_FIGURES
from adats_jax.report.table import Cell, Table, heading, score_cell

FLOOR_GUIDE = "The ECE floor is what perfectly calibrated probabilities would score on these rows, by chance alone."
_Item = TypeVar("_Item")
_ENSEMBLES = {None: "", "members": ", ensemble of calibrated members", "pooled": ", ensemble calibrated after pooling"}
_CALIBRATION = ("accuracy", "ece", FLOOR, "ada_ece", "classwise_ece", "nll", "brier")
_REJECTION = ("aurra_confidence", "aurra_dempster_shafer", "aurra_entropy")
MODEL_COLUMNS = ["Dataset", "Backbone", "Training"]


def grouped(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _family(row: Row) -> str:
    """The dataset's name. That of a corrupted set is cut before its corruption and severity."""
    return row["dataset"].rsplit("/", 1)[0] if row["role"] == "corrupted" else row["dataset"]


def model_of(row: Row) -> tuple[str, str, str]:
    """A row's cells under `MODEL_COLUMNS`."""
    dataset = _family(row) if row["role"] != "extra" else f"{row['dataset']} (from {row['trained_on']})"
    return dataset, row["backbone"], row["loss"].replace("_", "-") + _ENSEMBLES[row["ensemble"]]


def run_means(score: str, rows: list[Row]) -> list[float]:
    """The mean of a score over the sets, for each pair of a network's seed and a fit's seed."""
    runs = grouped((row for row in rows if score in row), lambda row: (row["seed"], row["fit_seed"]))
    return [statistics.fmean(row[score] for row in sets) for sets in runs.values()]


def mean_cell(score: str, rows: list[Row]) -> Cell:
    return score_cell(score, run_means(score, rows))


def _paper_cell(score: str, rows: list[Row], recipes: Collection[tuple[str, str, str]]) -> Cell:
    """The paper's published figure for these rows, if they were made as the paper's were."""
    row = rows[0]
    dataset = row["dataset"].split("/")[0]
    training = row["loss"]
    if (row["trained_on"], row["backbone"], row["loss"]) not in recipes:
        return None
    if row["role"] == "corrupted" and len({other["dataset"] for other in rows}) < len(CIFAR_C) * len(SEVERITIES):
        return None
    if row["ensemble"] is not None:
        training = "ensemble" if (row["ensemble"], row["loss"]) == ("members", "cross_entropy") else ""
    figure = PAPER_FIGURES.get((dataset, row["backbone"], training, row["method"], score))
    return score_cell(score, [] if figure is None else [figure])


def extra_sight(rows: list[Row]) -> str:
    """Sentences for a table's guide, on the data that augmented and adapted methods saw and the others did not."""
    notes = {
        AUGMENTED_SUFFIX: "also saw perturbed calibration images, of kinds that no evaluation uses",
        ADAPTED_SUFFIX: "saw the whole corrupted set, without its labels, which the paper's methods do not",
    }
    text = ""
    for suffix, note in notes.items():
        if any(suffix in row["method"] for row in rows):
            text += f" Methods marked {suffix} {note}."
    return text


def _score_table(
    name: str,
    title: str,
    guide: str,
    rows: list[Row],
    scores: tuple[str, ...],
    recipes: Collection[tuple[str, str, str]],
) -> Table:
    groups = {
        (*model, method): same
        for model, of_model in grouped(rows, model_of).items()
        for method, same in grouped(of_model, lambda row: row["method"]).items()
    }
    columns: dict[str, list[Cell]] = {}
    for score in scores:
        columns[heading(score)] = [mean_cell(score, same) for same in groups.values()]
        published = [_paper_cell(score, same, recipes) for same in groups.values()]
        if any(published):
            columns[f"Paper's {heading(score)}"] = published
    if any(column.startswith("Paper's") for column in columns):
        guide += " Columns marked Paper's are published by Joy et al., and were not measured here."
    if FLOOR in scores:
        guide += f" {FLOOR_GUIDE}"
    if len({row["fit_seed"] for row in rows if row["ensemble"] is None}) > 1:
        guide += " ± is the standard deviation over seeds."
    guide += extra_sight(rows)
    body: list[list[Cell]] = [[*key, *cells] for key, *cells in zip(groups, *columns.values(), strict=True)]
    return Table(name, title, guide, [*MODEL_COLUMNS, "Method", *columns], body, text_columns=4)


def _breakdown(rows: list[Row], key: str, over: str) -> Table:
    methods = list(dict.fromkeys(row["method"] for row in rows))
    body: list[list[Cell]] = []
    for model, of_model in grouped(rows, model_of).items():
        for value, same in grouped(of_model, lambda row: row[key]).items():
            by_method = grouped(same, lambda row: row["method"])
            accuracy = mean_cell("accuracy", by_method[methods[0]])
            floor = mean_cell(FLOOR, by_method[BASELINE_METHOD])
            errors = (mean_cell("ece", by_method[method]) for method in methods)
            body.append([*model, str(value), accuracy, floor, *errors])
    guide = f"Each method's ECE in percent, as a mean over {over}; lower is better. Accuracy is the classifier's own."
    guide += f" {FLOOR_GUIDE} Here it is that of one temperature's."
    columns = [*MODEL_COLUMNS, key.capitalize(), heading("accuracy"), heading(FLOOR), *methods]
    return Table(f"table2_by_{key}", f"Table 2: ECE by {key}", guide + extra_sight(rows), columns, body, text_columns=4)


def experiment_tables(rows: list[Row], recipes: Collection[tuple[str, str, str]] = ()) -> list[Table]:
    """The paper's tables, without those that have no rows.

    `recipes` names the (dataset, backbone, loss) of the runs that follow the paper's recipe.
    """
    roles = grouped(rows, lambda row: row["role"])
    test = roles["test"]
    corrupted = roles["corrupted"]
    lower = "Lower is better for every score but accuracy."
    shift = f"Each score is the mean of the scores of the separate sets; rows are not pooled. {lower}"
    if any(row["corruption"] not in CIFAR_C for row in corrupted):
        shift += " The synthetic corruptions are generated by adats-jax, and are not CIFAR-C."
    rejection = "The mean accuracy as uncertain rows are rejected; higher is better."
    temperature = "Above 1, the classifier was overconfident; below 1, underconfident."
    single = [row for row in test if row["method"] != "none" and row["ensemble"] != "members"]
    tables = [
        _score_table("table1_calibration", "Table 1: calibration on the test set", lower, test, _CALIBRATION, recipes),
        _score_table(
            "table2_corruption", "Table 2: calibration under corruption", shift, corrupted, _CALIBRATION, recipes
        ),
        _breakdown(corrupted, key="severity", over="corruptions"),
        _breakdown(corrupted, key="corruption", over="severities"),
        _score_table("table3_rejection", "Table 3: rejecting uncertain rows", rejection, test, _REJECTION, recipes),
        _score_table("table4_harder", "Table 4: other test sets", lower, roles["extra"], _CALIBRATION, recipes),
        _score_table(
            "table5_temperature", "Table 5: mean temperature", temperature, single, ("mean_temperature",), recipes
        ),
    ]
    return [table for table in tables if table.rows]

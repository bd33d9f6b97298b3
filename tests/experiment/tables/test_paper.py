import dataclasses
import re

import pytest

from adats_jax.calibrators.methods import AS_PUBLISHED
from adats_jax.experiment.config import load_config, to_settings
from adats_jax.experiment.tables.paper import experiment_tables
from adats_jax.experiment.tables.published import PAPER_FIGURES, follows_recipe
from adats_jax.report.rendering import as_latex, as_text
from tests.classifiers import SHARED, needs_shared

RECIPE = ("cifar100", "resnet50", "cross_entropy")


def result(seed, ece, **changes):
    model = dict(zip(("trained_on", "backbone", "loss"), RECIPE, strict=True))
    row = {"dataset": "cifar100", "method": AS_PUBLISHED, "role": "test", "ensemble": None, "corruption": None}
    return model | row | {"seed": seed, "fit_seed": seed, "ece": ece, "accuracy": 0.5} | changes


def cells(table):
    return dict(zip(table.columns, map(str, table.rows[0]), strict=True))


def test_seeds_give_a_mean_and_deviation_and_the_papers_figure_needs_its_recipe():
    rows = [result(0, 0.01), result(1, 0.03)]
    shown = cells(experiment_tables(rows, [RECIPE])[0])
    assert (shown["ECE %"], shown["Paper's ECE %"]) == ("2.00 ± 1.41", "3.30")
    assert "Paper" not in as_text(experiment_tables(rows)[0])


def test_corruption_is_a_mean_over_sets_and_part_of_cifar_c_is_not_set_beside_the_paper():
    sets = [("fog", 1, 0.1), ("fog", 2, 0.3), ("snow", 1, 0.2), ("snow", 2, 0.6)]
    rows = [
        result(0, ece, role="corrupted", dataset=f"cifar100_corrupted/{kind}_{level}", corruption=kind, severity=level)
        for kind, level, ece in sets
    ]
    rows += [row | {"method": "temperature", "ece_if_calibrated": 0.02} for row in rows]
    overall, by_severity, by_corruption = experiment_tables(rows, [RECIPE])
    assert cells(overall)["ECE %"] == "30.00"
    assert "Paper" not in as_text(overall)
    assert "not pooled" in overall.guide
    assert (cells(by_severity)[AS_PUBLISHED], cells(by_corruption)[AS_PUBLISHED]) == ("15.00", "20.00")
    assert cells(by_severity)["ECE floor %"] == "2.00"


def test_the_papers_figure_is_not_set_beside_a_rescaled_fit():
    assert "Paper" not in as_text(experiment_tables([result(0, 0.01, method="adats-paper")], [RECIPE])[0])


def test_a_latex_caption_leaves_the_number_to_latex():
    assert r"\caption{Calibration on the test set" in as_latex(experiment_tables([result(0, 0.01)])[0])


@pytest.mark.parametrize(("name", "rows"), [("cifar10", 50_000), ("cifar100", 50_000), ("tiny_imagenet", 100_000)])
def test_only_the_full_recipe_counts_as_the_papers(name, rows):
    settings = to_settings(load_config(name))
    assert follows_recipe(settings, rows)
    assert not follows_recipe(settings, 15_000)
    assert not follows_recipe(dataclasses.replace(settings, train=dataclasses.replace(settings.train, epochs=9)), rows)


@needs_shared
def test_the_papers_figures_are_in_the_paper():
    text = re.sub(r" ± [\d.]+", "", next((SHARED / "paper").iterdir()).read_text())
    for *model, score in PAPER_FIGURES:
        if score == "accuracy":
            assert (
                " ".join(f"{100 * PAPER_FIGURES[*model, name]:.2f}" for name in ("accuracy", "ece", "ada_ece")) in text
            )

import csv
import json

import jax
import numpy as np
import pytest

import adats_jax
from adats_jax.calibrators.methods import AS_PUBLISHED
from adats_jax.evaluation.bootstrap import Resampled
from adats_jax.experiment.config import load_config
from adats_jax.experiment.stages.evaluate import Scored
from adats_jax.experiment.sweeps import expand
from adats_jax.experiment.tables.differences import differences_by_method
from adats_jax.main import main
from tests.experiment.runs import rows_of, run, written

PAPER = {"calibrate__methods": "adats-paper", "calibrate__paper_epochs": 2, "calibrate__paper_hidden": 8}


def test_values_may_be_lists_and_several_keys_give_every_combination():
    variants = expand(load_config("digits"), {}, ["calibrate.paper_hidden=(8,4), 16", "config.train.flip=true,false"])
    found = [(one.settings.calibrate.paper_hidden, one.settings.train.flip) for one in variants]
    assert found == [((8, 4), True), ((8, 4), False), ((16,), True), ((16,), False)]


@pytest.mark.slow
def test_a_sweep_over_the_vae_shares_the_network_and_gives_one_table_and_one_plot(workdir):
    before, main_rows = written(workdir, "backbones/**/*"), rows_of(workdir)
    stages = "--stages=train,extract,calibrate,evaluate,report"
    assert run(workdir, stages, "--sweep=calibrate.paper_latent=2,5", calibrate__repeats=2, **PAPER) == 0
    after, folder = written(workdir, "backbones/**/*"), workdir / "sweeps/calibrate.paper_latent"
    assert before.items() <= after.items()
    assert rows_of(workdir) == main_rows
    assert not [path for path in after.keys() - before.keys() if {"features", "checkpoints"} & set(path.parts)]
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")
    lines = {(one["Method"], one["paper_latent"]): one for one in csv.DictReader((folder / "table.csv").open())}
    assert list(lines) == [("none", "any"), ("temperature", "any"), ("adats-paper", "2"), ("adats-paper", "5")]

    calibration, test = (
        {name: np.load(cache / f"{name}.npy") for name in ("logits", "labels", "features")}
        for pattern in ("calibration-*", "digits-*")
        for cache in workdir.glob(f"backbones/*/features/{pattern}")
    )
    fits = [
        adats_jax.fit(**calibration, method="adats-paper", epochs=2, hidden=8, latent=5, seed=one) for one in (0, 1)
    ]
    nlls = [
        adats_jax.evaluate(one.predict_proba(test["logits"], test["features"]), test["labels"])["nll"] for one in fits
    ]
    line, baseline = lines["adats-paper", "5"], float(lines["temperature", "any"]["NLL"])
    assert (float(line["NLL"]), float(line["NLL sd"])) == pytest.approx((np.mean(nlls), np.std(nlls, ddof=1)), abs=1e-5)
    assert float(line["NLL change %"]) == pytest.approx(100 * (np.mean(nlls) / baseline - 1), abs=1e-3)
    assert float(line["NLL change % low"]) < float(line["NLL change %"]) < float(line["NLL change % high"])


@pytest.mark.slow
def test_a_sweep_over_training_trains_only_what_is_new(workdir):
    assert run(workdir, "--sweep=train.epochs=6,2") == 0
    results = json.loads((workdir / "sweeps/train.epochs/results.json").read_text())
    assert len(list(workdir.glob("backbones/*"))) == 2
    assert results["rows"][0]["values"] == {"train.epochs": "6"}
    assert results["rows"][0]["nll"] == rows_of(workdir)[0]["nll"] != results["rows"][-1]["nll"]


@pytest.mark.slow
def test_without_rescaling_the_tables_say_that_it_is_as_published(workdir):
    assert run(workdir, calibrate__paper_rescale=False, **PAPER) == 0
    assert {row["method"] for row in rows_of(workdir)} == {"none", "temperature", AS_PUBLISHED}


def test_the_floor_is_what_labels_drawn_from_the_probabilities_score(workdir):
    (cache,), rng = workdir.glob("backbones/*/features/digits-*"), np.random.default_rng(0)
    weights = np.exp(np.load(cache / "logits.npy"))
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    drawn = (probabilities.cumsum(axis=1) < rng.random((300, len(weights), 1))).sum(axis=2).clip(max=9)
    floor = np.mean(jax.jit(jax.vmap(adats_jax.metrics.ece, (None, 0)))(probabilities, drawn))
    assert rows_of(workdir)[0]["ece_if_calibrated"] == pytest.approx(float(floor), rel=0.1)


def scored(method, seed, fit_seed, nll):
    """With the same score in every resample, so that only the seeds make an interval."""
    return Scored({"method": method, "seed": seed, "fit_seed": fit_seed}, Resampled(np.full((3, 10), nll), 0.0, 1.96))


@pytest.mark.parametrize(("seeds", "reach"), [((0, 0, 0, 0), 3.182 * 0.1155 / 2), ((0, 0, 1, 1), 12.706 * 0.1)])
def test_fits_of_one_network_do_not_count_as_separate_networks(seeds, reach):
    rows = [scored("temperature", seed, fit, 1.0) for fit, seed in enumerate(seeds)]
    rows += [scored("adats", seed, fit, (0.7, 0.7, 0.9, 0.9)[fit]) for fit, seed in enumerate(seeds)]
    assert differences_by_method(rows)["adats"].nll == pytest.approx((-0.2, -0.2 - reach, -0.2 + reach), abs=1e-3)


def test_a_grid_names_its_jobs_and_any_other_key_changes_them_all():
    jobs = expand(load_config("cpu_sweep"), {"sweep.seeds": "3", "train.epochs": "2"})
    assert [job.name for job in jobs] == [f"cifar100_cpu-wrn10-1-{loss}-seed3" for loss in ("cross_entropy", "brier")]
    assert {(job.settings.train.epochs, job.settings.data.image_size) for job in jobs} == {(2, 16)}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.seeds=1", "comes from config.sweep.seeds"),
        ("--config.sweep.seeds=", "at least one entry"),
        ("--config.sweep.backbones=wrn,wrn28-10", "mean the same"),
        ("--sweep=train.epochs=1,2", "a grid of jobs"),
        ("--job=4", "from 0 to 3"),
    ],
)
def test_a_bad_grid_fails_before_any_work(tmp_path, capsys, argument, message):
    assert main(["--config=cpu_sweep", f"--workdir={tmp_path}", argument]) == 2
    assert message in capsys.readouterr().err

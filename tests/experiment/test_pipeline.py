import errno
import json
import shutil

import filelock
import jax
import numpy as np
import pytest
from scipy.special import softmax

import adats_jax
from adats_jax.experiment.config import load_config, to_settings
from adats_jax.experiment.extras import has_tfds, require_experiments
from adats_jax.experiment.members import NetworkSpec, plan_members
from adats_jax.experiment.plan import Plan
from adats_jax.experiment.remote import as_path
from adats_jax.experiment.results import read_plan
from adats_jax.experiment.settings import ModelSettings, Settings
from adats_jax.experiment.sweeps import expand
from adats_jax.experiment.tables.paper import experiment_tables
from adats_jax.experiment.training import loop
from adats_jax.experiment.training.checkpoints import Checkpoints, whole_steps
from adats_jax.main import main
from tests.classifiers import ROOT
from tests.experiment.runs import SMALL, flags, rows_of, run, written
from tests.experiment.torch_layout import write_random_resnet

PAPER_OPTIONS = {"epochs": 50, "learning_rate": 1e-3, "batch_size": 128, "elbo_weight": 1}
PAPER_OPTIONS |= {"latent": 16, "hidden": (1024, 512, 512), "head_hidden": (128, 128)}


def test_results_are_what_the_library_gives_for_the_stored_files(workdir):
    (cache,), (path,) = (
        workdir.glob("backbones/*/features/digits-*"),
        workdir.glob("backbones/*/calibrators/temperature-ece*"),
    )
    probabilities = adats_jax.load(path).predict_proba(np.load(cache / "logits.npy", mmap_mode="r"))
    row = next(
        row
        for row in rows_of(workdir)
        if (row["dataset"], row["method"], row["seed"]) == ("digits", "temperature-ece", 0)
    )
    assert adats_jax.evaluate(probabilities, np.load(cache / "labels.npy")).items() <= row.items()
    assert row["rows"] == 100


def test_a_rerun_and_a_change_of_calibrator_redo_nothing_else(workdir):
    before = written(workdir, "backbones/**/*")
    assert run(workdir, run__checkpoint_seconds=5) == 0
    assert written(workdir, "backbones/**/*") == before
    assert run(workdir, calibrate__methods="adats") == 0
    after = written(workdir, "backbones/**/*")
    assert before.items() < after.items()
    assert {path.parent.name for path in after.keys() - before.keys()} == {"calibrators", "scores"}
    assert {row["method"] for row in rows_of(workdir)} == {"none", "temperature", "adats"}


@pytest.mark.slow
def test_another_backbone_gets_its_own_features_and_leaves_the_first_alone(workdir):
    before, scores = written(workdir, "backbones/**/*"), rows_of(workdir)
    assert run(workdir, data__train_rows=129) == 0
    assert before.items() < written(workdir, "backbones/**/*").items()
    assert len(list(workdir.glob("backbones/*/features"))) == 2
    assert rows_of(workdir)[0]["nll"] != scores[0]["nll"]


@pytest.mark.parametrize(("stage", "needed"), [("extract", "train"), ("calibrate", "extract"), ("report", "evaluate")])
def test_a_stage_names_the_one_it_lacks(tmp_path, capsys, stage, needed):
    assert run(tmp_path, f"--stages={stage}") == 2
    assert f"run the {needed} stage first" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.train.epoch=3", "did you mean config.train.epochs"),
        ("--config.trian.epochs=3", "did you mean config.train"),
        ("--config.train=3", "group of keys"),
        ("--config.train.epochs=0", "above 0"),
        ("--config.train.epochs=2.5", "a whole number"),
        ("--config.train.learning_rate=nan", "a finite number"),
        ("--config.train.milestones=(150,250)", "shares of the run"),
        ("--config.train.loss=mse", "cross_entropy, brier"),
        pytest.param(
            "--config.train.batch_size=31",
            "does not divide among",
            marks=pytest.mark.skipif(jax.device_count() == 1, reason="any batch divides among one device"),
        ),
        ("--config.train.optimiser=adam", "sgd, adamw"),
        ("--config.train.warmup=5", "a share of the run"),
        ("--config.calibrate.paper_hidden=64,0", "each of config.calibrate.paper_hidden"),
        ("--config.model.trained_by=0123abcd", "no such code trained"),
        ("--sweep=calibrate.paper_latent=4", "two or more values"),
        ("--sweep=calibrate.paper_latent=4,0", "config.calibrate.paper_latent must"),
        ("--sweep=calibrate.latent=4,8", "did you mean config.calibrate.paper_latent"),
        ("--sweep=train.momentum=0.5,0.50", "mean the same"),
        ("--config.train.batch_size=512", "128 rows are left"),
        ("--config.model.depth=11", "10, 16, 22"),
        ("--config.model.name=vgg", "resnet50 or wrn28-10"),
        ("--config.model.name=no_such_package:Net", "No module named 'no_such_package'"),
        ("--config.model.weights=nothing.safetensors", "no such file or folder"),
        ("--config.train.label_smoothing=1", "below 1"),
        ("--config=cifar10_pretrained", "give it --config.model.weights"),
        ("--config.calibrate.methods=platt", "auto"),
        ("--config.calibrate.methods=math:floor", "a function of (logits, labels, features)"),
        ("--config.calibrate.augmented=true", "needs adats or auto"),
        ("--config.data.calibration_rows=5000", "some must be left"),
        ("--config.data.mean=0.1,0.2,0.3", "one channel"),
        ("--config.data.name=cifar1000", "not a TFDS dataset" if has_tfds() else "TFDS sets need"),
        ("--config.evaluate.corruptions=fog", "synthetic_noise"),
        ("--config.seeds=1,1", "different seeds"),
        ("--stages=fit", "no stage 'fit'"),
        ("--config=nothing", "the shipped configs are"),
        ("--job=1", "need a sweep"),
        ("--process_id=1", "go together"),
    ],
)
def test_a_bad_setting_fails_before_any_work(tmp_path, capsys, argument, message):
    assert run(tmp_path / "run", argument) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_typo_in_a_config_file_fails_too(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        (ROOT / "configs/quickstart.py").read_text().replace("train.epochs", "train.epoch")
    )
    assert main([f"--config={tmp_path / 'mine.py'}"]) == 2
    assert "epochs" in capsys.readouterr().err


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None if name == "clu" else name)
    with pytest.raises(ValueError, match=r"adats-jax\[experiments\] \(missing: clu\)"):
        require_experiments()


@pytest.mark.parametrize(("python", "remedy"), [((3, 14), "run: pip install"), ((3, 15), "only up to Python 3.14")])
def test_a_tfds_set_says_whether_this_python_can_have_tensorflow(monkeypatch, python, remedy):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=remedy):
        patch.setattr("importlib.util.find_spec", lambda name: None)
        patch.setattr("sys.version_info", python)
        require_experiments("cifar10")


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "configs").glob("*.py") if path.stem != "finetune"])
def test_every_shipped_config_is_valid_and_reports_both_kinds_of_adats(name):
    config = load_config(name)
    if "pretrained" in name:
        config.model.weights = "resnet20.safetensors"
    for settings in [job.settings for job in expand(config, {})]:
        assert {"adats", "adats-paper"} <= set(settings.calibrate.methods)
        assert settings.evaluate.adapted
        as_published = name in ("cifar10", "cifar100", "cifar100_pretrained", "tiny_imagenet", "paper_sweep")
        assert settings.options_of("adats-paper") == PAPER_OPTIONS | {"rescale": not as_published}


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "configs").glob("*.py") if "sweep" not in path.stem])
def test_every_shipped_config_scores_the_default_method_under_its_own_name(name):
    methods = load_config(name).calibrate.methods
    assert "auto" in methods
    assert "adats-fused" not in methods


def test_the_pretrained_cifar100_config_has_the_papers_method_and_its_baseline(tmp_path):
    config = load_config("cifar100_pretrained")
    config.model.weights = "resnet56.safetensors"
    plan = Plan(as_path(tmp_path), to_settings(config), sets=(), members=(), train_rows=0, calibration_rows=0)
    labels = [method.label for method in plan.methods]
    assert labels == ["temperature", "temperature-ece", "adats-paper-as-published", "adats", "auto"]


def test_a_second_run_in_a_workdir_is_turned_away(workdir, capsys):
    with filelock.FileLock(workdir / ".lock"):
        assert run(workdir) == 2
    assert "another run is using" in capsys.readouterr().err


def checkpoint_steps(workdir):
    (folder,) = workdir.glob("backbones/*/checkpoints")
    return whole_steps(as_path(folder.parent))


@pytest.mark.slow
def test_a_nan_loss_stops_the_run_and_is_never_saved(tmp_path, capsys):
    assert run(tmp_path, train__learning_rate=1e12, run__checkpoint_seconds=0) == 1
    assert "training diverged" in capsys.readouterr().err
    (folder,) = tmp_path.glob("backbones/*/checkpoints")
    weights = Checkpoints(as_path(folder.parent)).restore({"variables.parameters.fc.kernel": np.float32(0)})
    assert np.isfinite(*weights.values()).all()
    assert checkpoint_steps(tmp_path)[-1] < 24


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_and_the_run_resumes(original, tmp_path, capsys, monkeypatch):
    def flush_until_full(folder):
        if folder.name.startswith(".000000003"):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("adats_jax.experiment.remote.flush_to_disk", flush_until_full)
        assert run(tmp_path, run__checkpoint_seconds=0) == 1
    assert "the disk is full. The last good checkpoint" in capsys.readouterr().err
    assert checkpoint_steps(tmp_path) == [
        1,
        2,
    ]
    assert run(tmp_path, run__profile_steps=2, run__resident_megabytes=0) == 0
    assert rows_of(tmp_path) == rows_of(original)
    assert list(tmp_path.glob("backbones/*/tensorboard/plugins/profile/*/*.xplane.pb"))


@pytest.mark.slow
def test_the_host_runs_only_a_few_steps_ahead_of_the_devices(tmp_path, monkeypatch):
    results, unfinished, make_step = [], [], loop.make_step

    def watched(*arguments):
        def step(*inputs):
            state, running = make_step(*arguments)(*inputs)
            results.append(running.loss.total)
            unfinished.append(sum(not result.is_ready() for result in results))
            return state, running

        return step

    monkeypatch.setattr(loop, "make_step", watched)
    monkeypatch.setattr(loop, "_DISPATCHES_QUEUED", 2)
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_LOOKS", 100)
    assert run(tmp_path, "--stages=train") == 0
    assert len(results) == 24
    assert max(unfinished) <= 2


@pytest.mark.slow
def test_a_sweep_lists_runs_and_gathers_its_jobs(tmp_path, capsys):
    grid = flags(sweep__configs="digits", sweep__backbones="wrn10-1", sweep__seeds="0,1")
    command = ["--config=paper_sweep", f"--workdir={tmp_path}", *grid, *SMALL]
    for job in (0, 1, 2):
        assert main([*command, f"--job={job}", "--stages=train,extract,calibrate,evaluate"]) == 0
    capsys.readouterr()
    assert main([*command, "--list"]) == 0
    assert [line.split("\t")[2] for line in capsys.readouterr().out.splitlines()] == ["finished"] * 3 + ["to do"]
    trained = written(tmp_path, "*/backbones/**/*")
    (tmp_path / "tables").mkdir()
    for name in ("mine.csv", "table4_harder.csv", ".written"):
        (tmp_path / "tables" / name).write_text("table4_harder.csv")
    assert main([*command, "--gather"]) == 0
    assert (tmp_path / "tables/mine.csv").exists()
    assert not (tmp_path / "tables/table4_harder.csv").exists()
    assert written(tmp_path, "*/backbones/**/*") == trained
    missing = ["digits-wrn10-1-brier-seed1", "digits-wrn10-1-brier-ensemble"]
    assert json.loads((tmp_path / "results.json").read_text())["missing"] == missing
    page = (tmp_path / "report.html").read_text()
    assert missing[0] in page
    assert "Of 2 models, use " in page
    assert "±" in capsys.readouterr().out

    members = []
    for folder in tmp_path.glob("*cross_entropy*/backbones/*"):
        (cache,), (path,) = folder.glob("features/digits-*"), folder.glob("calibrators/temperature-????????????.adats")
        members.append((np.load(cache / "logits.npy"), adats_jax.load(path)))
    expected = {
        ("members", "temperature"): np.mean(
            [calibrator.predict_proba(logits) for logits, calibrator in members], axis=0
        ),
        ("pooled", "none"): np.mean([softmax(logits, axis=1) for logits, _ in members], axis=0),
    }
    rows = {(row["ensemble"], row["method"]): row for row in rows_of(tmp_path) if row["dataset"] == "digits"}
    for key, probabilities in expected.items():
        assert rows[key]["nll"] == pytest.approx(
            adats_jax.evaluate(probabilities, np.load(cache / "labels.npy"))["nll"], rel=1e-5
        )


@pytest.mark.slow
def test_seeds_in_one_run_make_an_ensemble(workdir):
    assert run(workdir, seeds="0,1") == 0
    assert {(row["seed"], row["ensemble"]) for row in rows_of(workdir)} == {
        (0, None),
        (1, None),
        (None, "members"),
        (None, "pooled"),
    }


@pytest.mark.slow
def test_a_folder_of_weights_skips_training_and_makes_an_ensemble(tmp_path):
    for seed, name in enumerate(("first", "second")):
        write_random_resnet(tmp_path / f"{name}.safetensors", classes=10, seed=seed)
    assert run(tmp_path / "run", model__weights=tmp_path, data__calibration_from="test") == 0
    assert {(row["backbone"], row["loss"], row["ensemble"]) for row in rows_of(tmp_path / "run")} == {
        ("first", "pretrained", None),
        ("second", "pretrained", None),
        ("all 2", "pretrained", "members"),
        ("all 2", "pretrained", "pooled"),
    }
    assert not list(tmp_path.glob("run/backbones/*/checkpoints"))


def test_a_workdir_of_format_one_is_still_reused(tmp_path):
    """The fixture stands for what users have stored. It must never be written again."""
    shutil.unpack_archive(ROOT / "tests/fixtures/workdir-1.tar.xz", tmp_path, filter="data")
    stored, before = rows_of(tmp_path), written(tmp_path, "backbones/**/*")
    assert read_plan(as_path(tmp_path)).settings.train.epochs == 6
    assert run(tmp_path) == 0
    after = written(tmp_path, "backbones/**/*")
    assert before.items() <= after.items()
    assert {path.parent.name for path in after.keys() - before.keys()} <= {"calibrators", "scores"}
    for now, then in zip(rows_of(tmp_path), stored, strict=True):
        assert {name: now[name] for name in then} == pytest.approx(then, abs=1e-5)
    for derived in ("features", "calibrators", "scores"):
        shutil.rmtree(*tmp_path.glob(f"backbones/*/{derived}"))
    assert run(tmp_path, "--stages=extract,calibrate,evaluate") == 0
    assert rows_of(tmp_path)[1]["nll"] == pytest.approx(stored[1]["nll"], rel=1e-4)


@pytest.mark.slow
def test_without_its_last_checkpoint_a_backbone_is_trained_to_the_end_again(original, tmp_path, capsys):
    assert run(tmp_path, "--stages=train", run__checkpoint_seconds=0) == 0
    shutil.rmtree(*tmp_path.glob("backbones/*/checkpoints/000000024"))
    assert run(tmp_path, "--stages=extract") == 1
    assert "does not hold the weights that training ended with" in capsys.readouterr().err
    assert run(tmp_path) == 0
    assert "Resuming from step 23" in capsys.readouterr().err
    assert rows_of(tmp_path) == rows_of(original)


def test_automatic_precision_names_a_folder_by_what_it_resolves_to(tmp_path, monkeypatch):
    def folder(precision):
        settings = Settings(model=ModelSettings(precision=precision))
        return plan_members(as_path(tmp_path), settings, [NetworkSpec("resnet50", [], "rows", (0.5,), (0.25,))])[
            0
        ].folder

    assert folder("auto") == folder("float32")
    monkeypatch.setattr("jax.default_backend", lambda: "tpu")
    assert folder("auto") == folder("bfloat16") != folder("float32")


def test_nothing_is_downloaded_for_a_workdir_in_use(workdir, monkeypatch):
    monkeypatch.setattr("adats_jax.experiment.datasets.digits.Digits.prepare", lambda _: pytest.fail("prepared"))
    with filelock.FileLock(workdir / ".lock"):
        assert run(workdir) == 2


def test_a_methods_options_are_config_keys(workdir):
    assert run(workdir, calibrate__paper_batch_size=0) == 2
    config = load_config("quickstart")
    config.calibrate.paper_batch_size = 7
    assert to_settings(config).options_of("adats-paper") == PAPER_OPTIONS | {"batch_size": 7, "rescale": True}


def test_corrupted_sets_get_adapted_rows_and_each_table_says_what_they_saw(workdir):
    assert run(workdir, evaluate__adapted=True, evaluate__corruptions="synthetic_fade") == 0
    rows = rows_of(workdir)
    (adapted,) = (row for row in rows if "+adapted" in row["method"])
    plain = next(row for row in rows if (row["dataset"], row["method"]) == (adapted["dataset"], "temperature"))
    assert (adapted["role"], adapted["method"]) == ("corrupted", "temperature+adapted")
    assert adapted["accuracy"] == plain["accuracy"]
    assert adapted["mean_temperature"] > plain["mean_temperature"]
    for table in experiment_tables(rows):
        assert ("without its labels" in table.guide) == table.name.startswith("table2")


def test_the_quickstart_ends_in_a_report(tmp_path):
    """Cut short. tests/test_main.py runs the whole of it."""
    shorter = flags(train__epochs=1, data__calibration_rows=200, data__test_rows=100, evaluate__corrupted="none")
    fewer = flags(calibrate__methods="temperature", calibrate__augmented=False)
    assert main(["--config=quickstart", f"--workdir={tmp_path}", *shorter, *fewer]) == 0
    assert "<svg" in (page := (tmp_path / "report.html").read_text()) or "<img" in page
    assert {row["method"] for row in rows_of(tmp_path)} == {"none", "temperature"}

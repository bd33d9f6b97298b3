"""An edit of the code redoes the stages that it can change, and no others."""

import ast
import functools
import json
import re
import shutil
import subprocess
import sys

import pytest

from adats_jax.experiment import code, pipeline
from adats_jax.experiment.remote import as_path
from adats_jax.experiment.results import has_current_features, read_plan
from adats_jax.experiment.settings import DataSettings, ModelSettings, Settings
from tests.classifiers import ROOT
from tests.experiment.runs import run, written

STAGES = code.Code._fields


@pytest.fixture
def edit(monkeypatch):
    """Makes a file of the package count as edited."""

    def edit(name):
        unedited = code._file_digest
        assert (code.PACKAGE / name).exists()
        monkeypatch.setattr(code, "_file_digest", lambda path: unedited(path) + b"!" * (path == code.PACKAGE / name))

    return edit


def redone(capsys):
    return re.findall(r"^(\w+): \d+ of \d+ to do", capsys.readouterr().err, re.M)


@pytest.mark.parametrize(
    ("name", "stages"),
    [
        ("paper/model.py", STAGES[2:]),
        pytest.param("experiment/training/losses.py", STAGES, marks=pytest.mark.slow),
        pytest.param("experiment/datasets/corruptions.py", STAGES[1:], marks=pytest.mark.slow),
        ("evaluation/score_table.py", STAGES[3:]),
        ("drift/adapt.py", STAGES[3:]),
        ("report/plots/style.py", ()),
    ],
)
def test_an_edit_redoes_its_stage_and_the_later_ones_and_loses_nothing(workdir, capsys, edit, name, stages):
    before, named = written(workdir, "backbones/**/*"), json.loads((workdir / "results.json").read_text())["code"]
    capsys.readouterr()
    edit(name)
    assert run(workdir) == 0
    assert redone(capsys) == list(stages)
    assert before.items() <= written(workdir, "backbones/**/*").items()
    assert (json.loads((workdir / "results.json").read_text())["code"] != named) == bool(stages)


@pytest.mark.parametrize(("dataset", "trains_again"), [("cifar10", False), ("glyphs", False), ("./photos", True)])
@pytest.mark.parametrize("name", ["decoding", "depth", "folder", "reader"])
def test_an_edit_of_how_image_files_are_read_trains_only_on_such_files_again(edit, name, dataset, trains_again):
    settings = Settings(data=DataSettings(dataset))
    before = code.current_code(settings)
    edit(f"experiment/datasets/{name}.py")
    assert (code.current_code(settings).train != before.train) == trains_again


def test_every_pattern_of_a_stage_matches_a_file():
    for patterns in code.STAGE_FILES.values():
        for pattern in patterns:
            assert code.matching_files((pattern,)), pattern


def test_a_network_of_other_code_can_be_kept_and_results_say_so(workdir, capsys, edit):
    digest = code.current_code(Settings()).train
    capsys.readouterr()
    edit("experiment/training/losses.py")
    assert run(workdir, "--stages=extract") == 2
    assert f"--config.model.trained_by={digest}" in capsys.readouterr().err
    assert run(workdir, model__trained_by=digest) == 0
    assert not redone(capsys)
    results = json.loads((workdir / "results.json").read_text())
    assert results["backbones"][0]["trained_by"] == digest != results["code"]["train"]


def test_an_earlier_releases_network_does_not_hide_a_later_edit(tmp_path, capsys, edit):
    shutil.unpack_archive(ROOT / "tests/fixtures/workdir-1.tar.xz", tmp_path, filter="data")
    assert run(tmp_path, "--stages=train,extract") == 0
    assert not redone(capsys)
    adopted = written(tmp_path, "adopted/*")
    edit("experiment/training/losses.py")
    assert run(tmp_path, "--stages=extract") == 2
    assert "The code that trains has changed" in capsys.readouterr().err
    assert len(adopted) == 1
    assert written(tmp_path, "adopted/*") == adopted


def test_a_job_of_other_code_or_of_an_earlier_releases_bfloat16_is_not_finished(workdir, edit):
    results, settings = json.loads((workdir / "results.json").read_text()), read_plan(as_path(workdir)).settings
    assert has_current_features(as_path(workdir), settings)
    edit("experiment/datasets/corruptions.py")
    assert not has_current_features(as_path(workdir), settings)
    del results["code"]
    for devices, is_current in (("1 × cpu", True), ("8 × TPU v5 lite", False)):
        (workdir / "results.json").write_text(json.dumps(results | {"environment": {"devices": devices}}))
        assert has_current_features(as_path(workdir), settings) == is_current


@pytest.mark.slow
def test_taking_the_digests_imports_the_methods_so_that_a_later_edit_cannot_slip_in():
    program = "import sys; from adats_jax.experiment import code; code.current_code(code.Settings()); "
    program += "print('adats_jax.paper.algorithm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "True\n"


def test_comments_and_layout_are_no_edit_but_a_number_is(tmp_path):
    sources = ["def f(x):\n    return x + 0", 'def f(x):\n    """Why."""\n    return (x\n+ 0)  # Why.']
    sources += ["def f(x):\n    return x + 0.0", "def f(x):\n    return x - 0"]
    for index, source in enumerate(sources):
        (tmp_path / f"{index}.py").write_text(source)
    plain, *others = (code.digest([path]) for path in sorted(tmp_path.iterdir()))
    assert [other == plain for other in others] == [True, False, False]


def test_the_wording_of_an_error_and_an_editors_lock_file_are_no_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(code, "PACKAGE", tmp_path)
    (tmp_path / "old_loop.py").write_text("raise ValueError('diverged')")
    (tmp_path / "new_loop.py").write_text("raise ValueError('the loss is NaN')")
    (tmp_path / ".#new_loop.py").write_text("someone@host.1234")
    assert code.digest(code.matching_files(("*new_loop.py",))) == code.digest([tmp_path / "old_loop.py"])


def test_a_digest_is_the_same_under_every_python(tmp_path):
    (tmp_path / "one.py").write_text(
        "class A:\n    def f(self, x=None):\n        return f'{x:.{3}f} {x!r:>4} {x[\"a\"]}'"
    )
    assert code.digest([tmp_path / "one.py"]) == "d0b80b87"


def test_a_users_model_counts_with_the_files_that_it_imports(tmp_path, monkeypatch):
    (tmp_path / "my_net.py").write_text("from flax import nnx\nfrom my_sizes import WIDTH\nclass Net(nnx.Module): ...")
    monkeypatch.syspath_prepend(tmp_path)
    digests = set()
    for width in (8, 16):
        (tmp_path / "my_sizes.py").write_text(f"WIDTH = {width}")
        code._file_digest.cache_clear()
        digests.add(code.current_code(Settings(model=ModelSettings("my_net:Net"))).train)
    assert len(digests) == 2


def imported_files(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("adats_jax."):
            module = ROOT.joinpath(*node.module.split("."))
            candidates = [module, *(module / alias.name for alias in node.names)]
            yield from (file for one in candidates if (file := one.with_suffix(".py")).exists())


def test_every_file_that_training_imports_is_covered_or_known_to_change_no_weight():
    covered = code.matching_files(code.STAGE_FILES["train"])
    others = {file.relative_to(code.PACKAGE) for path in covered for file in set(imported_files(path)) - covered}
    assert {file.stem for file in others} == {
        *(
            "errors",
            "extras",
            "importing",
            "settings",
            "stored",
            "remote",
            "compilation",
            "corruptions",
            "record",
        ),
        *("checkpoints", "cluster", "logs", "preemption", "prefetch", "sharding"),
        *("chunks", "run_inputs", "members", "plan"),
        *("depth", "folder", "reader"),  # These count for the datasets that they read.
    }


def test_results_name_the_commit_that_the_run_started_at(workdir, monkeypatch):
    head = ["started"]
    train = pipeline.train

    def commit_while_training(*arguments):
        head.append("later")
        train(*arguments)

    monkeypatch.setattr(code, "commit", functools.cache(lambda: head[-1]))
    monkeypatch.setattr("adats_jax.experiment.results.commit", code.commit)
    monkeypatch.setattr(pipeline, "train", commit_while_training)
    assert run(workdir) == 0
    assert head[-1] == "later"
    assert json.loads((workdir / "results.json").read_text())["code"]["commit"] == "started"

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from scipy.special import softmax

from adats_jax import InputError
from adats_jax.experiment import load_classifier
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.backbones.initial_weights import ExpectedImages, find_initial_weights
from adats_jax.experiment.backbones.pretrained import load_torch_weights, read_architecture
from adats_jax.experiment.classifier import write_classifier
from adats_jax.experiment.remote import as_path
from adats_jax.experiment.settings import DataSettings, ModelSettings
from adats_jax.experiment.training import probe
from adats_jax.experiment.training.checkpoints import Checkpoints
from adats_jax.main import main
from tests.classifiers import fitted
from tests.experiment.runs import flags, rows_of, run
from tests.experiment.torch_layout import write_random_resnet

TIMM = {"pretrained_cfg": {"input_size": [3, 16, 16], "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}}
TRANSFORMERS = {"size": {"shortest_edge": 16}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
STATED = ExpectedImages(16, (0.1, 0.2, 0.3), (0.4, 0.5, 0.6))


@pytest.fixture
def weights(tmp_path):
    """A folder as timm saves it, for seven classes."""
    (folder := tmp_path / "weights").mkdir()
    write_random_resnet(folder / "model.safetensors", classes=7)
    (folder / "config.json").write_text(json.dumps(TIMM))
    return folder


def change(path, arrays):
    changed = safetensors.numpy.load_file(path) | arrays
    safetensors.numpy.save_file({name: array for name, array in changed.items() if array is not None}, path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "config"), [("config.json", TIMM), ("preprocessor_config.json", TRANSFORMERS)])
def test_the_config_beside_the_weights_says_what_images_they_expect(weights, name, config, encoding):
    (weights / "config.json").write_text("{}")
    (weights / name).write_text(json.dumps(config), encoding)
    for given in (weights, weights / "model.safetensors"):
        assert find_initial_weights(str(given), DataSettings(mean=(0.9,))).preprocessing == STATED


def test_a_bare_file_with_the_imagenet_stem_expects_imagenets_images(weights):
    bare = (weights / "model.safetensors").rename(weights / "other.safetensors")
    assert find_initial_weights(str(bare), DataSettings()).preprocessing == ExpectedImages(32, (0.5,), (0.25,))
    change(bare, {"module.conv1.weight": np.ones((4, 3, 7, 7), np.float32)})
    imagenet = ExpectedImages(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert find_initial_weights(str(bare), DataSettings()).preprocessing == imagenet
    assert find_initial_weights(str(bare), DataSettings(mean=(0.9,))).preprocessing.mean == (0.9,)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no such file or folder"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"PK\3\4 a pickle"), "is a pickle"),
        (lambda folder: (folder / "config.json").write_text('{"pretrained_cfg": {"mean": 1}}'), "mend it"),
        (lambda folder: change(folder / "model.safetensors", {"module.conv1.weight": None}), "holds no network"),
        (lambda folder: change(folder / "model.safetensors", {"module.bn1.bias": np.ones(9)}), "has the shape (9,)"),
    ],
)
def test_missing_or_mismatched_weights_stop_the_run_before_training(weights, tmp_path, capsys, damage, message):
    damage(weights)
    assert run(tmp_path / "run", model__initial_weights=weights) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("config", "message"), [(TIMM, "which no run wrote"), ({"adats": {}}, "own initial weights")])
def test_a_run_writes_over_no_weights_of_the_users(weights, tmp_path, capsys, config, message):
    (weights / "config.json").write_text(json.dumps(config))
    folder = weights.rename(tmp_path / "classifier")
    assert run(tmp_path, "--stages=train,report", model__initial_weights=folder) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("classes", [2, 3])
def test_a_probed_head_reads_features_of_any_scale_and_keeps_a_class_with_no_image(classes):
    labels = np.arange(60) % 2
    features = 1e-3 * (np.random.default_rng(0).normal(size=(60, 5)) + 4 * labels[:, None]) + 7
    head = probe._logistic_regression(features, labels, classes)
    logits = features @ head["fc.kernel"] + head["fc.bias"]
    assert logits.shape == (60, classes)
    assert (softmax(logits, axis=1)[range(60), labels] > 0.6).all()


def test_a_name_that_the_hub_lacks_is_a_clear_error(monkeypatch):
    def refuse(*_, **__):
        raise OSError("404 Client Error.\nRepository Not Found")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(InputError, match=r"timm/nothing, which is no file or folder here.*404 Client Error.\)"):
        find_initial_weights("timm/nothing", DataSettings())


@pytest.mark.slow
@pytest.mark.parametrize("has_head", [True, False])
def test_training_starts_from_the_file_with_a_new_head(weights, tmp_path, has_head):
    ours = write_random_resnet(weights / "model.safetensors", classes=7)
    change(weights / "model.safetensors", {} if has_head else {"module.fc.weight": None, "module.fc.bias": None})
    keys = {"model__initial_weights": weights, "train__learning_rate": 1e-9, "train__epochs": 1}
    assert run(tmp_path, "--stages=train", **keys) == 0
    body, head = "variables.parameters.layer3.0.conv2.kernel", "variables.parameters.fc.kernel"
    trained = Checkpoints(as_path(*tmp_path.glob("backbones/*"))).restore(dict.fromkeys((body, head), np.float32(0)))
    np.testing.assert_allclose(trained[body], ours["layer3.0.conv2.kernel"], atol=1e-5)
    assert trained[head].shape == (128, 10)


@pytest.mark.slow
def test_a_folder_of_photos_becomes_a_classifier_that_gives_the_reported_probabilities(weights, tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 60), ("test", 20)):
        for label, name in enumerate(["dark", "light"]):
            (folder := tmp_path / "photos" / split / name).mkdir(parents=True)
            for index in range(count):
                shade = rng.normal(110 + 30 * label, 20) + rng.normal(0, 20, (20 + index, 30, 3))
                Image.fromarray(shade.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.jpg")
    keys = flags(data__name=tmp_path / "photos", model__initial_weights=weights, train__epochs=12)
    (tmp_path / "run/classifier").mkdir(parents=True)
    (tmp_path / "run/classifier/serve.py").write_text("mine")
    assert main(["--config=finetune", f"--workdir={tmp_path / 'run'}", *keys]) == 0
    assert (tmp_path / "run/classifier/serve.py").read_text() == "mine"
    assert "only 24 images to calibrate on and 40 to test on" in (tmp_path / "run/report.html").read_text()

    classifier = load_classifier(shutil.copytree(tmp_path / "run/classifier", tmp_path / "elsewhere"))
    files = sorted(tmp_path.glob("photos/test/*/*"))
    probabilities = classifier.predict_proba(files)
    right = probabilities[range(40), [classifier.class_names.index(file.parent.name) for file in files]]
    reported = {row["method"]: row["nll"] for row in rows_of(tmp_path / "run")}
    assert min(abs(-np.log(right).mean() - nll) for method, nll in reported.items() if method != "none") < 1e-4
    assert (right > 0.5).mean() > 0.6
    assert (tmp_path / "run/report.html").exists()
    np.testing.assert_allclose(classifier.predict_proba(files[3]), probabilities[3:4], atol=1e-5)
    np.testing.assert_allclose(classifier.predict_proba([Image.open(files[3])]), probabilities[3:4], atol=1e-5)
    with pytest.raises(InputError, match="is not the classifier/ folder"):
        load_classifier(tmp_path / "run")


@pytest.mark.slow
def test_an_extra_set_and_the_classifier_read_deep_images_on_the_training_scale(weights, tmp_path):
    rng = np.random.default_rng(0)
    for place, count, step in (("scans", 40, 3000), ("dim", 8, 300)):
        for label, name in enumerate(["dark", "light"]):
            (folder := tmp_path / place / name).mkdir(parents=True)
            for index in range(count):
                values = step * label + rng.integers(600, size=(16, 16), dtype=np.uint16)
                Image.fromarray(values).save(folder / f"{index}.png")
    keys = flags(data__name=tmp_path / "scans", evaluate__extra_sets=tmp_path / "dim", model__initial_weights=weights)
    keys += flags(train__epochs=1, calibrate__methods="temperature")
    assert main(["--config=finetune", f"--workdir={tmp_path / 'run'}", *keys]) == 0
    classifier = load_classifier(tmp_path / "run/classifier")
    assert classifier.value_ranges == {"integer": (0, 4095)}
    logits, _ = classifier.outputs(sorted(tmp_path.glob("dim/*/*")))
    (extracted,) = tmp_path.glob("run/backbones/*/features/dim*/logits.npy")
    np.testing.assert_allclose(logits, np.load(extracted), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("photo_side", "read_side"), [(8, 8), (40, 16)])
def test_the_exported_config_names_the_filter_that_the_network_saw(weights, tmp_path, photo_side, read_side):
    path = weights / "model.safetensors"
    backbone = Backbone(ModelSettings(), (read_side, read_side, 3), 7, from_file=read_architecture(path), input_size=16)
    variables = load_torch_weights(backbone, path)
    folder = tmp_path / "classifier"
    write_classifier(as_path(folder), backbone, variables, tuple("abcdefg"), fitted("temperature"))
    photo = Image.fromarray(np.random.default_rng(0).integers(50, 200, (photo_side, photo_side, 3), dtype=np.uint8))
    _, served = load_classifier(folder).outputs(photo)

    at_input_size = dataclasses.replace(backbone, image_shape=(16, 16, 3))
    gaps = {}
    for name in ("bilinear", "bicubic"):
        resized = photo.resize((16, 16), Image.Resampling[name.upper()])  # As timm's transform does.
        features, _, _ = jax.jit(at_input_size.apply, static_argnums=2)(variables, np.asarray(resized)[None], False)
        gaps[name] = np.abs(features - served).max()
    stated = json.loads((folder / "config.json").read_text())["pretrained_cfg"]["interpolation"]
    assert gaps[stated] < max(gaps.values()) / 10

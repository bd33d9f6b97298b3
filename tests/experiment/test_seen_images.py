"""Finished weights are never calibrated, or tested, on images that they may have trained on."""

import pytest
from PIL import Image

from adats_jax import InputError
from adats_jax.experiment.config import load_config, override, to_settings
from adats_jax.experiment.run_inputs import RunInputs
from adats_jax.main import main
from tests.experiment.runs import BEFORE_THE_REPORT, flags, rows_of, run
from tests.experiment.torch_layout import write_random_resnet

PARTS = ("train", "calibration", "test")
IMAGES = 50  # Of each class, in each split.


def write_photos(folder, shade):
    """Two classes of plain images. No two have the same colour, so a colour names an image."""
    for label, name in enumerate(("cats", "dogs")):
        (folder / name).mkdir(parents=True)
        for index in range(IMAGES):
            Image.new("RGB", (8, 8), (shade, label, index)).save(folder / name / f"{index}.png")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """It has train/ and test/. Each of those is also a dataset without splits."""
    folder = tmp_path_factory.mktemp("photos")
    write_photos(folder / "train", shade=0)
    write_photos(folder / "test", shade=255)
    return folder


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    for seed in (0, 1):
        write_random_resnet(folder / f"{seed}.safetensors", classes=2, seed=seed)
    return folder


def images_of(folder, name="cifar100", **keys):
    """The colours in each part of a run on this folder."""
    config = load_config(name)
    keys |= {"data__name": folder, "data__calibration_rows": 0, "train__batch_size": 8}
    for key, value in keys.items():
        override(config, key.replace("__", "."), str(value))
    splits = RunInputs(to_settings(config), will_train=False).splits
    return {part: set(map(tuple, splits.images(part).images(slice(None))[:, 0, 0].tolist())) for part in PARTS}


def is_of_test_split(colours):
    return bool(colours) and all(shade == 255 for shade, _, _ in colours)


@pytest.mark.parametrize("name", ["cifar100", "cifar100_pretrained"])
@pytest.mark.parametrize("file", ["0.safetensors", ""], ids=["one network", "an ensemble"])
def test_finished_weights_meet_no_image_of_the_training_split(photos, weights, name, file):
    images = images_of(photos, name, model__weights=weights / file, data__calibration_from="train")
    assert is_of_test_split(images["calibration"])
    assert is_of_test_split(images["test"])
    assert len(images["calibration"]) == len(images["test"]) == IMAGES
    assert not images["calibration"] & images["test"]


@pytest.mark.parametrize(
    ("split", "keys"),
    [
        ("train", {}),
        ("", {"data__test_split": "train"}),
        ("", {"data__train_split": "test", "data__test_split": "train"}),
    ],
)
def test_without_a_test_split_finished_weights_are_refused(photos, weights, split, keys):
    with pytest.raises(InputError, match="no test split apart from.*add --config.data.calibration_from=test"):
        images_of(photos / split, model__weights=weights, **keys)


@pytest.mark.parametrize("name", ["cifar10_pretrained", "cifar100_pretrained"])
def test_the_pretrained_configs_take_a_plain_folder_as_unseen(photos, weights, name):
    images = images_of(photos / "test", name, model__weights=weights)
    assert len(images["calibration"]) == len(images["test"]) == IMAGES
    assert not images["calibration"] & images["test"]


def test_weights_to_fine_tune_keep_the_whole_test_split_to_test_on(photos, weights):
    images = images_of(photos, model__initial_weights=weights / "0.safetensors")
    assert images == images_of(photos)
    assert len(images["test"]) == 2 * IMAGES


@pytest.mark.slow
def test_a_config_that_trains_reports_finished_weights_on_the_whole_test_split(photos, weights, tmp_path):
    keys = {"data__name": photos, "data__calibration_rows": 20, "model__weights": weights / "0.safetensors"}
    assert run(tmp_path, "--stages=extract,calibrate,evaluate,report", **keys) == 0
    assert rows_of(tmp_path)[0]["rows"] == 2 * IMAGES - 20
    assert f",{2 * IMAGES}," in (tmp_path / "tables" / "networks.csv").read_text()


@pytest.mark.slow
def test_finished_weights_are_not_tested_on_corrupted_versions_of_their_calibration_images(downloads, tmp_path):
    write_random_resnet(tmp_path / "net.safetensors", classes=100)
    command = ["--config=cifar100", f"--workdir={tmp_path / 'run'}", BEFORE_THE_REPORT]
    command += flags(model__weights=tmp_path / "net.safetensors", data__data_dir=tmp_path / "tfds")
    command += flags(data__calibration_rows=12, calibrate__methods="temperature")
    command += flags(evaluate__corruptions="elastic", evaluate__severities=1)
    assert main(command) == 0
    sizes = {row["dataset"]: row["rows"] for row in rows_of(tmp_path / "run")}
    assert sizes == {"cifar100": 8, "cifar100_corrupted/elastic_1": 8}  # Each has 20 images in all.

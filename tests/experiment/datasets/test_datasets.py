import hashlib
import http.server
import shutil
import threading

import numpy as np
import pytest
from PIL import Image

from adats_jax import InputError
from adats_jax.experiment.datasets.corruptions import CIFAR_C
from adats_jax.experiment.datasets.images import ImageSet
from adats_jax.experiment.datasets.splits import Splits, open_source
from adats_jax.experiment.datasets.unseen import UnseenImages
from adats_jax.experiment.settings import DataSettings
from adats_jax.main import main
from tests.experiment.runs import BEFORE_THE_REPORT, flags, rows_of
from tests.experiment.torch_layout import write_random_resnet

TINY = flags(
    model__name="wrn10-1", train__epochs=1, train__batch_size=32, data__calibration_rows=32, data__image_size=8
)
TINY += flags(calibrate__methods="temperature")
SHIFT = flags(evaluate__corruptions="frosted_glass_blur,elastic", evaluate__severities="2,5")


def load(name, data_dir, split="test", size=32):
    source = open_source(name, str(data_dir))
    source.prepare()
    return source.load(split, (size, size, 3))


@pytest.mark.slow
def test_cifar10_with_its_corrupted_and_harder_sets_reaches_a_report(downloads, tmp_path):
    assert (
        main(["--config=cifar10", f"--workdir={tmp_path}", *TINY, *SHIFT, *flags(data__data_dir=tmp_path / "tfds")])
        == 0
    )
    datasets = {row["dataset"] for row in rows_of(tmp_path)}
    assert len(datasets) == 6
    assert {"cifar10", "cifar10_1/v6", "cifar10_corrupted/elastic_5"} < datasets
    assert all(text in (tmp_path / "report.html").read_text() for text in ("Table 4", "frosted_glass_blur"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "shift"), [("cifar100", SHIFT), ("tiny_imagenet", flags(evaluate__corrupted="none"))]
)
def test_our_builders_reach_a_report(downloads, tmp_path, config, shift):
    assert (
        main([f"--config={config}", f"--workdir={tmp_path}", *TINY, *shift, *flags(data__data_dir=tmp_path / "tfds")])
        == 0
    )
    assert rows_of(tmp_path)[-1]["dataset"] in ("cifar100_corrupted/elastic_5", "tiny_imagenet")
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize("family", ["cifar10_corrupted", "cifar100_corrupted"])
def test_a_corrupted_set_has_its_own_severity_and_labels(downloads, tmp_path, family):
    images = load(f"{family}/frosted_glass_blur_4", tmp_path)
    assert len(images) == 20
    np.testing.assert_array_equal(images.pixels[:, 0, 0, 0], images.labels * 20 + 4)


def test_the_corruptions_are_the_fifteen_of_the_benchmark():
    theirs = pytest.importorskip("tensorflow_datasets.image_classification.cifar10_corrupted")

    assert list(CIFAR_C) == theirs.BENCHMARK_CORRUPTIONS


def test_tiny_imagenet_from_the_manual_folder_tests_on_its_validation_images(archives, downloads, tmp_path):
    downloads.clear()
    place = tmp_path / "downloads" / "manual" / "tiny-imagenet-200.zip"
    with pytest.raises(InputError, match=f"Download https://.*/tiny-imagenet-200.zip and save it as {place}"):
        load("tiny_imagenet", tmp_path)
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(archives / place.name, place)
    images = load("tiny_imagenet", tmp_path, size=64)
    assert sorted(images.labels) == list(range(10))
    np.testing.assert_allclose(images.pixels.mean(axis=(1, 2, 3)), images.labels * 20 + 3.5, atol=1.5)


@pytest.mark.slow
def test_on_a_cpu_the_full_recipe_stops_before_any_download_unless_told_to_go_on(downloads, tmp_path, capsys):
    downloads.remove("CIFAR-10-C.tar")
    command = ["--config=cifar10", f"--workdir={tmp_path / 'run'}"]
    command += flags(data__data_dir=tmp_path, data__calibration_rows=20, train__batch_size=32, train__epochs=10**5)
    assert main(command) == 2
    errors = capsys.readouterr().err
    assert "days on this CPU" in errors
    assert "cifar100_finetune.py" in errors
    assert not list(tmp_path.iterdir())
    assert main([*command, *flags(run__max_cpu_hours=0)]) == 2
    errors = capsys.readouterr().err
    assert f"save it as {tmp_path}/downloads/manual/CIFAR-10-C.tar" in errors
    assert not (tmp_path / "run").exists()


def test_an_archive_that_was_placed_by_hand_is_hashed_once(archives, downloads, tmp_path, monkeypatch):
    from tensorflow_datasets.core.download import checksums

    from adats_jax.experiment.datasets import tfds_source

    hashed, archive = [], tmp_path / "archive.tar"
    load("cifar10_1/v6", tmp_path)
    monkeypatch.setattr(tfds_source, "_compute_url_info", hashed.append)
    for content in (b"first", b"another"):
        archive.write_bytes(content)
        for _ in range(3):
            checksums.compute_url_info(archive)
    assert len(hashed) == 2


def test_tiny_imagenet_may_be_unpacked_already(archives, downloads, tmp_path):
    downloads.clear()
    shutil.unpack_archive(archives / "tiny-imagenet-200.zip", tmp_path / "downloads" / "manual")
    assert sorted(load("tiny_imagenet", tmp_path, size=64).labels) == list(range(10))


@pytest.mark.parametrize(("calibration_from", "trains"), [("train", True), ("test", True), ("test", False)])
def test_the_splits_never_overlap(calibration_from, trains):
    splits = Splits(open_source("digits", ""), DataSettings(calibration_from=calibration_from), trains)
    assert bool(splits.size("train")) == trains
    rows = np.concatenate([splits.images(part).rows for part in ("train", "calibration", "test")])
    assert sorted(rows) == list(range(1797))


@pytest.mark.slow
def test_a_folder_of_class_folders_as_people_keep_them(tmp_path, capsys):
    photos = tmp_path / "my photos"
    for label, name in enumerate(["car", "train", "<b>&co"]):
        (photos / name).mkdir(parents=True)
        (photos / name / "._0.png").write_bytes(b"not an image")
        (photos / name / "notes.txt").write_text("not an image")
        for index in range(30):
            image = Image.new("RGB", (10 + index, 12), (100 * label,) * 3).convert(["RGB", "L", "RGBA"][index % 3])
            image.save(photos / name / f"{index}.PNG")
    command = [
        f"--workdir={tmp_path / 'run'}",
        BEFORE_THE_REPORT,
        "--config=cifar100",
        *TINY,
        *flags(data__name=photos),
    ]
    command += flags(evaluate__corruptions="synthetic_blur", evaluate__severities=3)
    assert main([*command, *flags(data__image_size=0)]) == 2
    assert "set config.data.image_size" in capsys.readouterr().err
    assert main(command) == 0
    assert {row["dataset"] for row in rows_of(tmp_path / "run")} == {
        "my photos",
        "my photos_synthetic/synthetic_blur_3",
    }
    images = load(str(photos), "", "train", size=8)
    np.testing.assert_array_equal(images.pixels[:, 4, 4, 0], np.array([200, 0, 100])[images.labels])
    (photos / "car" / "0.PNG").write_bytes(b"cut")
    with pytest.raises(InputError, match="0.PNG cannot be read"):
        load(str(photos), "", "train")


@pytest.mark.slow
def test_without_the_published_corruptions_the_pretrained_config_says_that_it_falls_back(downloads, tmp_path, capsys):
    write_random_resnet(tmp_path / "net.safetensors", classes=10)
    command = ["--config=cifar10_pretrained", f"--workdir={tmp_path / 'run'}", "--config.calibrate.methods=temperature"]
    command += flags(model__weights=tmp_path / "net.safetensors", data__data_dir=tmp_path / "tfds")
    command += flags(evaluate__corruptions="elastic", evaluate__severities=5)
    downloads.remove("CIFAR-10-C.tar")
    assert main(command) == 0
    assert all("not CIFAR-C" in text for text in capsys.readouterr())
    assert "could not be had" in (tmp_path / "run/report.html").read_text()
    downloads.add("CIFAR-10-C.tar")
    assert main([*command, BEFORE_THE_REPORT]) == 0
    assert {row["dataset"] for row in rows_of(tmp_path / "run")} == {"cifar10", "cifar10_corrupted/elastic_5"}


def test_photos_that_cannot_be_read_are_not_left_out_in_silence(tmp_path):
    for name in ("cats", "dogs"):
        (tmp_path / name).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / name / "0.jfif", "JPEG")
    with pytest.raises(InputError, match="too few images to train, calibrate and test on: 2"):
        Splits(open_source(str(tmp_path), ""), DataSettings())
    (tmp_path / "dogs" / "IMG_1.HEIC").touch()
    with pytest.raises(InputError, match="IMG_1.HEIC is a HEIF image"):
        open_source(str(tmp_path), "")


def test_a_read_only_folder_is_left_as_it_is(downloads, tmp_path):
    tmp_path.chmod(0o555)
    with pytest.raises(InputError, match="read-only"):
        load("cifar10_1/v6", tmp_path)
    assert not list(tmp_path.iterdir())


def test_corrupted_versions_of_calibration_images_are_left_out():
    splits, rng = (
        Splits(open_source("glyphs", ""), DataSettings(calibration_from="test"), False),
        np.random.default_rng(0),
    )
    clean, calibration_rows = splits.whole_test_split()
    order = rng.permutation(len(clean))
    faded = 0.5 * clean.images(order) + 60 + rng.normal(size=(len(clean), *splits.image_shape))
    corrupted = ImageSet.whole(faded.astype(np.uint8), clean.labels[order])
    noisy = ImageSet.whole(rng.integers(256, size=faded.shape, dtype=np.uint8), corrupted.labels)
    # The order is learnt from the first set that matches well, and then serves one that does not.
    kept = order[UnseenImages(splits, [lambda: noisy, lambda: corrupted]).of(noisy, "noisy").rows]
    assert len(calibration_rows)
    assert sorted(kept) == sorted(set(order) - set(calibration_rows))


def test_a_set_too_large_for_memory_is_decoded_to_disk(downloads, tmp_path, monkeypatch):
    expected = load("cifar10_1/v6", tmp_path)
    monkeypatch.setattr("adats_jax.experiment.datasets.images._IN_MEMORY_BYTES", 0)
    images = load("cifar10_1/v6", tmp_path)
    assert isinstance(images.pixels, np.memmap)
    np.testing.assert_array_equal(images.images(slice(None)), expected.pixels)


def test_an_altered_archive_is_refused(archives, downloads, tmp_path):
    place = tmp_path / "downloads" / "manual" / "CIFAR-100-C.tar"
    place.parent.mkdir(parents=True)
    place.write_bytes((archives / place.name).read_bytes() + bytes(512))
    with pytest.raises(InputError, match="the MD5 of the archive is"):
        load("cifar100_corrupted/elastic_1", tmp_path)


@pytest.fixture
def server(archives, monkeypatch):
    """Serves Tiny-ImageNet over loopback, and like Zenodo refuses the default user agent of requests."""
    from adats_jax.experiment.datasets import builders

    content = (archives / "tiny-imagenet-200.zip").read_bytes()
    may_send = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["User-Agent"].startswith("python-requests"):
                self.send_error(403)
                return
            self.send_response(200)
            self.end_headers()
            may_send.wait(10)
            self.wfile.write(content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(builders.TinyImagenet, "URL", f"http://127.0.0.1:{running.server_port}/tiny.zip")
        monkeypatch.setattr(builders.TinyImagenet, "MD5", hashlib.md5(content).hexdigest())
        yield may_send
        may_send.set()
        running.shutdown()


@pytest.mark.slow
def test_a_download_names_its_client(server, tmp_path):
    server.set()
    assert len(load("tiny_imagenet", tmp_path, size=64)) == 10


@pytest.mark.slow
def test_a_download_that_stalls_ends_with_advice(server, tmp_path, monkeypatch):
    monkeypatch.setattr("adats_jax.experiment.datasets.tfds_source._SILENT_SECONDS", 0.2)
    with pytest.raises(InputError, match="timed out.*and save it as"):
        load("tiny_imagenet", tmp_path)


@pytest.mark.slow
def test_datasets_that_were_downloaded_beforehand_serve_a_run_with_no_network(downloads, tmp_path):
    command = ["--config=cifar100", f"--workdir={tmp_path / 'run'}", *TINY, *SHIFT, *flags(data__data_dir=tmp_path)]
    assert main([*command, "--download", *flags(train__epochs=10**9)]) == 0
    assert not (tmp_path / "run").exists()
    downloads.clear()
    shutil.rmtree(tmp_path / "downloads")
    assert main([*command, "--stages=train,extract"]) == 0

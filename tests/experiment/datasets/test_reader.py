"""Images keep what is in them: transparency, bit depth and EXIF orientation."""

import json
import struct
import zlib

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

import adats_jax
from adats_jax import InputError
from adats_jax.experiment import classifier, load_classifier
from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.datasets.splits import open_source
from adats_jax.experiment.remote import as_path
from adats_jax.experiment.settings import ModelSettings
from tests.classifiers import outputs

SHAPE = (16, 32, 3)
RAMP = np.linspace(0, 1, 16 * 32).reshape(16, 32)
TEN_BITS = np.rint(1023 * RAMP).astype(np.uint16)
SHADES = TEN_BITS >> 2
STROKE = np.zeros((16, 32), bool)
STROKE[2:9, 4:12] = True
NOISE = np.random.default_rng(0).integers(256, size=SHAPE, dtype=np.uint8)
# What a camera stores under each EXIF orientation, given the upright picture.
STORED = {
    1: lambda upright: upright,
    2: np.fliplr,
    3: lambda upright: np.rot90(upright, 2),
    4: np.flipud,
    5: lambda upright: upright.swapaxes(0, 1),
    6: np.rot90,
    7: lambda upright: np.rot90(upright, 2).swapaxes(0, 1),
    8: lambda upright: np.rot90(upright, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def write_png(path, values, bits=16, key=None, orientation=1):
    """Pillow writes neither 16-bit colour nor 4-bit grey."""
    values = np.atleast_3d(values)
    height, width, channels = values.shape
    rows = values.astype(">u2") if bits == 16 else (16 * values[:, ::2] + values[:, 1::2]).astype(np.uint8)
    chunks = [(b"IHDR", struct.pack(">IIBB3x", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[channels]))]
    chunks += [] if key is None else [(b"tRNS", np.array(key, ">u2").tobytes())]
    chunks += [(b"eXIf", exif(orientation).tobytes().removeprefix(b"Exif\0\0"))]
    chunks += [(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))), (b"IEND", b"")]
    body = (
        struct.pack(">I", len(data)) + tag + data + struct.pack(">I", zlib.crc32(tag + data)) for tag, data in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(body))


def write_tiff(path, values, dtype, deflate=False, orientation=1, photometric=None):
    """In any byte order and sample format, which Pillow does not write."""
    values = np.atleast_3d(values).astype(dtype)
    height, width, channels = values.shape
    order = ">" if dtype.startswith(">") else "<"
    data = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    data += bytes(len(data) % 2)
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: photometric or (1 if channels == 1 else 2), 273: 8, 274: orientation, 277: channels}
    tags |= {278: height, 279: len(data), 339: 1 + "uif".index(values.dtype.kind)}
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


@pytest.fixture
def folder(tmp_path):
    """A test puts its images in the class `a`. The class `b` has an ordinary one, which comes last."""
    for name in "ab":
        (tmp_path / "images" / name).mkdir(parents=True)
    Image.fromarray(NOISE).save(tmp_path / "images/b/0.png")
    return tmp_path / "images/a"


def trained_on(folder, shape=SHAPE):
    return open_source(str(folder.parent), "").load("train", shape).pixels[:-1].astype(int)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    backbone = Backbone(ModelSettings("resnet14", width=4), SHAPE, 2, input_size=16)
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 0.01, np.float32), backbone.shapes())
    rows = outputs(1)
    calibrator = adats_jax.fit(rows.logits[:, :2], np.int32(rows.labels == 1), method="temperature")

    def store(*value_ranges):
        path = tmp_path_factory.mktemp("classifier")
        classifier.write_classifier(as_path(path), backbone, variables, ("a", "b"), calibrator, *value_ranges)
        return path

    return store


@pytest.fixture(scope="module")
def plain(store):
    return load_classifier(store())


@pytest.fixture
def seen(monkeypatch):
    """The pixels that a classifier gives its network."""
    monkeypatch.setattr(classifier, "_forward", lambda backbone, variables, images: (images, images))
    return lambda model, images: model.outputs(images)[0].astype(int)


def ink(colour, hidden=None):
    """By default the hidden colour is the ink's own, so that only alpha shows the stroke."""
    colours = np.where(STROKE[..., None], colour, colour if hidden is None else hidden)
    return Image.fromarray(np.dstack([colours, 255 * STROKE]).astype(np.uint8))


def palette_ink(colour):
    image = Image.frombytes("P", (32, 16), STROKE.astype(np.uint8).tobytes())
    image.putpalette(2 * colour)
    return image


def palette_with_alpha(colour):
    image = palette_ink(colour).convert("PA")
    image.putalpha(Image.fromarray(STROKE))
    return image


def keyed(colour, key):
    return np.where(STROKE[..., None], colour, key).squeeze()


TRANSPARENT = {
    "rgba.png": lambda path, shade: ink([shade] * 3).save(path),
    "rgba.tif": lambda path, shade: ink([shade] * 3).save(path),
    "rgba.webp": lambda path, shade: ink([shade] * 3).save(path, lossless=True, exact=True),
    "la.png": lambda path, shade: ink([shade] * 3).convert("LA").save(path),
    "pa.tif": lambda path, shade: palette_with_alpha([shade] * 3).save(path),
    "palette.png": lambda path, shade: palette_ink([shade] * 3).save(path, transparency=0),
    "alphas.png": lambda path, shade: palette_ink([shade] * 3).save(path, transparency=b"\x01\xfe"),
    "palette.gif": lambda path, shade: palette_ink([shade] * 3).save(path, transparency=0, optimize=False),
    "key.png": lambda path, shade: Image.fromarray(np.uint8(keyed([shade], shade ^ 1))).save(
        path, transparency=shade ^ 1
    ),
    "colour key.png": lambda path, shade: Image.fromarray(np.uint8(keyed([shade] * 3, shade ^ 1))).save(
        path, transparency=(shade ^ 1,) * 3
    ),
    "key 4.png": lambda path, shade: write_png(path, keyed([shade // 17], shade // 17 ^ 1), 4, shade // 17 ^ 1),
    "key 16.png": lambda path, shade: write_png(path, keyed([257 * shade], 257 * shade ^ 1), key=257 * shade ^ 1),
    "colour key 16.png": lambda path, shade: write_png(
        path, keyed([257 * shade] * 3, 257 * shade ^ 1), key=[257 * shade ^ 1] * 3
    ),
    "la 16.png": lambda path, shade: write_png(path, 257 * np.uint16(ink([shade] * 3).convert("LA"))),
    "rgba 10.png": lambda path, shade: write_png(path, 4 * np.uint16(ink([shade] * 3))),
}


@pytest.mark.parametrize("shade", [0, 120, 210, 255])
@pytest.mark.parametrize("name", TRANSPARENT)
def test_ink_of_any_shade_shows_on_a_transparent_ground(folder, plain, seen, name, shade):
    TRANSPARENT[name](folder / name, shade)
    image = Image.open(folder / name)
    for pixels in (*trained_on(folder), *seen(plain, [folder / name, image, image])):
        assert abs(pixels[STROKE].mean() - pixels[~STROKE].mean()) > 120


@pytest.mark.parametrize("mode", ["RGBa", "La"])
def test_premultiplied_ink_shows(plain, seen, mode):
    (pixels,) = seen(plain, ink([0, 0, 0]).convert(mode.upper()).convert(mode))
    np.testing.assert_array_equal(pixels[..., 0], 255 * ~STROKE)


def test_black_and_white_ink_show_in_one_image(folder):
    image = ink([0, 0, 0])
    image.paste((255, 255, 255, 255), (20, 2, 22, 4))
    image.save(folder / "0.png")
    assert trained_on(folder)[0, 2, [4, 16, 20], 0].tolist() == [0, 128, 255]


def test_black_and_cream_ink_show_in_one_image(folder):
    image = ink([0, 0, 0])
    image.paste((240, 240, 240, 255), (20, 2, 22, 4))
    image.save(folder / "0.png")
    assert trained_on(folder)[0, 2, [4, 16, 20], 0].tolist() == [0, 128, 240]


def test_a_stray_highlight_does_not_cost_black_ink_its_white_ground(folder):
    image = Image.new("RGBA", (32, 16))
    image.paste((0, 0, 0, 255), (0, 0, 16, 16))
    image.putpixel((3, 3), (255, 255, 255, 255))
    image.save(folder / "0.png")
    assert trained_on(folder)[0, 0, -1, 0] == 255


def test_alpha_of_10_bits_is_opaque_at_its_own_top(folder):
    write_png(folder / "0.png", np.dstack([COLOUR, np.full((16, 32), 1023)]))
    np.testing.assert_allclose(trained_on(folder)[0], COLOUR >> 2)


def test_a_dark_image_on_its_own_stays_dark(plain, seen):
    assert seen(plain, Image.fromarray(np.float32(RAMP / 4))).max() == 64


def test_a_blank_frame_gives_no_warning(folder, monkeypatch):
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *values: pytest.fail(text))
    write_png(folder / "0.png", TEN_BITS)
    write_png(folder / "1.png", 0 * TEN_BITS)
    assert not trained_on(folder)[1].any()


def test_a_class_may_be_called_train(folder):
    Image.fromarray(NOISE).save(folder / "0.png")
    folder.rename(folder.with_name("train"))
    assert open_source(str(folder.parent), "").class_names() == ("b", "train")


def test_half_transparent_ink_is_half_as_dark(folder):
    Image.new("RGBA", (32, 16), (0, 0, 0, 128)).save(folder / "0.png")
    assert (trained_on(folder) == 127).all()


@pytest.mark.parametrize("shape", [SHAPE, (5, 7, 3), (5, 7, 1)])
def test_hidden_colours_do_not_leak(folder, shape):
    ink([200, 0, 0], hidden=0).save(folder / "0.png")
    ink([200, 0, 0], hidden=NOISE).save(folder / "1.png")
    np.testing.assert_array_equal(*trained_on(folder, shape))


def test_hidden_values_do_not_widen_the_range(folder):
    write_png(folder / "0.png", np.where(STROKE, 65535, TEN_BITS), key=65535)
    np.testing.assert_array_equal(trained_on(folder)[0, ~STROKE, 0], SHADES[~STROKE])


def assert_is_the_ramp(pixels):
    assert len(np.unique(pixels)) == 256
    np.testing.assert_allclose(pixels, np.dstack([255 * RAMP] * 3), atol=1.3)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_a_grey_ramp_keeps_its_shades(folder, plain, seen, suffix, bits):
    path = folder / f"0.{suffix}"
    Image.fromarray(np.rint((2**bits - 1) * RAMP).astype(np.uint16)).save(path)
    for pixels in (*trained_on(folder), *seen(plain, [path, Image.open(path)])):
        assert_is_the_ramp(pixels)


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "lowest", "highest"),
    [
        (">u2", 0, 4095),
        ("<u2", 29000, 31000),
        ("i1", -128, 127),
        ("<i2", -1024, 3071),
        (">i2", -1024, 3071),
        ("<i4", 0, 2**20 - 1),
        (">i4", -(2**31), 2**31 - 1),
        ("<u4", 0, 2**32 - 1),
        ("<f4", 0, 1),
        (">f4", 0, 1),
        ("<f4", 0, 255),
        ("<f4", -1, 1),
        ("<f4", 0, 1e-3),
    ],
)
def test_a_ramp_of_any_type_keeps_its_shades(folder, plain, seen, dtype, lowest, highest, deflate):
    values = lowest + (highest - lowest) * RAMP
    write_tiff(folder / "0.tif", values if "f" in dtype else np.rint(values), dtype, deflate)
    image = Image.open(folder / "0.tif")
    assert_is_the_ramp(*trained_on(folder))
    for pixels in seen(plain, [image, image]):
        assert_is_the_ramp(pixels)


def test_nan_is_black_and_infinity_sets_no_range(folder):
    values = RAMP.copy()
    values[5, :3] = np.nan, -np.inf, np.inf
    write_tiff(folder / "0.tif", values, "<f4")
    write_tiff(folder / "1.tif", np.nan * values, "<f4")
    ramp, empty = trained_on(folder)[..., 0]
    assert ramp[5, :3].tolist() == [0, 0, 255]
    assert not empty.any()
    np.testing.assert_allclose(ramp[6:], 255 * RAMP[6:], atol=1)


COLOUR = np.dstack([TEN_BITS, 1023 - TEN_BITS, TEN_BITS // 2])
DEEP_COLOUR = {
    "rgb.png": lambda path: write_png(path, COLOUR),
    "rgba.png": lambda path: write_png(path, np.dstack([COLOUR, np.full((16, 32), 65535)])),
    "little.tif": lambda path: write_tiff(path, COLOUR, "<u2"),
    "big.tif": lambda path: write_tiff(path, COLOUR, ">u2"),
    "deflated.tif": lambda path: write_tiff(path, COLOUR, ">u2", deflate=True),
    "16.ppm": lambda path: path.write_bytes(b"P6 32 16 65535\n" + COLOUR.astype(">u2").tobytes()),
    "10.ppm": lambda path: path.write_bytes(b"P6 32 16 1023\n" + COLOUR.astype(">u2").tobytes()),
}


@pytest.mark.parametrize("name", DEEP_COLOUR)
def test_ten_bit_colour_keeps_its_shades(folder, plain, seen, name):
    DEEP_COLOUR[name](folder / name)
    image = Image.open(folder / name)
    for pixels in (*trained_on(folder), *seen(plain, [folder / name, image, image])):
        np.testing.assert_array_equal(pixels, COLOUR >> 2)


def test_16_bit_colour_that_would_lose_shades_is_refused(folder):
    write_tiff(folder / "print.tif", np.dstack([COLOUR, TEN_BITS]), "<u2", photometric=5)
    with pytest.raises(InputError, match="print.tif cannot be read.*CMYK.*save it as a 16-bit PNG"):
        trained_on(folder)


def test_the_whole_16_bit_range_gives_the_high_byte(folder):
    values = np.arange(2**16).reshape(256, 256)
    write_png(folder / "0.png", values)
    np.testing.assert_array_equal(trained_on(folder, (256, 256, 1))[0, ..., 0], values >> 8)


def test_a_dark_image_stays_dark_in_training_and_in_the_classifier(folder, store, seen):
    write_png(folder / "0.png", TEN_BITS)
    write_png(folder / "1.png", TEN_BITS + 3072)
    write_tiff(folder / "2.tif", RAMP / 32, "<f4")
    write_tiff(folder / "3.tif", RAMP, "<f4")
    pixels = trained_on(folder)
    assert pixels.max(axis=(1, 2, 3)).tolist() == [63, 255, 8, 255]
    model = load_classifier(store(open_source(str(folder.parent), "").value_ranges()))
    for path, expected in zip(sorted(folder.iterdir()), pixels, strict=True):
        np.testing.assert_array_equal(seen(model, path)[0], expected)


def test_a_classifier_that_was_stored_without_ranges_reads_the_high_byte(store, seen):
    path = store()
    config = json.loads((path / "config.json").read_text())
    config["adats"] = {"version": 1, "image_shape": SHAPE}
    (path / "config.json").write_text(json.dumps(config))
    (pixels,) = seen(load_classifier(path), Image.fromarray(8 * TEN_BITS))
    np.testing.assert_array_equal(pixels[..., 0], TEN_BITS >> 5)


def test_a_range_that_leaves_images_few_shades_is_reported_once(folder, monkeypatch):
    warnings = []
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *values: warnings.append(text % values))
    for index, values in enumerate([TEN_BITS, TEN_BITS, 64 * TEN_BITS]):
        write_png(folder / f"{index}.png", values)
    trained_on(folder)
    (warning,) = warnings
    assert "0.png has values from 0 to 1023" in warning
    assert "only 4 of 256 shades" in warning


def save_turned(path, values, orientation):
    Image.fromarray(values).save(path, exif=exif(orientation), lossless=True)


ORIENTED = {
    "rgb.png": (NOISE, save_turned),
    "rgba.png": (np.asarray(ink([0, 0, 0])), save_turned),
    "rgba.webp": (np.asarray(ink([255, 255, 255])), save_turned),
    "rgba.tif": (np.asarray(ink([0, 0, 0])), save_turned),
    "grey.tif": (NOISE[..., 0], save_turned),
    "grey 10.png": (TEN_BITS, save_turned),
    "grey 10.tif": (TEN_BITS, save_turned),
    "float.tif": (np.float32(RAMP), save_turned),
    "colour 10.png": (COLOUR, lambda path, values, turn: write_png(path, values, orientation=turn)),
    "colour 10.tif": (COLOUR, lambda path, values, turn: write_tiff(path, values, ">u2", True, turn)),
}


@pytest.mark.parametrize("name", ORIENTED)
def test_every_orientation_is_read_upright(folder, plain, seen, name):
    upright, write = ORIENTED[name]
    for orientation, turn in STORED.items():
        write(folder / f"{orientation} {name}", np.ascontiguousarray(turn(upright)), orientation)
    assert open_source(str(folder.parent), "").image_shape() == SHAPE
    paths = sorted(folder.iterdir())
    images = [Image.open(path) for path in paths]
    expected, *others = *trained_on(folder), *seen(plain, paths + images + images)
    assert np.ptp(expected) > 250
    for pixels in others:
        np.testing.assert_array_equal(pixels, expected)


@pytest.mark.parametrize("shape", [SHAPE, (9, 9, 3), (9, 9, 1)])
def test_opaque_8_bit_images_are_only_converted_and_fitted(folder, shape):
    for name in ("RGB.jpg", "CMYK.jpg", "L.png", "1.png", "P.gif", "RGBA.png", "LA.png", "RGB.ppm", "RGB.tif"):
        Image.fromarray(NOISE // 4).convert(name.split(".")[0]).save(folder / name)
    for path, pixels in zip(sorted(folder.iterdir()), trained_on(folder, shape), strict=True):
        image = Image.open(path).convert("L" if shape[-1] == 1 else "RGB")
        expected = ImageOps.fit(image, shape[1::-1], Image.Resampling.BILINEAR)
        np.testing.assert_array_equal(pixels, np.atleast_3d(expected))


def test_a_damaged_image_is_named_as_a_path_and_as_a_pil_image(folder, plain):
    write_png(folder / "cut.png", COLOUR)
    (folder / "cut.png").write_bytes((folder / "cut.png").read_bytes()[:200])
    for image in (folder / "cut.png", Image.open(folder / "cut.png")):
        with pytest.raises(InputError, match="cut.png cannot be read as an image"):
            plain.outputs(image)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ([TEN_BITS[..., None], TEN_BITS[..., None] // 4], [SHADES, SHADES // 4]),
        ([np.float32(RAMP)[..., None]], [255 * RAMP]),
        ([np.asarray(ink([0, 0, 0]))], [255 * ~STROKE]),
    ],
)
def test_tfds_images_keep_their_depth_and_transparency(tmp_path, stored, expected):
    tfds = pytest.importorskip("tensorflow_datasets")

    class Scans(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            image = tfds.features.Image(shape=stored[0].shape, dtype=stored[0].dtype.type)
            return self.dataset_info_from_configs(
                features=tfds.features.FeaturesDict({"image": image, "label": tfds.features.ClassLabel(num_classes=2)})
            )

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((label, {"image": image, "label": label}) for label, image in enumerate(stored))

    from tensorflow_datasets.core import registered

    try:
        source = open_source("scans", str(tmp_path))
        source.prepare()
        images = source.load("train", (16, 32, 1))
    finally:
        del registered._DATASET_REGISTRY["scans"]
    np.testing.assert_allclose(images.pixels[np.argsort(images.labels), ..., 0], expected, atol=1)

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AbstractMesh, AxisType

from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.datasets import corruptions
from adats_jax.experiment.datasets.augmentation import augment
from adats_jax.experiment.datasets.images import ImageSet
from adats_jax.experiment.settings import ModelSettings, TrainSettings
from adats_jax.experiment.training import cluster
from adats_jax.experiment.training.extraction import extract
from adats_jax.experiment.training.feed import dispatches, step_rows, training_batches
from adats_jax.experiment.training.losses import row_losses
from adats_jax.experiment.training.step import (
    Batches,
    TrainMetrics,
    initial_state,
    learning_rate,
    make_optimiser,
    make_step,
)
from adats_jax.paper import algorithm as paper
from adats_jax.paper.model import Example, Sizes
from adats_jax.runtime.sharding import DATA_AXIS, by_rows, data_mesh, replicated

RNG = np.random.default_rng(0)
IMAGES = ImageSet.whole(RNG.integers(256, size=(37, 8, 8, 3), dtype=np.uint8), RNG.integers(5, size=37))
SMALL, TRAIN = Backbone(ModelSettings("wrn10-1"), (8, 8, 3), 5), TrainSettings(batch_size=16, crop_padding=1)
EIGHT = AbstractMesh((8,), (DATA_AXIS,), (AxisType.Auto,))


@functools.cache
def start(train=TRAIN):
    return jax.device_get(jax.jit(functools.partial(initial_state, SMALL, train))(np.uint32(0)))


def trained(devices, resident_bytes, runs=(range(1),), train=TRAIN):
    """Over several steps, rounding can flip a ReLU, and runs on different devices then drift apart."""
    mesh = data_mesh(jax.devices()[:devices])
    state, running = cluster.replicate((start(train), TrainMetrics.empty()), mesh)
    for batches in training_batches(IMAGES, 16, 0, runs, mesh, resident_bytes):
        state, running = make_step(SMALL, train, 100, mesh)(state, running, batches)
    return jax.device_get(state.variables)


@pytest.mark.slow
def test_steps_in_one_dispatch_match_single_steps():
    assert list(dispatches(range(3, 10), 4)) == [range(3, 4), range(4, 8), range(8, 9), range(9, 10)]
    together, apart = (trained(1, 10**6, dispatches(range(2), size)) for size in (2, 1))
    together, apart, one_step = (ravel_pytree(one)[0] for one in (together, apart, trained(1, 10**6)))
    assert np.linalg.norm(together - apart) < 0.01 * np.linalg.norm(apart - one_step)


@pytest.mark.slow
def test_clipping_bounds_the_first_update():
    train = dataclasses.replace(TRAIN, clip_norm=0.01, weight_decay=0.0)
    moved = jax.tree.map(np.subtract, trained(1, 10**6, train=train).parameters, start().variables.parameters)
    assert np.sqrt(sum(np.square(leaf).sum() for leaf in moved.values())) == pytest.approx(0.1 * 0.01, rel=0.01)


def test_a_resident_set_has_flat_rows():
    (batches,) = training_batches(IMAGES, 16, 0, [range(1)], cluster.mesh(), 10**6)
    assert batches.images.shape == (37, 8 * 8 * 3)


def test_float32_means_full_precision_on_accelerators():
    network = jax.jit(SMALL.apply, static_argnums=2).lower(SMALL.shapes(), IMAGES.pixels, True)
    zeros = functools.partial(np.zeros, dtype=np.float32)
    rows = Example(zeros((8, 3)), zeros((8, 4)), np.zeros(8, np.int32)), zeros(8), zeros((8, 16))
    sizes = Sizes(4, 3, 16, (8,), (8,))
    step = jax.jit(functools.partial(paper.train_step, sizes))
    for program in (network, step.lower(paper.initial_state(sizes, RNG), *rows, zeros(()), zeros(()))):
        products = [line for line in program.as_text().splitlines() if ".convolution" in line or ".dot_general" in line]
        assert products
        assert all("HIGHEST" in line for line in products)


@pytest.mark.slow
def test_sharded_and_streamed_steps_match_one_device():
    alone = trained(1, resident_bytes=10**6)
    for other in (trained(jax.device_count(), resident_bytes) for resident_bytes in (10**6, 0)):
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-6), other, alone)
    moved = jax.tree.map(lambda after, before: np.abs(after - before).max(), alone, start().variables)
    assert min(jax.tree.leaves(moved)) > 5e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "parameters", "width"), [("resnet50", 23_705_252, 2048), ("wrn28-10", 36_536_884, 640)]
)
def test_full_size_backbones_lower_for_accelerators_sharded_eight_ways(name, parameters, width):
    backbone, train = Backbone(ModelSettings(name, precision="bfloat16"), (32, 32, 3), 100), TrainSettings()
    assert sum(leaf.size for leaf in backbone.shapes().parameters.values()) == parameters
    assert backbone.shapes().parameters["fc.kernel"].shape == (width, 100)
    state = jax.eval_shape(lambda: (initial_state(backbone, train, np.uint32(0)), TrainMetrics.empty()))
    batch = Batches(jax.ShapeDtypeStruct((1, 128, 32, 32, 3), np.uint8), jax.ShapeDtypeStruct((1, 128), np.int32))
    arguments = placed((*state, batch), replicated)
    exported = jax.export.export(make_step(backbone, train, 1000, EIGHT), platforms=("tpu", "cuda"))(*arguments)
    convolutions = [line for line in exported.mlir_module().splitlines() if "stablehlo.convolution" in line]
    assert splits_rows(exported)
    assert convolutions
    assert all("xbf16>" in line for line in convolutions)


def splits_rows(exported):
    return f'[{{"{DATA_AXIS}"}}' in exported.mlir_module()


def placed(tree, sharding):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding(EIGHT)), tree)


def test_the_adats_step_lowers_for_accelerators_sharded_eight_ways():
    sizes = Sizes(2048, 100, 16, (1024, 512, 512), (128, 128))
    state = paper.initial_state(sizes, RNG)
    zeros = functools.partial(np.zeros, dtype=np.float32)
    rows = Example(zeros((128, 100)), zeros((128, 2048)), np.zeros(128, np.int32)), zeros(128), zeros((128, 16))
    arguments = placed(state, replicated), *placed(rows, by_rows), *placed([zeros(())] * 2, replicated)
    exported = jax.export.export(jax.jit(functools.partial(paper.train_step, sizes)), platforms=("tpu", "cuda"))(
        *arguments
    )
    module = exported.mlir_module()
    assert splits_rows(exported)
    assert "tensor<128x2048xf32>" in module
    assert "stablehlo.dot_general" in module
    assert [aval.shape for aval in exported.out_avals[:-1]] == [leaf.shape for leaf in jax.tree.leaves(state)]


@pytest.mark.slow
def test_flops_are_those_of_the_published_network():
    imagenet = Backbone(ModelSettings("resnet50", stem="imagenet"), (224, 224, 3), 1000)
    assert imagenet.forward_flops / 2 == pytest.approx(4.089e9, rel=1e-3)


@pytest.mark.parametrize("epochs", [350, 7])
def test_milestones_scale_with_the_epochs(epochs):
    schedule, steps = learning_rate(TrainSettings(), epochs * 100), epochs * 100 // 7
    rates = [float(schedule(step)) for step in (3 * steps - 1, 3 * steps, 5 * steps - 1, 5 * steps)]
    assert rates == pytest.approx([0.1, 0.01, 0.01, 0.001])


def test_the_rate_warms_up_and_then_follows_a_cosine():
    schedule = learning_rate(TrainSettings(schedule="cosine", warmup=0.1, learning_rate=2.0), 90)
    rates = [float(schedule(step)) for step in (0, 4, 9, 9 + 27, 90)]
    assert rates == pytest.approx([0.2, 1, 2, 1 + np.cos(np.pi / 3), 0], abs=1e-6)


def test_adamw_decays_only_the_matrices_and_apart_from_the_gradient():
    optimiser = make_optimiser(TrainSettings(optimiser="adamw", learning_rate=0.01, weight_decay=0.5), 100)
    parameters = {"kernel": np.full((1, 1), 4.0), "bias": np.full(1, 4.0)}
    updates, _ = optimiser.update(
        jax.tree.map(lambda leaf: 9 * leaf, parameters), optimiser.init(parameters), parameters
    )
    assert (updates["bias"].item(), updates["kernel"].item()) == pytest.approx((-0.01, -0.01 * (1 + 0.5 * 4)), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, -np.log(0.2)),
        ({"loss": "brier"}, 0.49 + 0.64 + 0.01),
        ({"loss": "focal"}, -(0.8**3) * np.log(0.2)),
        ({"loss": "focal", "focal_gamma": 0.0}, -np.log(0.2)),
        ({"label_smoothing": 0.3}, -np.log([0.7, 0.2, 0.1]) @ [0.1, 0.8, 0.1]),
        ({"loss": "focal", "label_smoothing": 0.3}, -np.log([0.7, 0.2, 0.1]) @ [0.0027, 0.4096, 0.0729]),
    ],
)
def test_each_loss_has_its_known_value_and_a_slope_for_a_certain_row(settings, expected):
    loss = functools.partial(row_losses, TrainSettings(**settings), labels=np.array([1]))
    assert loss(np.log([[0.7, 0.2, 0.1]])) == pytest.approx(expected, rel=1e-5)
    assert np.isfinite(jax.grad(lambda logits: loss(logits).sum())(np.float32([[0, 200, 0]]))).all()


def test_an_epoch_repeats_no_row_and_the_next_differs():
    first, second = (np.r_[step_rows(37, 16, 0, step), step_rows(37, 16, 0, step + 1)] for step in (0, 2))
    assert len(set(first)) == 32
    assert list(first) != list(second)


def test_augmentation_gives_every_crop_and_flip_and_nothing_else():
    image = np.arange(1, 17, dtype=np.uint8).reshape(4, 4, 1)
    crops = [np.pad(image, ((1, 1), (1, 1), (0, 0)))[y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    augmented = np.asarray(augment(np.repeat(image[None], 400, axis=0), jax.random.key(0), 1, True))
    assert {one.tobytes() for one in augmented} == {one.tobytes() for crop in crops for one in (crop, crop[:, ::-1])}


def test_extraction_gives_every_row_once_and_in_order():
    variables = start().variables
    batches = list(extract(SMALL, cluster.replicate(variables, cluster.mesh()), IMAGES, 16))
    features, logits, _ = jax.jit(SMALL.apply, static_argnums=2)(variables, IMAGES.pixels, False)
    for name, expected in {"features": features, "logits": logits, "labels": IMAGES.labels}.items():
        np.testing.assert_allclose(np.concatenate([getattr(batch, name) for batch in batches]), expected, atol=1e-4)


@pytest.mark.slow
def test_a_network_that_trains_in_bfloat16_is_calibrated_on_the_float32_outputs_that_it_serves():
    variables = start().variables
    trained_coarsely = dataclasses.replace(SMALL, model=ModelSettings("wrn10-1", precision="bfloat16"))
    batches = extract(trained_coarsely, cluster.replicate(variables, cluster.mesh()), IMAGES, 16)
    served, _, _ = jax.jit(SMALL.apply, static_argnums=2)(variables, IMAGES.pixels, False)
    np.testing.assert_allclose(np.concatenate([batch.features for batch in batches]), served, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_corruptions_grow_with_severity_and_calibration_never_sees_them():
    for kind in range(len(corruptions.SYNTHETIC)):
        changed = [corruptions.corrupt(IMAGES.pixels, IMAGES.rows, kind, severity) for severity in range(1, 6)]
        distances = [np.abs(np.asarray(images, int) - IMAGES.pixels).mean() for images in changed]
        assert distances[0] > 0
        assert (np.diff(distances) > 0).all()
    image, key = IMAGES.pixels[0] / np.float32(255), jax.random.key(0)

    def effects(changes):
        moved = np.stack([np.ravel(jax.jit(change)(image, 0.8, key) - image) for change in changes.values()])
        return moved / np.linalg.norm(moved, axis=1, keepdims=True)

    # A cosine near 1 would mean the same change to the pixels, whatever its name or strength.
    assert (effects(corruptions.PERTURBATIONS) @ effects(corruptions.SYNTHETIC).T).max() < 0.9
    whole, part = (
        np.asarray(corruptions.perturb(IMAGES.pixels[rows], IMAGES.rows[rows], 0))
        for rows in (slice(None), slice(5, 9))
    )
    assert np.abs(whole[5:9].astype(int) - part).max() <= 1
    assert (whole != IMAGES.pixels).any(axis=(1, 2, 3)).all()
